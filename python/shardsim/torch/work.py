"""Hands calls to the simulator, and their results back to the script."""

import itertools
import math
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

from shardsim.protocol import Json
from shardsim.torch import buffers, frames, link, races
from shardsim.torch.buffers import Tensor

_ids = itertools.count()
_turn_count = 0
_undelivered: dict[int, "Work"] = {}
# By id: the name, the place and the group of each call that has not been waited for.
_unwaited: dict[int, tuple[str, Json, Json, list[races.Watch]]] = {}


@dataclass
class Part:
    """One tensor's share of a call. A coalesced call has several parts.

    A side has no piece, one that it exchanges with whichever members take part, or one for each
    member. A piece is a tensor whose indexes are in the order in which its elements travel.
    """

    dtype: Any
    sent: Sequence[Tensor] = ()
    received: Sequence[Tensor] = ()
    common: Json | None = None  # The shape that all members must give.
    # The shapes to compare pair by pair. Left out, only counts are.
    sent_shapes: Sequence[Json] | None = None
    received_shapes: Sequence[Json] | None = None
    scale: Any = None  # PREMUL_SUM's factor.


@dataclass
class Call:
    name: str
    group: Json
    parts: Sequence[Part] = ()
    # "operator", "root", "peer", "tag", "setting", "backend".
    details: Json = field(default_factory=dict)
    result: Sequence[Tensor] = ()
    finish: Callable[[], None] | None = None

    def wire_dtype(self, part: Part) -> Any:
        """The simulator reduces three types, each of which holds the narrower ones exactly."""
        if "operator" not in self.details or part.dtype == torch.float64:
            return part.dtype
        return torch.float32 if part.dtype.is_floating_point else torch.int64

    def describe(self) -> Json:
        def pieces(tensors: Sequence[Tensor], shapes: Sequence[Json] | None) -> Sequence[Json]:
            return shapes or [{"shape": [each.numel()]} for each in tensors]

        parts = [
            {
                "dtype": buffers.name_of(part.dtype),
                "wire_dtype": buffers.name_of(self.wire_dtype(part)),
                "wire_bytes": self.wire_dtype(part).itemsize,
                "common": part.common,
                "sent": pieces(part.sent, part.sent_shapes),
                "expected": pieces(part.received, part.received_shapes),
            }
            for part in self.parts
        ]
        return {"name": self.name, "group": self.group, "parts": parts} | self.details

    def payload(self) -> list[bytes]:
        return [
            buffers.bytes_of(
                (piece if part.scale is None else piece * part.scale).to(self.wire_dtype(part))
            )
            for part in self.parts
            for piece in part.sent
        ]

    def take(self, data: memoryview) -> memoryview:
        """Writes the outputs, and returns the rest of the data."""
        for part in self.parts:
            if not part.received:
                continue
            dtype, counts = self.wire_dtype(part), [piece.numel() for piece in part.received]
            size = sum(counts) * dtype.itemsize
            values, data = buffers.tensor_of(data[:size], dtype), data[size:]
            for piece, own in zip(part.received, values.split(counts), strict=True):
                buffers.fill(piece, own)
        if self.finish:
            self.finish()
        return data


class Work(dist.Work):
    """Calls that start and end together: one collective, or a batch of sends and receives."""

    def __init__(self, calls: Sequence[Call], lane: str, blocks: bool, used: "Used") -> None:
        super().__init__()
        self._id, self._calls, self._source = next(_ids), calls, -1
        self._is_delivered = threading.Event()
        self._watched: list[tuple[races.Watch, Tensor]] = []
        stack = frames.stack_of(sys._getframe())
        name, place = calls[0].name, frames.place_of(stack)
        # Under Join, a rank that has run out of data makes the others' calls from its own line.
        is_shadow = any(file.endswith("/algorithms/join.py") for file, _, _ in stack)
        # The user can do nothing about a call that PyTorch itself never waits for.
        is_torchs = is_shadow or any(
            n.endswith("_requires_backward_grad_sync") for _, _, n in stack
        )
        with buffers.unobserved():
            for tensor, is_output in used:
                races.require_free(tensor, is_output, name)
            if not blocks:
                self._watched = [
                    (races.watch(tensor, is_output, name, place), tensor.detach())
                    for tensor, is_output in used
                ]
                watches = [watch for watch, _ in self._watched]
                _unwaited[self._id] = ("" if is_torchs else name, place, calls[0].group, watches)
            self._checksums = self._current_checksums()
            payload = [piece for call in calls for piece in call.payload()]
            request = {"id": self._id, "lane": lane, "calls": [call.describe() for call in calls]}
        # Pickles hold temporary paths and random ids, which would make each digest different.
        request["is_pickled"] = frames.sends_objects(stack)
        request["is_shadow"] = is_shadow
        _undelivered[self._id] = self
        _ask("call", request | {"place": place, "ids": [self._id] * blocks}, payload)

    def _current_checksums(self) -> list[int | None]:
        return [buffers.checksum(tensor) for _, tensor in self._watched]

    def _require_unchanged(self) -> None:
        now = self._current_checksums()
        for (watch, _), before, after in zip(self._watched, self._checksums, now, strict=True):
            if before != after:
                races.report(watch, "freed" if after is None else "had written")

    def deliver(self, data: memoryview, source: int) -> memoryview:
        with buffers.unobserved():
            self._require_unchanged()
            for call in self._calls:
                data = call.take(data)
            self._checksums = self._current_checksums()
        self._source = source
        self._is_delivered.set()
        return data

    def wait(self, timeout: object = None) -> bool:
        if not self._is_delivered.is_set():
            _ask("wait", {"ids": [self._id]})
            self._is_delivered.wait()  # Another thread may have been handed the result.
        if entry := _unwaited.pop(self._id, None):
            with buffers.unobserved():
                self._require_unchanged()
            races.release(entry[3])
        return True

    def is_completed(self) -> bool:
        if not self._is_delivered.is_set():
            _ask("pause", {"polled": self._id})
        return self._is_delivered.is_set() and self.wait()

    def result(self) -> list[Tensor]:
        return [tensor for call in self._calls for tensor in call.result]

    def get_future(self) -> Any:
        # DDP waits for a future in C++, where no turn could be given up, so that is done here.
        is_in_ddp = torch._C._current_graph_task_id() != -1 or any(
            "/torch/nn/parallel/" in file for file, _, _ in frames.stack_of(sys._getframe())
        )
        future = _Future(lambda: self.wait() and self.result(), self.is_completed)
        if is_in_ddp or not frames.caller_is_users():
            future.wait()
        return future

    def _source_rank(self) -> int:
        return self._source

    def is_success(self) -> bool:
        return True

    def exception(self) -> None:
        return None

    source_rank = _source_rank
    synchronize = block_current_stream = wait


