"""Runs shardsim, and carries models to and from TorchRec. Importing it does not import torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from shardsim.bridge.model_import import ImportedScenario, from_torchrec
from shardsim.bridge.plan_export import to_torchrec_plan
from shardsim.commands import fuzz, run
from shardsim.errors import BridgeError, InputError, ShardsimError, UnavailableError
from shardsim.launching import launch, record
from shardsim.program import fixtures, version
from shardsim.results import (
    Check,
    Finding,
    FuzzFailure,
    FuzzResult,
    RunResult,
    WorldResult,
    assert_ok,
)

if TYPE_CHECKING:
    from shardsim.bridge.checkpoint_export import checkpoint_to_torchrec
    from shardsim.bridge.checkpoint_import import checkpoint_from_torchrec

__all__ = [
    "BridgeError",
    "Check",
    "Finding",
    "FuzzFailure",
    "FuzzResult",
    "ImportedScenario",
    "InputError",
    "RunResult",
    "ShardsimError",
    "UnavailableError",
    "WorldResult",
    "assert_ok",
    "checkpoint_from_torchrec",
    "checkpoint_to_torchrec",
    "fixtures",
    "from_torchrec",
    "fuzz",
    "launch",
    "record",
    "run",
    "to_torchrec_plan",
    "version",
]

_NEEDING_TORCH = {
    "checkpoint_from_torchrec": "shardsim.bridge.checkpoint_import",
    "checkpoint_to_torchrec": "shardsim.bridge.checkpoint_export",
}


def _load_on_first_use(name: str) -> Any:
    if name not in _NEEDING_TORCH:
        raise AttributeError(f"module 'shardsim' has no attribute {name!r}")
    try:
        return getattr(import_module(_NEEDING_TORCH[name]), name)
    except ModuleNotFoundError as error:
        error.add_note(f"shardsim.{name} needs the extra: install shardsim[torchrec].")
        raise


# A type checker that saw this would accept any misspelt name.
if not TYPE_CHECKING:
    __getattr__ = _load_on_first_use
