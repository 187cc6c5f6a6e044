"""PyTorch's rules for an operation whose tensors are on several devices."""

from collections.abc import Sequence

from shardsim.torch.buffers import Tensor
from shardsim.torch.gpu import devices

# These take a scalar from the host with any device, unless they write to it.
_ELEMENTWISE = frozenset("add sub rsub mul div rdiv pow eq ne lt le gt ge and or where".split())
# These take a scalar from anywhere, as a number.
_OTHERS = frozenset(
    """getitem maximum minimum lerp masked_fill equal allclose cat concat stack gather index_select
    index_add scatter scatter_add dot mm bmm addmm matmul einsum linear embedding embedding_bag
    conv1d conv2d conv3d layer_norm batch_norm mse_loss l1_loss nll_loss cross_entropy
    binary_cross_entropy binary_cross_entropy_with_logits""".split()
)


def is_checked(name: str) -> bool:
    bare = name.strip("_")
    return bare in _ELEMENTWISE or bare in _OTHERS


def problem_with(name: str, placed: Sequence[tuple[Tensor, str]]) -> str:
    """`placed` has each of the call's tensors with its place. Empty unless it surely fails."""
    bare, writes_first = name.strip("_"), name.endswith("_") and not name.endswith("__")

    def counts(position: int, tensor: Tensor, place: str) -> bool:
        if place == "cpu" and not devices.are_places_certain():
            return False
        if place == "cpu" and bare == "getitem":
            return position == 0  # Indexes may stay on the host.
        if tensor.dim() > 0 or bare == "stack":
            return bool(tensor.numel())
        return bare in _ELEMENTWISE and (place != "cpu" or (writes_first and position == 0))

    found = {
        place for position, (each, place) in enumerate(placed) if counts(position, each, place)
    }
    found -= {"", devices.UNSEEN}
    return f"{bare} got tensors on {' and '.join(sorted(found))}" if len(found) > 1 else ""
