"""CPU forms of what PyTorch and FBGEMM offer only on GPUs, and many scripts use."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map_only

from shardsim.torch.buffers import Tensor
from shardsim.torch.patches import around, when_imported


class _SumOverRanks(torch.autograd.Function):
    """Like the real SyncBatchNorm, it makes one collective going forward and one going back."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, group: Any) -> Tensor:
        ctx.group, total = group, values.clone()
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _SumOverRanks.apply(gradient, ctx.group), None


def _normalize_over_ranks(norm: Any, batch: Tensor) -> Tensor:
    norm._check_input_dim(batch)
    columns = batch.double().movedim(1, -1)
    flat = columns.reshape(-1, batch.shape[1])
    own = torch.stack([flat.sum(0), flat.square().sum(0), flat.new_full(flat.shape[1:], len(flat))])
    sums, squares, count = _SumOverRanks.apply(own, norm.process_group)
    mean = sums / count
    variance = (squares / count - mean.square()).clamp(min=0)
    if norm.track_running_stats:
        with torch.no_grad():
            norm.num_batches_tracked += 1
            share = 1 / int(norm.num_batches_tracked) if norm.momentum is None else norm.momentum
            unbiased = variance * count / (count - 1)
            for running, new in ((norm.running_mean, mean), (norm.running_var, unbiased)):
                running.lerp_(new.to(running.dtype), share)
    columns = (columns - mean) * (variance + norm.eps).rsqrt()
    if norm.weight is not None:
        columns = columns * norm.weight + (0 if norm.bias is None else norm.bias)
    return columns.movedim(-1, 1).to(batch.dtype).contiguous()


def _look_up_sequences(tables: Any, indices: Tensor, offsets: Tensor) -> Tensor:
    """FBGEMM's dense kernel, which data-parallel tables use, always pools on the CPU."""
    feature_count, width = len(tables.weights_offsets), tables.max_D
    bounds = offsets[torch.arange(feature_count + 1) * ((len(offsets) - 1) // feature_count)]
    first_rows = (tables.weights_offsets // width).repeat_interleave(bounds.diff().long())
    return torch.nn.functional.embedding(indices + first_rows, tables.weights.view(-1, width))


def install(is_cuda_script: Callable[[], bool]) -> None:
    def forward(original: Callable[..., Any], norm: Any, input: Tensor) -> Tensor:
        is_shared = (
            norm.training and dist.is_initialized() and dist.get_world_size(norm.process_group) > 1
        )
        return (_normalize_over_ranks if is_shared and is_cuda_script() else original)(norm, input)

    def check_device(original: Callable[..., Any], *args: Any) -> None:
        if not is_cuda_script():
            original(*args)

    def look_up(
        original: Callable[..., Any],
        tables: Any,
        indices: Tensor,
        offsets: Tensor,
        *args: Any,
        **kwargs: Any,
    ) -> Tensor:
        if tables.pooling_mode.name == "NONE" and is_cuda_script():
            return _look_up_sequences(tables, indices, offsets)
        return original(tables, indices, offsets, *args, **kwargs)

    def infer(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Tensor:
        """FBGEMM's fused kernel has no CPU form under inference_mode, but has under no_grad."""
        if not (torch.is_inference_mode_enabled() and is_cuda_script()):
            return original(*args, **kwargs)
        with torch.inference_mode(False), torch.no_grad():
            args, kwargs = tree_map_only(torch.Tensor, torch.clone, (args, kwargs))
            return original(*args, **kwargs)

    def patch_tables(fbgemm: Any) -> None:
        around(fbgemm.DenseTableBatchedEmbeddingBagsCodegen, "forward", look_up)
        around(fbgemm.SplitTableBatchedEmbeddingBagsCodegen, "forward", infer)

    when_imported("fbgemm_gpu.split_table_batched_embeddings_ops_training", patch_tables)
    around(torch.nn.SyncBatchNorm, "forward", forward)
    around(
        torch.nn.parallel.DistributedDataParallel, "_passing_sync_batchnorm_handle", check_device
    )
    when_imported(
        "torch.distributed.fsdp._init_utils",
        lambda fsdp: around(fsdp, "_check_module_states_for_sync_module_states", check_device),
    )
