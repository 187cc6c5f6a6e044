"""The other packages that parts of shardsim need. Running a scenario needs none of them."""

import importlib
import re
import shlex
import sys
from typing import Any

from shardsim.errors import UnavailableError

# Older releases of TorchRec lack attributes that the import and the target read. Before torch 2.10,
# a crafted file can run code in torch.load(weights_only=True): CVE-2025-32434, CVE-2026-24747.
_FLOORS = {"torchrec": (1, 5), "torch": (2, 10)}


def too_old(package: str) -> str | None:
    """Why the imported `package` will not do. A build from source may have no version to judge."""
    found = str(getattr(sys.modules.get(package), "__version__", ""))
    numbers = re.match(r"(\d+)\.(\d+)", found)
    major, minor = _FLOORS[package]
    if numbers is None or (int(numbers[1]), int(numbers[2])) >= (major, minor):
        return None
    return f"this Python has {package} {found}, and shardsim needs {major}.{minor} or later"


def require(package: str, purpose: str) -> Any:
    """Imports a dependency, which a Python that found shardsim through PYTHONPATH may lack."""
    try:
        return importlib.import_module(package.replace("-", "_"))
    except ImportError as error:
        raise UnavailableError(
            f"{purpose} needs the Python package {package}: {error}",
            f"Install it with `{shlex.quote(sys.executable)} -m pip install {package}`.",
        ) from None
