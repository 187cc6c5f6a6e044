"""What CUDA's autocast does, and the CPU's, which stands in for it, does not."""

from typing import Any

import torch

from shardsim.protocol import Json
from shardsim.torch import link

_IN_FLOAT32 = frozenset(
    """acos asin cosh sinh tan erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt pow __pow__
    __rpow__ softplus layer_norm rms_norm group_norm cosine_similarity dist pdist renorm logsumexp
    softmax log_softmax sum prod cumsum cumprod norm normalize linalg_vector_norm
    linalg_matrix_norm""".split()
)


def _widened(value: Any) -> Any:
    is_narrow = isinstance(value, torch.Tensor) and value.dtype in (torch.float16, torch.bfloat16)
    return value.float() if is_narrow else value


def arguments_of(name: str, args: Any, kwargs: Json) -> tuple[Any, Json]:
    """For a call on a GPU's tensors."""
    if name == "binary_cross_entropy":
        error = RuntimeError(f"{name} and BCELoss are unsafe to autocast. Use BCEWithLogitsLoss.")
        raise link.failing("rank-error", error)
    if name not in _IN_FLOAT32 or kwargs.get("out") is not None:
        return args, kwargs
    return tuple(map(_widened, args)), {key: _widened(each) for key, each in kwargs.items()}
