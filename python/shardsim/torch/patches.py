"""Two ways to change a library from outside."""

import functools
import importlib.abc
import importlib.util
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any


def around(owner: object, name: str, wrapper: Callable[..., Any]) -> None:
    """Calls `wrapper` with the original function and the arguments, in the function's place.

    torch.distributed's modules import each other's functions by name, so those copies change too.
    """
    original = getattr(owner, name)

    @functools.wraps(original)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    replace(owner, name, replacement)


def replace(owner: object, name: str, replacement: object) -> None:
    original = getattr(owner, name)
    setattr(owner, name, replacement)
    for module_name, module in list(sys.modules.items()):
        if module_name.startswith("torch.distributed") and vars(module).get(name) is original:
            setattr(module, name, replacement)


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
