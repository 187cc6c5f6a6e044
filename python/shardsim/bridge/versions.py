"""The oldest releases of TorchRec and torch that shardsim works with."""

import re
import sys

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
