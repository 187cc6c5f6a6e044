"""The tables and batches on which lookups are compared."""

import itertools
import tomllib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from comparison.measure import Options, progress

Array = Any

NEAR_BYTES = 512 << 10
FAR_BYTES = 768 << 20
# Enough ids for the peers' time in Python not to count, and about as many for each length.
BAGS_BY_LENGTH = {1: 16384, 20: 2048, 100: 512}
DLRM_V2 = Path(__file__).resolve().parents[2] / "fixtures/scenarios/dlrm-v2.toml"

# A batch's ids for the table of this number and height.
Draw = Callable[[np.random.Generator, int, int, int], Array]


@dataclass(frozen=True)
class Traffic:
    name: str
    bag_count: int
    bag_lengths: list[int]  # For each table.
    draw: Draw


@dataclass(frozen=True)
class Tables:
    name: str
    rows: list[int]
    dim: int
    fp16: bool
    beyond_cache: bool
    traffic: list[Traffic]


@dataclass(frozen=True)
class Batches:
    """Each batch has the tables one after the other, and the same bags."""

    ids: Array  # A row for each batch.
    offsets: Array
    gradients: Array  # A row for each bag, with the tables side by side.
    bag_count: int


def uniform(random: np.random.Generator, _table: int, rows: int, count: int) -> Array:
    return random.integers(rows, size=count)


def zipf(random: np.random.Generator, _table: int, rows: int, count: int) -> Array:
    """The k-th commonest id has odds of about 1 / k, and the common ones are scattered."""
    ranks = np.exp(random.random(count) * np.log(rows)).astype(np.int64)
    return ranks * 2_654_435_761 % rows


def criteo(path: Path) -> Draw:
    lines = [line.split("\t")[14:] for line in path.read_text().splitlines()]
    columns = np.array([[int(cell or "0", 16) for cell in line] for line in lines]).T
    return lambda random, table, rows, count: random.choice(columns[table], count) % rows


def draw_batches(
    random: np.random.Generator, tables: Tables, traffic: Traffic, count: int
) -> Batches:
    bags = traffic.bag_count
    columns = [
        traffic.draw(random, table, rows, count * bags * length).reshape(count, -1)
        for table, (rows, length) in enumerate(zip(tables.rows, traffic.bag_lengths, strict=True))
    ]
    offsets = np.concatenate([[0], np.cumsum(np.repeat(traffic.bag_lengths, bags))])
    gradients = random.integers(-2, 3, (bags, len(tables.rows) * tables.dim), dtype=np.int8)
    return Batches(np.concatenate(columns, axis=1), offsets, gradients.astype(np.float32), bags)


def single_tables(quick: bool) -> Iterator[Tables]:
    traffic = [
        Traffic(f"bag {length}, {draw.__name__}", bags, [length], draw)
        for (length, bags), draw in itertools.product(BAGS_BY_LENGTH.items(), (uniform, zipf))
    ]
    for dim, fp16, far in itertools.product((16, 64, 128, 256), (False, True), (False, True)):
        if quick and (dim, fp16) not in ((16, True), (128, False)):
            continue
        rows = (FAR_BYTES if far else NEAR_BYTES) // (dim * (2 if fp16 else 4))
        name = f"{'beyond' if far else 'in'} cache, dim {dim}, {'fp16' if fp16 else 'fp32'}"
        yield Tables(name, [rows], dim, fp16, far, traffic[::2] if quick else traffic)


def dlrm_tables(options: Options) -> Iterator[Tables]:
    """DLRMv2's 26 tables, with the tall ones cut to 250,000 rows."""
    tables = tomllib.loads(DLRM_V2.read_text())["tables"]
    lengths = [table["bag_length"] for table in tables]
    traffic = [Traffic(draw.__name__, 512, lengths, draw) for draw in (uniform, zipf)]
    sample = options.data / "criteo-kaggle-train-10k.tsv"
    if sample.exists():
        traffic.append(Traffic("Criteo", 2048, [1] * len(tables), criteo(sample)))
    else:
        progress(f"{sample} is absent, so Criteo's ids are left out")
    rows = [min(table["num_embeddings"], 250_000) for table in tables]
    for fp16 in (False,) if options.quick else (False, True):
        yield Tables(f"DLRMv2, {'fp16' if fp16 else 'fp32'}", rows, 128, fp16, False, traffic)


def all_tables(options: Options) -> list[Tables]:
    return [*single_tables(options.quick), *dlrm_tables(options)]
