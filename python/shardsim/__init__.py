"""shardsim's Python side. Importing it does not import torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from shardsim.bridge.errors import BridgeError
from shardsim.bridge.model_import import ImportedScenario, from_torchrec
from shardsim.bridge.plan_export import to_torchrec_plan

if TYPE_CHECKING:
    from shardsim.bridge.checkpoint_export import checkpoint_to_torchrec
    from shardsim.bridge.checkpoint_import import checkpoint_from_torchrec

__all__ = [
    "BridgeError",
    "ImportedScenario",
    "checkpoint_from_torchrec",
    "checkpoint_to_torchrec",
    "from_torchrec",
    "to_torchrec_plan",
]

_NEEDING_TORCH = {
    "checkpoint_from_torchrec": "shardsim.bridge.checkpoint_import",
    "checkpoint_to_torchrec": "shardsim.bridge.checkpoint_export",
}


def __getattr__(name: str) -> Any:
    if name not in _NEEDING_TORCH:
        raise AttributeError(f"module 'shardsim' has no attribute {name!r}")
    return getattr(import_module(_NEEDING_TORCH[name]), name)
