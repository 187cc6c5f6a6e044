"""Works out which of a host's GPUs a process would see, by the script's CUDA_VISIBLE_DEVICES."""

import itertools
import os
from types import SimpleNamespace
from typing import Any

from shardsim.torch import frames, link

_VARIABLE = "CUDA_VISIBLE_DEVICES"
_ENVIRON_FILES = ("<frozen os>", os.__file__, "_collections_abc")
_state = SimpleNamespace(is_emptied_by_script=False, has_cuda_started=False, text_at_start=None)


class _Unset(str):
    """The empty list that the script did not set. It stays so through a copy of the environment."""


def hide_empty_list() -> None:
    """An empty CUDA_VISIBLE_DEVICES keeps libraries off real GPUs. The script finds it unset."""

    def is_hidden(key: object) -> bool:
        return key == _VARIABLE and _text_now() is None and frames.caller_is_users(_ENVIRON_FILES)

    class Environment(type(os.environ)):  # type: ignore[misc]
        def __contains__(self, key: object) -> bool:
            return not is_hidden(key) and super().__contains__(key)

        def __getitem__(self, key: str) -> Any:
            value = super().__getitem__(key)
            return _Unset() if key == _VARIABLE and _text_now() is None else value

        def __setitem__(self, key: str, value: str) -> None:
            super().__setitem__(key, value)
            if key == _VARIABLE:
                is_emptied = not value and not isinstance(value, _Unset)
                _state.is_emptied_by_script = is_emptied and frames.caller_is_users(_ENVIRON_FILES)

        def get(self, key: str, default: Any = None) -> Any:
            return default if is_hidden(key) else super().get(key, default)

        def setdefault(self, key: str, value: str) -> Any:
            if is_hidden(key):
                self[key] = value
            return super().setdefault(key, value)

    os.environ.__class__ = Environment


def _text_now() -> str | None:
    text = os.environb.get(_VARIABLE.encode())
    return None if text is None or not (text or _state.is_emptied_by_script) else os.fsdecode(text)


def _text() -> str | None:
    text: str | None = _state.text_at_start if _state.has_cuda_started else _text_now()
    return text


def start_cuda() -> None:
    """CUDA reads the variable once, as it starts."""
    _state.text_at_start, _state.has_cuda_started = _text(), True


def forget_cuda() -> None:
    _state.has_cuda_started = False


def _host_has(name: str) -> bool:
    count = link.process.settings["gpus_per_host"]
    if name.isdecimal():
        return not count or int(name) < count
    return name.startswith(("GPU-", "MIG-"))


def _listed() -> list[str] | None:
    """CUDA reads up to the first GPU that does not exist, and takes none if one is repeated."""
    if (text := _text()) is None:
        return None
    names = list(itertools.takewhile(_host_has, map(str.strip, text.split(","))))
    return names if len(set(names)) == len(names) else []


def ranks_per_host() -> int:
    return int(link.process.settings["device_count"])


def device_count() -> int:
    listed = _listed()
    return ranks_per_host() if listed is None else min(len(listed), ranks_per_host())


def is_available() -> bool:
    if os.environ.get("PYTORCH_NVML_BASED_CUDA_CHECK") != "1":
        start_cuda()
    return device_count() > 0


def name_on_host(index: int) -> str:
    """The GPU's name for all of a host's processes."""
    listed = _listed() or []
    return listed[index] if index < len(listed) else str(index)


def require_gpu(index: int) -> None:
    listed, count = _listed(), link.process.settings["gpus_per_host"]
    if _host_has(str(index)) if listed is None else index < len(listed):
        return
    problem = f"invalid device ordinal {index}" if listed != [] else "no GPU is visible"
    if listed is not None:
        problem += f" with {_VARIABLE}={_text()}"
    if count:
        problem += f" on a host of {count} GPUs (--ranks-per-host)"
    raise link.failing("rank-error", RuntimeError(problem))
