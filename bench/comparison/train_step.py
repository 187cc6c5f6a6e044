"""Forward, backward and the fused optimizer, beside FBGEMM."""

from comparison.lookup_peers import OPTIMIZERS
from comparison.lookups import each_case, each_contest
from comparison.measure import Options, Result


def run(options: Options) -> list[Result]:
    shapes = [
        contest.train(traffic, threads, optimizer, f"{name}, {optimizer}")
        for contest, tables in each_contest(options)
        for optimizer in OPTIMIZERS
        for traffic, threads, name in each_case(tables)
    ]
    # FBGEMM's wheel is at its best in fp32 with SGD, and far from it in fp16.
    fp32 = [shape for shape in shapes if "fp32" in shape.name]
    fp32_sgd = [shape for shape in fp32 if shape.name.endswith("sgd")]
    peer = "FBGEMM, on huge pages"
    return [
        Result("train-step", peer, shapes, 2.0),
        Result("train-step-fp32", peer, fp32),
        Result("train-step-fp32-sgd", peer, fp32_sgd, 3.0),
    ]
