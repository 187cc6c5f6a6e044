"""Our fused kernel and its peers, taking turns on the same tables and batches."""

import contextlib
import itertools
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch

from comparison import lookup_peers as peers
from comparison.lookup_shapes import (
    NEAR_BYTES,
    Array,
    Batches,
    Tables,
    Traffic,
    all_tables,
    draw_batches,
)
from comparison.measure import (
    DisagreementError,
    Options,
    Shape,
    Worker,
    interleave,
    progress,
)

THREAD_COUNTS = (1, 2)
LEARNING_RATE = 2**-6
# How a bare read prefetches each row: how many lines, into which cache. The fastest counts.
BARE_READS = ((2, 1), (2, 2), (16, 2))
CORES = sorted(os.sched_getaffinity(0))
Turn = Callable[[], float]


def pin_threads(process: int) -> None:
    """Puts both sides on the same cores, each thread on its own, as GOMP_CPU_AFFINITY would."""
    for thread in map(int, os.listdir(f"/proc/{process}/task")):
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(thread, CORES[:1] if thread == process else CORES[1:] or CORES)


def fastest(seconds: dict[str, list[float]], kind: str) -> list[float]:
    return min((times for name, times in seconds.items() if kind in name), key=statistics.median)


class Contest:
    """One set of tables, with a copy for each contender, so that none warms another's cache."""

    def __init__(self, worker: Worker, folder: Path, tables: Tables, rounds: int) -> None:
        self._worker, self._folder, self._tables, self._rounds = worker, folder, tables, rounds
        self._fresh = sum(tables.rows) * tables.dim > NEAR_BYTES
        self._random = np.random.default_rng(1)
        path = folder / "weights"
        worker.ask(
            action="make tables", rows=tables.rows, dim=tables.dim, fp16=tables.fp16, path=path
        )
        weights = np.memmap(path, np.float16 if tables.fp16 else np.float32, "r")
        self._peers: dict[str, peers.Fbgemm | peers.PyTorch] = {}
        for pages, huge in (("small pages", False), ("huge pages", True)):
            self._fbgemm = peers.Fbgemm(tables, peers.copy_to_pages(weights, huge), LEARNING_RATE)
            self._peers[f"FBGEMM, {pages}"] = self._fbgemm
            self._peers[f"PyTorch, {pages}"] = peers.PyTorch(
                tables, peers.copy_to_pages(weights, huge)
            )
        path.unlink()

    def _load(self, traffic: Traffic, turns_per_round: int) -> Batches:
        """Rows must not be in cache from an earlier call, unless the whole table is."""
        count = 2 * turns_per_round * self._rounds if self._fresh else 1
        batches = draw_batches(self._random, self._tables, traffic, count)
        paths = {name: self._folder / name for name in ("ids", "offsets", "gradients")}
        for name, path in paths.items():
            getattr(batches, name).tofile(path)
        self._worker.ask(action="load batches", bags=batches.bag_count, **paths)
        return batches

    def _turns(self, action: str, first_turn: int = 0) -> Iterator[tuple[int, list[int]]]:
        """For each turn: how many calls warm up, and their batch followed by the timed ones.

        A core that has idled takes a millisecond to reach its speed, and so does a sleeping thread.
        """
        is_long = action in peers.OPTIMIZERS or len(self._tables.rows) > 1
        warm_up_calls = 1 if is_long else max(2, 256 // self._tables.dim)
        for turn in itertools.count(first_turn):
            if self._fresh:
                yield warm_up_calls, [2 * turn, 2 * turn + 1]
            else:
                yield warm_up_calls, [0] + [0] * warm_up_calls

    def _ours(self, action: str, first_turn: int = 0, **settings: float) -> Turn:
        turns = self._turns(action, first_turn)

        def turn() -> float:
            pin_threads(self._worker.pid)
            calls, numbers = next(turns)
            reply = self._worker.ask(
                action=action, warm_up_calls=calls, batches=numbers, **settings
            )
            return float(reply["seconds"]) / (len(numbers) - 1)

        return turn

    def _theirs(self, action: str, call: peers.Call) -> Turn:
        turns = self._turns(action)

        def turn() -> float:
            pin_threads(os.getpid())
            warm_up_calls, (warm_up, *timed) = next(turns)
            for _ in range(warm_up_calls):
                call(warm_up)
            start = time.perf_counter()
            for number in timed:
                call(number)
            return (time.perf_counter() - start) / len(timed)

        return turn

    def _our_output(self, batches: Batches, number: int) -> Array:
        path = self._folder / "output"
        self._worker.ask(action="write output", batch=number, path=path)
        return np.fromfile(path, np.float32).reshape(batches.gradients.shape)

    def forward(self, traffic: Traffic, threads: int, name: str) -> dict[str, Shape]:
        """Must come before any training, while every sum is exact even in fp16."""
        reads = BARE_READS if self._tables.beyond_cache else ()
        batches = self._load(traffic, 1 + len(reads))
        calls = {peer: lookup.forward(batches) for peer, lookup in self._peers.items()}
        turns = {peer: self._theirs("forward", call) for peer, call in calls.items()}
        turns["ours"] = self._ours("forward", threads=threads)
        for i, (lines, level) in enumerate(reads, start=1):
            # These read our own memory, so they get other batches of the same kind.
            turns[f"read {i}"] = self._ours(
                "read", i * self._rounds, threads=threads, lines=lines, level=level
            )
        seconds = interleave(turns, self._rounds)

        ours = self._our_output(batches, 0)
        for peer, call in calls.items():
            if wrong := np.count_nonzero(peers.as_matrix(call(0)) != ours):
                raise DisagreementError(f"{name}: {wrong} outputs of {peer}")
        rivals = {"forward": "small pages", "forward-equal-pages": "huge pages"}
        rivals |= {"forward-vs-memory": "read"} if reads else {}
        return {
            key: Shape(name, seconds["ours"], fastest(seconds, kind))
            for key, kind in rivals.items()
        }

    def train(self, traffic: Traffic, threads: int, optimizer: str, name: str) -> Shape:
        batches = self._load(traffic, 1)
        before = self._our_output(batches, 0)
        peer_before = peers.as_matrix(self._fbgemm.forward(batches)(0))
        turns = {
            "ours": self._ours(optimizer, threads=threads, learning_rate=LEARNING_RATE),
            "FBGEMM": self._theirs(optimizer, self._fbgemm.train(batches, optimizer)),
        }
        seconds = interleave(turns, self._rounds)

        change = self._our_output(batches, 0) - before
        peer_change = peers.as_matrix(self._fbgemm.forward(batches)(0)) - peer_before
        error = np.linalg.norm(change - peer_change) / np.linalg.norm(change)
        # Nothing differs unless FBGEMM fuses a multiply and an add, which fp16 then magnifies.
        if not error < (1e-2 if self._tables.fp16 else 1e-4):
            raise DisagreementError(f"{name}: FBGEMM's change to the rows is off by {error:.1%}")
        return Shape(name, seconds["ours"], seconds["FBGEMM"])


def each_contest(options: Options) -> Iterator[tuple[Contest, Tables]]:
    peers.keep_freed_memory()
    program = options.programs / "lookup_worker"
    with tempfile.TemporaryDirectory() as folder, Worker(program) as worker:
        for tables in all_tables(options):
            progress(f"lookups: {tables.name}")
            yield Contest(worker, Path(folder), tables, 3 if options.quick else 7), tables


def each_case(tables: Tables) -> Iterator[tuple[Traffic, int, str]]:
    for traffic, threads in itertools.product(tables.traffic, THREAD_COUNTS):
        torch.set_num_threads(threads)
        yield traffic, threads, f"{tables.name}, {traffic.name}, threads {threads}"
