"""Pooled lookups, beside FBGEMM, PyTorch and a bare read of memory."""

from collections import defaultdict

from comparison.lookups import each_case, each_contest
from comparison.measure import Options, Result, Shape


def run(options: Options) -> list[Result]:
    shapes: dict[str, list[Shape]] = defaultdict(list)
    for contest, tables in each_contest(options):
        for traffic, threads, name in each_case(tables):
            for key, shape in contest.forward(traffic, threads, name).items():
                shapes[key].append(shape)
    either = "the faster of FBGEMM and PyTorch"
    return [
        Result("forward", either, shapes["forward"], 1.3, least_per_shape=0.9),
        Result("forward-equal-pages", f"{either}, on huge pages", shapes["forward-equal-pages"]),
        Result("forward-vs-memory", "a bare read and write", shapes["forward-vs-memory"], 0.85),
    ]
