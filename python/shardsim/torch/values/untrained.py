"""Finds parameters that get gradients and never change, and optimizers that never get any."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.optim import optimizer as optimizers

from shardsim.protocol import Json
from shardsim.torch import buffers, frames, link
from shardsim.torch.buffers import Tensor
from shardsim.torch.patches import Original, around
from shardsim.torch.values import gradients

_optimized_storages: set[int] = set()
_stepped_storages: set[int] = set()  # At a rate other than 0.
# Whether each step of an optimizer had no gradient, up to the first that had one.
_idle_steps: weakref.WeakKeyDictionary[Any, list[bool]] = weakref.WeakKeyDictionary()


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


def _watch_optimizer(idle_steps: list[bool]) -> None:
    def finish() -> None:
        if len(idle_steps) > 1 and all(idle_steps):
            problem = (
                "stepped an optimizer none of whose parameters ever had a gradient. FSDP replaces "
                "a model's parameters, so make the optimizer after it. Call zero_grad() before "
                "backward(), or after step()."
            )
            link.find("", problem, place=place, warning="never-trained")

    place = frames.here()
    link.process.at_end.append(finish)


def _is_idle(optimizer: Any) -> bool:
    """TorchRec's tables are of other types, and train without a gradient."""
    held = [each for group in optimizer.param_groups for each in group["params"]]
    with buffers.unobserved():
        return (
            all(type(each) is torch.nn.Parameter and each.grad is None for each in held)
            and any(each.requires_grad and each.numel() for each in held)
            and not any(hasattr(each, "_in_backward_optimizers") for each in held)
        )


def _note_step(optimizer: Any, *arguments: object) -> None:
    if optimizer not in _idle_steps:
        _watch_optimizer(_idle_steps.setdefault(optimizer, []))
    if _idle_steps[optimizer][-1:] != [False]:
        _idle_steps[optimizer].append(_is_idle(optimizer))
    for group in optimizer.param_groups:
        if group.get("lr") != 0:
            _stepped_storages.update(buffers.storages_of(group["params"]))


def install() -> None:
    around(optimizers.Optimizer, "add_param_group", _add_param_group)
    optimizers.register_optimizer_step_post_hook(_note_step)
