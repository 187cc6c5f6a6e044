"""shape-invariants: the buffers, types and operators that gloo and NCCL take.

A simulated collective would give the right answer for any of them, and so hide what the real one
does. Gloo's rules were read off torch 2.14, and tests/peers/test_launch_gloo.py holds them to it.
NCCL's were recorded on a GPU with torch 2.11, and test_launch_nccl.py holds them to that record.
"""

from collections.abc import Sequence
from enum import Enum, auto
from typing import Any, NoReturn

import torch
from torch._prims_common import suggest_memory_format

from shardsim.torch import buffers, link
from shardsim.torch.buffers import Tensor


class Layout(Enum):
    ANY = auto()  # The backend copies it.
    CLONED = auto()  # Copied, but a dense one keeps its order in memory.
    DENSE = auto()  # Its memory is sent as it lies. Nothing checks that it has no gaps.
    GAPLESS = auto()  # As DENSE, but an error if it has gaps.
    PACKED = auto()  # As DENSE, and cut along the first axis, which must be the outermost.
    CHECKED = auto()  # An error unless it is contiguous or, in some calls, channels-last.


_ANY, _CLONED, _DENSE, _GAPLESS, _PACKED, _CHECKED = Layout
# Of the inputs and of the outputs.
_LAYOUTS = {
    "gloo": {
        "all_reduce": (_DENSE, _DENSE),
        "reduce": (_DENSE, _DENSE),
        "broadcast": (_DENSE, _DENSE),
        "scatter": (_DENSE, _DENSE),
        "reduce_scatter": (_CLONED, _DENSE),
        "all_to_all_single": (_CHECKED, _PACKED),
        "send": (_CHECKED, _CHECKED),
        "recv": (_CHECKED, _CHECKED),
        "": (_ANY, _ANY),
    },
    "nccl": {
        "all_gather": (_CHECKED, _ANY),
        "reduce_scatter": (_ANY, _CHECKED),
        "reduce_scatter_tensor": (_PACKED, _PACKED),
        "gather": (_CHECKED, _DENSE),
        "scatter": (_DENSE, _DENSE),
        "send": (_GAPLESS, _GAPLESS),
        "recv": (_GAPLESS, _GAPLESS),
        "": (_CHECKED, _CHECKED),
    },
}
_DTYPES = frozenset("bool uint8 int8 int32 int64 float16 bfloat16 float32 float64".split())
_COPY_IT = "Pass a contiguous() copy, and copy any result back."
# For the other calls, PyTorch views a complex tensor as real ones.
_WITHOUT_COMPLEX = {
    "gloo": ("gather",),
    "nccl": ("gather", "reduce_scatter", "reduce_scatter_tensor"),
}
_BITWISE = ("BAND", "BOR", "BXOR")


class MisreadError(Exception):
    """The backend would go on, with wrong values."""


