"""Ways to change a library from outside."""

import ctypes
import functools
import importlib.abc
import importlib.util
import pkgutil
import sys
from collections.abc import Callable
from types import BuiltinFunctionType, ModuleType
from typing import Any

Original = Callable[..., Any]

_IMMUTABLE_TYPE = 1 << 8


class _BuiltIn:
    """Like the function that it replaces, it is no method when a class holds it, and it pickles."""

    def __init__(self, wrapper: Callable[..., Any], module: Any, name: str) -> None:
        self._wrapper, self._original = wrapper, getattr(module, name)
        self._path = f"{module.__name__}:{name}"
        functools.update_wrapper(self, self._original)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._wrapper(self._original, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (self._path,)


def around(owner: object, name: str, wrapper: Callable[..., Any]) -> None:
    """Calls `wrapper` with the original function and the arguments, in the function's place.

    torch.distributed's modules import each other's functions by name, so those copies change too.
    """
    original = getattr(owner, name)

    @functools.wraps(original)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    is_built_in = isinstance(original, BuiltinFunctionType) and isinstance(owner, ModuleType)
    replace(owner, name, _BuiltIn(wrapper, owner, name) if is_built_in else replacement)


def replace(owner: object, name: str, replacement: object) -> None:
    original = getattr(owner, name)
    setattr(owner, name, replacement)
    for module_name, module in list(sys.modules.items()):
        if module_name.startswith("torch.distributed") and vars(module).get(name) is original:
            setattr(module, name, replacement)


def allow_changes(kind: type) -> None:
    """Clears CPython's flag for a type that cannot be changed, wherever this version keeps it."""
    words = (ctypes.c_ulong * 32).from_address(id(kind))
    words[list(words).index(kind.__flags__)] &= ~_IMMUTABLE_TYPE


def when_imported(name: str, patch: Callable[[ModuleType], None]) -> None:
    if name in sys.modules:
        patch(sys.modules[name])
        return

    def run_and_patch(run: Callable[[ModuleType], None], module: ModuleType) -> None:
        run(module)
        patch(module)

    class Finder(importlib.abc.MetaPathFinder):
        def find_spec(self, wanted: str, path: object, target: object = None) -> Any:
            if wanted != name:
                return None
            sys.meta_path.remove(self)
            spec = importlib.util.find_spec(name)
            if spec is not None:
                around(spec.loader, "exec_module", run_and_patch)
            return spec

    sys.meta_path.insert(0, Finder())
