"""Hooks on autograd's graph, which see gradients as they enter and leave a module."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch

from shardsim.torch import buffers
from shardsim.torch.buffers import Tensor

Edge = tuple[Any, int]  # A node, and the number of one of its outputs.


def is_plain_pass() -> bool:
    """Whether this backward pass reaches every leaf, and is the only one through its graph."""
    keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph()
    return not keeps_graph and bool(torch.autograd._is_checkpoint_valid())


def readable(gradient: Any) -> Any:
    """None for one that has no values of its own, as a DTensor. Reading it would crash."""
    if type(gradient).__name__ == "AsyncCollectiveTensor":
        gradient = gradient.wait()
    kind: Any = type(gradient)
    return None if gradient is None or buffers.wraps_tensors(kind) else gradient.detach()


def on_output_gradient(output: Tensor, callback: Callable[[Tensor | None], None]) -> None:
    """After the script's own hooks. The callback gets None if part of the gradient is unseen."""
    alias, version, is_view = output.detach(), output._version, output._is_view()
    number = output.output_nr

    def hook(gradients: tuple[Tensor | None, ...]) -> None:
        # Writing into a view leads the later part of its gradient round this node.
        if not is_plain_pass() or (is_view and alias._version != version):
            return callback(None)
        given = gradients[number]
        callback(torch.zeros_like(alias) if given is None else readable(given))

    output.grad_fn.register_prehook(hook)


def on_gradient_from_outside(output: Tensor, callback: Callable[[Tensor | None], None]) -> None:
    """As `on_output_gradient`, but before the hooks that the output's maker has put on it."""
    own = dict(output._backward_hooks or {})
    first: list[Tensor] = []
    if not own:
        return on_output_gradient(output, callback)
    hooks = output._backward_hooks
    hooks.clear()
    output.register_hook(first.append)
    hooks.update(own)

    def hook(gradient: Tensor | None) -> None:
        is_known = gradient is not None and len(hooks) == len(own) + 1
        callback(readable(first[-1]) if is_known and first else None)

    on_output_gradient(output, hook)


class Graph:
    """The nodes that one call made. Uses of a parameter elsewhere, as in a penalty, are outside."""

    def __init__(self, inputs: Iterable[Tensor], callback: Callable[[Tensor, Any], None]) -> None:
        """Make it before the call. The callback gets an input or a leaf, and a gradient for it."""
        self._inputs = {(x.grad_fn, x.output_nr): x for x in inputs if x.grad_fn is not None}
        self._first, self._callback = torch.autograd._get_sequence_nr(), callback
        self._nodes: set[Any] = set()
        self._edges: set[Edge] = set()
        self._outputs: list[Edge] = []

    def add_output(self, output: Tensor) -> None:
        self._outputs.append((output.grad_fn, output.output_nr))
        waiting = [output.grad_fn]
        while waiting:
            node = waiting.pop()
            if node is None or node in self._nodes or node._sequence_nr() < self._first:
                continue
            self._nodes.add(node)
            self._edges.update(node.next_functions)
            for index, edge in enumerate(node.next_functions):
                source = self._inputs.get(edge, getattr(edge[0], "variable", None))
                if source is None:
                    waiting.append(edge[0])
                else:
                    node.register_hook(functools.partial(self._report, source, index))

    def has_distinct_outputs(self) -> bool:
        """Otherwise the gradient at one output holds that of another, or of an input."""
        outputs = set(self._outputs)
        are_own = all(node in self._nodes for node, _ in outputs)
        return are_own and len(outputs) == len(self._outputs) and not outputs & self._edges

    def _report(self, source: Tensor, index: int, gradients: Any, received: object) -> None:
        self._callback(source, readable(gradients[index]))
