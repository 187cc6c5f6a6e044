"""Stands in for CUDA's devices, and knows which of them a rank has chosen and used.

A stand-in is a CPU device that is known by its identity. A GPU's place is "cuda:1", or UNSEEN.
"""

import os
import re
import sys
import threading
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, Self

import torch

from shardsim.torch import frames, link
from shardsim.torch.gpu import visible
from shardsim.torch.patches import Original, allow_changes, around

# The current GPU, where a library that is told of none might have chosen one in production.
UNSEEN = "cuda"
HOST = torch.device("cpu")  # As the script named it.
# What lies between a script and the pickling of its objects.
PICKLING = ("/pickle.py", "torch/serialization.py", "torch/storage.py", "c10d")
_NAME = re.compile(r"cuda(?::(\d+))?")
_TORCH = os.path.dirname(torch.__file__) + os.sep
# These libraries are known to leave the choice of a GPU to the script.
_CHOOSE_NONE = re.compile(r"/(torch|torchrec|torchmetrics|fbgemm_gpu|tensordict)/")
real_type, _real_index = torch.device.type, torch.device.index
_stand_ins: dict[int | None, Any] = {}
_indexes: dict[int, int | None] = {}  # By the stand-in's id.
_cuda = SimpleNamespace(
    may_be_used=True,
    is_asked_for=False,
    is_gpu_named=False,
    is_planned_for=False,
    has_library_asked=False,
    is_inherited=False,  # Through a fork, from a process that had started it.
)
_used_places: set[str] = set()
_at_first_gpu: list[Callable[[], None]] = []
_at_doubt: list[Callable[[], None]] = []


class ForkError(RuntimeError):
    """A DataLoader keeps only the class and the text of its worker's exception."""

    failed_check = "rank-error"


class _Choice:
    """A thread's current GPU."""

    index, is_set, may_be_set_unseen = 0, False, False


class _Choices(threading.local):
    """CUDA starts each thread on GPU 0. A library's own threads take over the main thread's GPU."""

    def __init__(self) -> None:
        is_main = threading.current_thread() is threading.main_thread()
        self.own = _Choice() if not is_main and frames.thread_is_users() else None


_main_choice, _choices = _Choice(), _Choices()


def _current() -> _Choice:
    return _choices.own or _main_choice


def may_be_used() -> bool:
    return bool(_cuda.may_be_used)


def is_asked_for() -> bool:
    return bool(_cuda.is_asked_for)


def is_gpu_named() -> bool:
    """Whether the script has named a CUDA device, and not just NCCL."""
    return bool(_cuda.is_gpu_named)


def at_first_gpu(action: Callable[[], None]) -> None:
    """Only the first action that is given is kept."""
    _at_first_gpu[:] = _at_first_gpu or [action]


def at_doubt(action: Callable[[], None]) -> None:
    """For when the script is told that HOST equals a device of unknown origin. The last is kept."""
    _at_doubt[:] = [action]


def note_request() -> None:
    if _cuda.is_asked_for:
        return
    _cuda.is_asked_for = _cuda.may_be_used = True
    frames.expect_a_gpu()
    link.process.notes.add(
        "the script asked for CUDA, and ran on the CPU: CUDA's kernels, memory and streams, and "
        "some mixes of devices"
    )


def expect_no_gpu() -> None:
    """Following every tensor is slow, and of no use to a script that has chosen gloo."""
    _cuda.may_be_used = _cuda.is_asked_for


def note_plan_for_cuda() -> None:
    """TorchRec then puts shards on GPUs, even for a script that names none."""
    _cuda.is_planned_for = True


def note_use(place: str) -> None:
    """Libraries are told of no GPU, so one that uses any was given it by the script."""
    if _cuda.is_inherited and torch.utils.data.get_worker_info():
        raise ForkError(
            "a forked DataLoader worker cannot use CUDA. Move each batch after it is loaded."
        )
    if place in _used_places:
        return
    start_cuda()
    _used_places.add(place)
    if not _cuda.is_planned_for:
        _note_gpu_named()


def _note_gpu_named() -> None:
    note_request()
    _cuda.is_gpu_named = True
    while _at_first_gpu:
        _at_first_gpu.pop()()


def start_cuda() -> None:
    """For what needs a GPU, whichever it is."""
    visible.start_cuda()
    visible.require_gpu(0)


def note_fork() -> None:
    _cuda.is_inherited = bool(_used_places) or _main_choice.is_set


def start_afresh() -> None:
    """For a fork that stands for a new process."""
    _cuda.is_inherited = False
    visible.forget_cuda()
    _used_places.clear()
    vars(_current()).clear()


def stand_in(index: int | None) -> Any:
    if index:
        visible.require_gpu(index)
    # In a script for NCCL, a library names a GPU on the script's behalf.
    is_for_script = _cuda.is_asked_for and not _cuda.is_planned_for
    if not _cuda.is_gpu_named and (is_for_script or frames.caller_is_users(through=(_TORCH,))):
        _note_gpu_named()
    if index not in _stand_ins:
        with torch._C.DisableTorchFunction():
            _stand_ins[index] = torch.device("cpu")
        _indexes[id(_stand_ins[index])] = index
    return _stand_ins[index]


