"""Finds parameters that get gradients and never change."""

from collections.abc import Callable, Iterable
from typing import Any

from torch.optim import optimizer as optimizers

from shardsim.protocol import Json
from shardsim.torch import buffers, frames, link
from shardsim.torch.buffers import Tensor
from shardsim.torch.patches import Original, around
from shardsim.torch.values import gradients

_optimized_storages: set[int] = set()
_stepped_storages: set[int] = set()  # At a rate other than 0.


def is_optimized(parameter: Tensor) -> bool:
    """Whether a torch optimizer holds it."""
    return bool(buffers.storages_of([parameter]) & _optimized_storages)


def watch(named: Iterable[tuple[str, Tensor]]) -> None:
    place = frames.here()
    for name, parameter in named:
        if parameter.requires_grad and buffers.has_values(parameter):
            link.process.at_end.append(_watch_one(name, parameter, place))


def _watch_one(name: str, parameter: Tensor, place: Json) -> Callable[[], None]:
    checksums: list[int | None] = []  # As of its first two gradients that were not 0.

    def note(gradient: Tensor | None) -> None:
        gradient = gradients.readable(gradient) if len(checksums) < 2 else None
        with buffers.unobserved():
            if gradient is not None and gradient.to_dense().any():
                checksums.append(buffers.checksum(parameter))

    def finish() -> None:
        # One backward pass and no step is a look at gradients, and no training.
        if len(checksums) + bool(_stepped_storages) < 2 or not checksums:
            return
        with buffers.unobserved():
            is_same = {buffers.checksum(parameter)} == set(checksums)
        # A step may be too small to change a number, as for a bias before a batch norm.
        if is_same and not buffers.storages_of([parameter]) & _stepped_storages:
            cause = "No optimizer holds it"
            if is_optimized(parameter):
                cause = "An optimizer holds it, but its rate is 0, or it never steps"
            problem = (
                f'never changed the parameter "{name}", which got gradients. {cause}. If that is '
                "meant, set requires_grad to False."
            )
            link.find("", problem, place=place, warning="never-trained")

    parameter.register_hook(note)
    return finish


def _add_param_group(original: Original, optimizer: Any, param_group: Json) -> None:
    original(optimizer, param_group)
    _optimized_storages.update(buffers.storages_of(optimizer.param_groups[-1]["params"]))


def _note_step(optimizer: Any, *arguments: object) -> None:
    for group in optimizer.param_groups:
        if group.get("lr") != 0:
            _stepped_storages.update(buffers.storages_of(group["params"]))


def install() -> None:
    around(optimizers.Optimizer, "add_param_group", _add_param_group)
    optimizers.register_optimizer_step_post_hook(_note_step)