class Rules:
    """Those of one backend, for one call."""

    def __init__(self, backend: str, call: str, group_size: int) -> None:
        self.backend, self._call, self._group_size = backend, call, group_size
        self._layouts = _LAYOUTS[backend].get(call, _LAYOUTS[backend][""])
        self._takes_channels_last = backend == "nccl" or call == "all_to_all_single"

    def take_lists_uncopied(self) -> None:
        """NCCL copies a list's tensors by index only if they have one shape."""
        inputs, outputs = (_DENSE if each is _ANY else each for each in self._layouts)
        self._layouts = (inputs, outputs)

    def refuse(self, cause: str) -> NoReturn:
        error = RuntimeError(f"{self._call} on {self.backend} {cause}")
        raise link.failing("shape-invariants", error)

    def require(self, holds: bool, cause: str) -> None:
        if not holds:
            self.refuse(cause)

    def _misreads(self, cause: str) -> None:
        if self._group_size > 1:  # One rank alone moves nothing.
            raise MisreadError(f"gave {self._call} on {self.backend} {cause}")

    def as_sent(self, tensor: Tensor, is_output: bool) -> Tensor:
        """A view whose indexes are in the order in which the backend moves the elements."""
        self._require_dtype(tensor.dtype)
        link.process.counts["shape-invariants"] += 1
        layout = self._layouts[is_output]
        if tensor.is_contiguous() or layout is _ANY:
            return tensor.detach()
        is_dense = buffers.is_dense(tensor)
        # For a single image, this is stricter than is_contiguous(memory_format=channels_last).
        is_accepted = self._takes_channels_last and tensor.is_contiguous(
            memory_format=suggest_memory_format(tensor)
        )
        is_packed = is_dense and buffers.memory_order(tensor)[0] == 0
        view = f"{buffers.describe(tensor)} with strides {tensor.stride()}"
        if (layout is _CHECKED and not is_accepted) or (layout is _GAPLESS and not is_dense):
            self.refuse(f"needs a contiguous tensor, and got {view}. {_COPY_IT}")
        elif (layout is _PACKED and not is_packed) or (layout is _DENSE and not is_dense):
            self._misreads(
                f"a strided view, {view}. The backend takes it for contiguous memory, and moves "
                f"other elements than the view's. {_COPY_IT}"
            )
        return (
            tensor.detach().permute(buffers.memory_order(tensor)) if is_dense else tensor.detach()
        )

    def _require_dtype(self, dtype: Any) -> None:
        name = buffers.name_of(dtype)
        if self.backend == "gloo":
            is_legal = name in _DTYPES or self._call in ("send", "recv")
        else:
            is_legal = name in _DTYPES or name.startswith(("float8", "float4"))
        self.require(is_legal, f"does not take {name}. Convert it, or view it as uint8.")

    def require_complex_support(self, operator: str | None) -> None:
        self.require(
            self._call not in _WITHOUT_COMPLEX[self.backend],
            "does not take complex tensors. Pass torch.view_as_real() of them.",
        )
        self.require(
            operator in (None, "SUM", "AVG", "PREMUL_SUM"), f"has no {operator} of complex tensors"
        )

    def require_one_order(self, source: Tensor, output: Tensor) -> None:
        """For calls that cut one tensor's memory into pieces, and join those in another's."""
        if buffers.permutation_of(source) != buffers.permutation_of(output):
            self._misreads(
                f"an input with strides {source.stride()} and an output with strides "
                f"{output.stride()}. The backend copies memory as it lies, so elements land in "
                "other places. Make both contiguous."
            )

    def require_operator(self, operator: str, dtype: Any) -> None:
        is_float = dtype.is_floating_point
        if self.backend == "nccl":
            is_legal = operator not in _BITWISE and (operator != "PREMUL_SUM" or is_float)
            is_legal &= not (operator == "AVG" and dtype == torch.bool)
        else:
            is_legal = operator != "PREMUL_SUM" and operator not in (
                _BITWISE if is_float else ("AVG",)
            )
        self.require(is_legal, f"has no {operator} of {buffers.name_of(dtype)}")

    def require_list(self, tensors: Sequence[Tensor], role: str) -> None:
        self.require(
            len(tensors) == self._group_size,
            f"needs {self._group_size} {role} tensors, one for each member, and got {len(tensors)}",
        )

    def require_one_dtype(self, tensors: Sequence[Tensor]) -> None:
        names = sorted({buffers.name_of(each.dtype) for each in tensors})
        self.require(len(names) <= 1, f"needs tensors of one dtype, and got {' and '.join(names)}")

    def require_one_shape(self, tensors: Sequence[Tensor]) -> None:
        shapes = list(dict.fromkeys(str(list(each.shape)) for each in tensors))
        self.require(
            len(shapes) <= 1, f"needs tensors of one shape, and got {' and '.join(shapes[:2])}"
        )

    def require_multiple(self, whole: Tensor, share: Tensor, role: str) -> None:
        """`whole` has one `share` for each member."""
        size = self._group_size
        sizes = f"{buffers.describe(whole)} for {size} of {buffers.describe(share)}"
        self.require(whole.numel() == size * share.numel(), f"got an {role} of {sizes}")
        if self.backend == "gloo" and whole.numel() > 0:
            self.require(
                share.dim() > 0 and whole.shape == (size * share.shape[0], *share.shape[1:]),
                f"needs the {role} to be the members' shares joined along dimension 0, and got "
                + sizes,
            )

    def split(self, tensor: Tensor, sizes: Sequence[int], role: str) -> Sequence[Tensor]:
        self.require(tensor.dim() > 0, f"cannot split a scalar {role}")
        rows, members = tensor.shape[0], self._group_size
        if not sizes:
            self.require(
                rows % members == 0,
                f"cannot split the {role}'s {rows} rows evenly among {members} members",
            )
            sizes = [rows // members] * members
        sizes = [int(each) for each in sizes]
        self.require(
            len(sizes) == members and min(sizes) >= 0 and sum(sizes) == rows,
            f"got {role} split sizes {sizes} for {members} members and an {role} of {rows} rows",
        )
        pieces: Sequence[Tensor] = tensor.split(sizes)
        return pieces

    def require_apart(
        self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], own: Sequence[Tensor] = ()
    ) -> None:
        """Outputs overlap nothing, but that `own`, an input and an output, may be one buffer."""
        written = [buffers.extent_of(each) for each in outputs]
        written.sort(key=lambda extent: extent[:2])
        for index, extent in enumerate(written):
            for other in written[index + 1 :]:
                if other.storage != extent.storage or other.begin >= extent.end:
                    break
                if extent.overlaps(other):
                    self._misreads(
                        "outputs that share memory, as a list made with `[tensor] * n` does, so "
                        "one member's values replace another's. Make a tensor for each."
                    )
        in_place = {buffers.extent_of(each)[:3] for each in own}
        storages = {extent.storage for extent in written}
        for tensor in inputs:
            if tensor.untyped_storage()._cdata not in storages:
                continue
            extent = buffers.extent_of(tensor)
            if in_place != {extent[:3]} and any(map(extent.overlaps, written)):
                self._misreads(
                    f"an input, {buffers.describe(tensor)}, that overlaps its output, so elements "
                    "may be overwritten before they are sent. Give the output memory of its own."
                )
