"""What was compared of each sharded module, and why the rest was not."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from shardsim.protocol import Json
from shardsim.torch import buffers, frames, link

_EARLY_CALLS = 8
KEY_ORDER = "whether later code depends on the order of its keys, which the plan has changed"


class NotComparable(Exception):
    """Its text completes "they were not compared, as"."""


def reason_for(error: Exception) -> str:
    if isinstance(error, NotComparable | link.Muted):
        return str(error)
    return f"the reference raised {frames.summary_of(error).splitlines()[0][:200]}"


@dataclass
class Coverage:
    module: Any  # Kept alive, so that its id stays its own.
    kind: str
    path: str | None = None  # In the model that DistributedModelParallel was given.
    verified: set[str] = field(default_factory=set)  # Such as "outputs".
    gaps: dict[str, str] = field(default_factory=dict)  # The reason for each such part.
    is_watched: bool = False
    _calls: Counter[tuple[str, bool, bool]] = field(default_factory=Counter)

    @property
    def title(self) -> str:
        return f'"{self.path}" ({self.kind})' if self.path else self.kind

    def choose(self, what: str = "calls", early_count: int = _EARLY_CALLS, base: int = 2) -> int:
        """Numbers a call from 1, or gives 0 unless it is early or its count is a power of `base`.

        An evaluation before training must not use up the calls that are compared.
        """
        mode = (what, self.module.training, torch.is_grad_enabled())
        count = self._calls[mode] = self._calls[mode] + 1
        if count <= early_count or count in (base**power for power in range(32)):
            return sum(n for key, n in self._calls.items() if key[0] == what)
        self.gaps[f"most {what} after the first {early_count}"] = ""
        return 0

    @contextlib.contextmanager
    def attempt(self, part: str) -> Iterator[None]:
        """For our own work. An error in it is no fault of the script's, and leaves a gap."""
        try:
            with buffers.unobserved(), link.muted():
                yield
        except Exception as error:
            self.gaps[part] = reason_for(error)


def if_possible() -> contextlib.AbstractContextManager[None]:
    """As `attempt`, for work whose lack shows later if it matters."""
    return Coverage(None, "").attempt("")


by_module: dict[int, Coverage] = {}


def of(module: Any) -> Coverage:
    kind = type(module).__name__.removeprefix("Sharded")
    return by_module.setdefault(id(module), Coverage(module, kind))


def summary() -> Json:
    """For the verdict, as the rank ends."""
    verified, notes, idle = [], set(link.process.notes), []
    for each in by_module.values():
        verified += [(each.title, part) for part in sorted(each.verified)]
        notes |= {
            f"of {each.title}: {part}" + (f", as {reason}" if reason else "")
            for part, reason in each.gaps.items()
        }
        if not each.verified and not any(each.gaps.values()):
            reason = "it gave only zeros, NaN or noise" if each._calls else "it was never called"
            reason = reason if each.is_watched else "launch has no reference for it"
            # This counts only if no other rank has verified the module.
            idle.append((each.title, f"of {each.title}: outputs, as {reason}"))
    by_module.clear()
    return {"verified": verified, "notes": sorted(notes), "idle": idle}
