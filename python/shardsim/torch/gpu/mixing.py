"""PyTorch's rules for an operation whose tensors are on several devices."""

from collections.abc import Sequence

from shardsim.torch.buffers import Tensor
from shardsim.torch.gpu import devices

_NO_SCALARS = frozenset(["stack", "equal", "assignment"])
# These take a scalar from the host with any device, unless they write to it.
_HOST_SCALARS = frozenset(
    """add sub rsub mul div rdiv floordiv remainder pow eq ne lt le gt ge and or xor where maximum
    minimum max min clamp lerp mse_loss l1_loss smooth_l1_loss huber_loss nll_loss cross_entropy
    binary_cross_entropy binary_cross_entropy_with_logits""".split()
)
# These have a parameter for a number, which a scalar from anywhere can fill.
_ANY_SCALARS = frozenset(
    """getitem setitem addcmul addcdiv masked_fill masked_select allclose cat concat
    hstack vstack gather index_select index_add index_copy scatter scatter_add searchsorted
    bucketize dot mv mm bmm addmm baddbmm matmul outer einsum cosine_similarity linear embedding
    embedding_bag conv1d conv2d conv3d layer_norm batch_norm group_norm kl_div lstm gru
    rnn_tanh rnn_relu lstm_cell gru_cell scaled_dot_product_attention
    multi_head_attention_forward""".split()
)
_KNOWN = _NO_SCALARS | _HOST_SCALARS | _ANY_SCALARS
# These copy, or read only a shape.
_FREE = frozenset(
    """copy foreach_copy view_as reshape_as expand_as resize_as new_tensor is_same_size set grad
    backward has_compatible_shallow_copy_type""".split()
)


def is_known(name: str) -> bool:
    """Whether PyTorch surely raises the problems that `problem_with` finds in this operation."""
    return name.strip("_") in _KNOWN


def problem_with(name: str, tensors: Sequence[Tensor], places: Sequence[str]) -> str:
    """`places` are those of the call's tensors. Empty if they can be mixed."""
    bare, writes_first = name.strip("_"), name.endswith("_") and not name.endswith("__")

    def counts(position: int, tensor: Tensor, place: str) -> bool:
        if place == "cpu" and bare in ("getitem", "setitem"):
            return position == 0  # Indexes may stay on the host.
        if tensor.dim() > 0 or bare in _NO_SCALARS:
            return bool(tensor.numel())
        return bare in _HOST_SCALARS and (place != "cpu" or (writes_first and position == 0))

    found = {place for at, place in enumerate(places) if counts(at, tensors[at], place)}
    found -= {"", devices.UNSEEN}
    if len(found) < 2 or bare in _FREE:
        return ""
    return f"{bare} got tensors on {' and '.join(sorted(found))}"