Used = Sequence[tuple[Tensor, bool]]  # A call's buffers, each with whether it is an output.


class GlooPairWork(dist.Work):
    """The handle of a send or a receive on gloo, which only its first wait() completes."""

    def __init__(self, work: Work, name: str) -> None:
        super().__init__()
        self._work, self._name, self._place = work, name, frames.here()
        self._turn, self._is_waited = _turn_count, False
        self.source_rank = self._source_rank = work._source_rank

    def wait(self, timeout: object = None) -> bool:
        if self._is_waited:
            link.fail("no-deadlock", f"waited twice for one {self._name}, which hangs on gloo")
        self._is_waited = True
        return self._work.wait()

    def is_completed(self) -> bool:
        if not self._is_waited:
            pause(0)
        return self._is_waited

    def get_future(self) -> Any:
        error = RuntimeError(f"a {self._name} on gloo has no future. Call wait() on its handle.")
        raise link.failing("rank-error", error)

    def __del__(self) -> None:
        # Only a later call can have made sure that it has ended.
        has_ended = self._work._is_delivered.is_set() and self._turn != _turn_count
        if (
            not self._is_waited
            and not has_ended
            and link.process.rank >= 0
            and not sys.exc_info()[1]
        ):
            message = (
                f"dropped the handle of a {self._name} without waiting for it. Gloo then abandons "
                "the call, and its peer may hang."
            )
            stop = {"check": "happens-before", "message": message, "place": self._place}
            link.process.pending_stop = stop


class Works(dist.Work):
    """Several under one handle."""

    def __init__(self, works: Sequence[Work]) -> None:
        super().__init__()
        self._works = works

    def wait(self, timeout: object = None) -> bool:
        return all(work.wait() for work in self._works)

    def is_completed(self) -> bool:
        return all(work.is_completed() for work in self._works)


class _Future(torch.futures.Future):
    """It is completed by whoever waits for it, as no other thread would."""

    def __init__(self, get: Callable[[], Any], poll: Callable[[], bool]) -> None:
        super().__init__()
        self._get, self._poll = get, poll

    def wait(self) -> Any:
        if not super().done():
            self.set_result(self._get())
        return super().wait()

    def done(self) -> bool:
        if not super().done() and self._poll():
            self.wait()
        return bool(super().done())

    def value(self) -> Any:
        return self.wait()

    def then(self, callback: Callable[[Any], Any]) -> Any:
        later = super().then(callback)
        if super().done():
            return later
        return _Future(lambda: (self.wait(), later.wait())[1], self.done)

    def add_done_callback(self, callback: Callable[[Any], None]) -> None:
        self.wait()  # Nobody need ever wait for this future again.
        super().add_done_callback(callback)


def _ask(kind: str, request: Json, payload: Sequence[bytes] = ()) -> None:
    global _turn_count
    _turn_count += 1
    reply, data = link.ask(kind, request, payload)
    for number, source in reply["results"]:
        data = _undelivered.pop(number).deliver(data, source)


def wait_for_all(is_chosen: Callable[[Json], bool]) -> None:
    """Waits for the calls in flight in the chosen groups."""
    for number, (_, _, group, watches) in list(_unwaited.items()):
        if is_chosen(group):
            if work := _undelivered.get(number):
                work.wait()
            _unwaited.pop(number, None)
            races.release(watches)


def pause(seconds: float) -> None:
    """Lets the other ranks move first."""
    _ask("pause", {"seconds": seconds if math.isfinite(seconds) else 1e9})


def unwaited_calls() -> list[Json]:
    by_place = {place["text"]: (name, place) for name, place, _, _ in _unwaited.values()}
    return [{"name": name, "place": place} for name, place in by_place.values() if name]


def forget_all() -> None:
    _undelivered.clear()
    _unwaited.clear()
    races.forget_all()


def install() -> None:
    def collect_all(futures: Iterable[Any]) -> Any:
        futures = list(futures)
        for future in futures:
            if isinstance(future, _Future):
                future.wait()
        return original(futures)

    original = torch._C._collect_all
    torch._C._collect_all = collect_all