def stand_in_for(device: object) -> Any:
    """None unless it names a CUDA device."""
    if isinstance(device, torch.device):
        if real_type.__get__(device) == "cuda":
            return stand_in(_real_index.__get__(device))
        return device if id(device) in _indexes else None
    if isinstance(device, str) and (name := _NAME.fullmatch(device)):
        return stand_in(int(name[1]) if name[1] else None)
    return stand_in(device) if type(device) is int else None


def place_of(gpu: Any) -> str:
    """That of a stand-in."""
    return current_place() if _indexes[id(gpu)] is None else f"cuda:{_indexes[id(gpu)]}"


def index_in(place: str) -> int | None:
    index = place.partition(":")[2]
    return int(index) if index else None


def set_device(device: object) -> None:
    chosen = None if device == -1 else stand_in_for(device)
    if chosen and (index := _indexes[id(chosen)]) is not None:
        _current().index, _current().is_set = index, True
        start_cuda()


class Using:
    """Stands for torch.cuda.device."""

    def __init__(self, device: object) -> None:
        self._device = device
        self._before: list[tuple[int, bool]] = []

    def choose(self) -> None:
        set_device(self._device)

    def __enter__(self) -> Self:
        self._before.append((_current().index, _current().is_set))
        self.choose()
        return self

    def __exit__(self, *error: object) -> None:
        _current().index, _current().is_set = self._before.pop()


def set_device_by_rank() -> None:
    """As a DeviceMesh does, unless CUDA is in use already."""
    if not _current().is_set and not _used_places and (count := visible.device_count()):
        _current().index, _current().is_set = max(link.process.rank, 0) % count, True


def note_question(library_file: str) -> None:
    if not _CHOOSE_NONE.search(library_file):
        _current().may_be_set_unseen = _cuda.has_library_asked = True


def are_places_certain() -> bool:
    """A library that was told of no GPU may have left out a move between host and GPU."""
    return bool(_cuda.is_gpu_named and not _cuda.has_library_asked)


def current_index() -> int:
    return int(_current().index)


def current_place() -> str:
    is_certain = _current().is_set or not _current().may_be_set_unseen
    return f"cuda:{_current().index}" if is_certain else UNSEEN


def only_place() -> set[str]:
    """That of the current GPU, if it has had tensors and no other has."""
    return set(_used_places) if _used_places == {current_place()} else set()


def _would_be_equal(one: Any, other: Any) -> bool:
    """For two CPU devices. One of unknown origin may stand for any."""
    indexes = [_indexes[id(each)] for each in (one, other) if id(each) in _indexes]
    if len(indexes) == 2:
        return indexes[0] == indexes[1] or (None in indexes and not are_places_certain())
    if indexes:
        return one is not HOST and other is not HOST
    while _at_doubt and (one is HOST) != (other is HOST):
        _at_doubt.pop()()
    return True


def _text_of(device: Any) -> str:
    index = _indexes[id(device)]
    return "cuda" if index is None else f"cuda:{index}"


def _representation_of(device: Any) -> str:
    index = _indexes[id(device)]
    return "device(type='cuda'" + (")" if index is None else f", index={index})")


def _reduce(original: Original, device: Any) -> Any:
    """The script's own pickles name the GPU, as they would in production."""
    if id(device) in _indexes and frames.caller_is_users(PICKLING):
        return torch.device, (_text_of(device),)
    return original(device)


def disguise_stand_ins() -> None:
    """Scripts branch on devices, and torch.device cannot be subclassed."""
    real_equal = torch.device.__eq__

    def is_told() -> bool:
        file = sys._getframe(2).f_code.co_filename
        # torch.load passes its map_location on as text.
        return frames.is_users(file) or file == torch.serialization.__file__

    def disguised(real: Original, pretended: Original) -> Original:
        return lambda device: (pretended if id(device) in _indexes and is_told() else real)(device)

    def comparison(wanted: bool) -> Original:
        def compare(one: Any, other: Any) -> Any:
            if (is_equal := real_equal(one, other)) is NotImplemented:
                return NotImplemented
            return wanted == (is_equal and (not is_told() or _would_be_equal(one, other)))

        return compare

    allow_changes(torch.device)
    around(torch.device, "__reduce__", _reduce)
    torch.device.__copy__ = torch.device.__deepcopy__ = lambda device, memo=None: device
    torch.device.type = property(disguised(real_type.__get__, lambda device: "cuda"))
    torch.device.index = property(disguised(_real_index.__get__, lambda each: _indexes[id(each)]))
    torch.device.__str__ = disguised(torch.device.__str__, _text_of)
    torch.device.__repr__ = disguised(torch.device.__repr__, _representation_of)
    torch.device.__eq__, torch.device.__ne__ = comparison(True), comparison(False)
