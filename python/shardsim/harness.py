"""The few definitions that both the ranks and a stand-alone script need.

A script gets copies of those that it uses, and of the imports that these use, so nothing here may
import shardsim.
"""

from typing import Any

import torch
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torchrec import EmbeddingBagCollection, KeyedJaggedTensor
from torchrec.distributed.comm_ops import set_use_sync_collectives
from torchrec.modules import mc_embedding_modules
from torchrec.modules.mc_modules import ManagedCollisionCollection
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward


class Model(torch.nn.ModuleDict):
    """Gives each collection its batch. Results are keyed by (kind, collection, output)."""

    def forward(self, batches: dict[str, Any], uneven: Any = ()) -> dict[tuple[str, str, str], Any]:
        results = {}
        for name, batch in batches.items():
            set_use_sync_collectives(name in uneven)  # Gloo cannot scatter uneven parts.
            output = self[name](batch)
            if isinstance(output, tuple):
                output, remapped = output
                if (remapped := remapped.wait()) is not None:
                    for key, rows in remapped.to_dict().items():
                        results["remapped", name, key] = rows.values()
            output = output.wait()
            if isinstance(output, dict):
                results |= {("output", name, key): each.values() for key, each in output.items()}
            else:
                results |= {("output", name, key): output[key] for key in list(output.keys())}
        return results


def with_managed_collision(tables: Any, remappers: dict[str, Any], return_remapped: bool) -> Any:
    if isinstance(tables, EmbeddingBagCollection):
        wrapper = mc_embedding_modules.ManagedCollisionEmbeddingBagCollection
        configs = tables.embedding_bag_configs()
    else:
        wrapper = mc_embedding_modules.ManagedCollisionEmbeddingCollection
        configs = tables.embedding_configs()
    collisions = ManagedCollisionCollection(remappers, configs)
    return wrapper(tables, collisions, return_remapped_features=return_remapped)


def fuse_optimizers(model: Any, optimizers: dict[str, Any]) -> None:
    for key, (optimizer, settings) in optimizers.items():
        apply_optimizer_in_backward(optimizer, [model.get_parameter(key)], settings)


def make_optimizers(model: Any, optimizers: dict[str, Any]) -> dict[str, Any]:
    """Ordinary optimizers, for those of the parameters that this rank holds and has not fused."""
    held = {key: each for key, each in model.named_parameters() if each.numel()}
    return {
        key: optimizer([held[key]], **settings)
        for key, (optimizer, settings) in optimizers.items()
        if key in held and key not in model.fused_optimizer.params
    }


def jagged(bags: dict[str, Any], weights: Any = None, inverse: Any = None) -> Any:
    def flat(by_feature: dict[str, Any], dtype: Any) -> Any:
        items = [item for each in by_feature.values() for bag in each for item in bag]
        return torch.tensor(items, dtype=dtype)

    lengths = [len(bag) for each in bags.values() for bag in each]
    return KeyedJaggedTensor(
        keys=list(bags),
        values=flat(bags, torch.int64),
        lengths=torch.tensor(lengths, dtype=torch.int32),
        weights=weights and flat(weights, torch.float32),
        stride_per_key_per_rank=inverse and [[len(each)] for each in bags.values()],
        inverse_indices=inverse and (list(inverse), torch.tensor([*inverse.values()]).long()),
    )


def local_shards(tensor: Any) -> list[tuple[list[int], Any]]:
    """The offsets and values of what this rank holds of a state_dict's tensor."""
    if isinstance(tensor, ShardedTensor):
        return [(shard.metadata.shard_offsets, shard.tensor) for shard in tensor.local_shards()]
    return [([0] * tensor.dim(), tensor)]


def write_rows(table: Any, rows: dict[int, list[float]]) -> None:
    for (top, left), shard in local_shards(table):
        height, width = shard.shape
        if held := [row for row in rows if top <= row < top + height]:
            values = [rows[row][left : left + width] for row in held]
            shard.data[[row - top for row in held]] = shard.new_tensor(values)


def train(results: dict[Any, Any], gradients: dict[Any, Any], optimizers: dict[str, Any]) -> None:
    """Sends `gradients` backward from the outputs. Fused tables are updated on the way."""
    outputs = [results["output", *key] for key in gradients]
    given = zip(outputs, gradients.values(), strict=True)
    torch.autograd.backward(outputs, [out.new_tensor(grad).view(out.shape) for out, grad in given])
    for optimizer in optimizers.values():
        optimizer.step()
    # Only now, as the tables of one dense kernel share a gradient.
    for optimizer in optimizers.values():
        optimizer.zero_grad()


def fused_state(table: Any, state: Any) -> list[tuple[list[int], Any]]:
    """As `local_shards`, for a fused optimizer's state, but with the offsets of the weights."""
    if state is None:
        return []
    by_column = [sorted(local_shards(each), key=lambda s: s[0][::-1]) for each in (table, state)]
    return [(offsets, values) for (offsets, _), (_, values) in zip(*by_column, strict=True)]


def dense_state(table: Any, optimizer: Any) -> list[tuple[list[int], Any]]:
    """The same for an ordinary Adagrad, whose parameter is this rank's shards, stacked."""
    shards = []
    for stack, state in optimizer.state.items():
        for offsets, shard in local_shards(table):
            if "sum" in state and shard.numel():
                top = (shard.data_ptr() - stack.data_ptr()) // shard[0].nbytes
                shards.append((offsets, state["sum"][top : top + len(shard)].squeeze(1)))
    return shards


def element(shards: list[tuple[list[int], Any]], row: int, column: int) -> Any:
    """The number at a row and column of the whole table."""
    for (top, left), shard in sorted(shards, key=lambda shard: -shard[0][1]):
        if top <= row < top + len(shard) and left <= column:
            return shard[row - top, column - left] if shard.dim() == 2 else shard[row - top]
    raise IndexError(f"this rank does not hold row {row}, column {column}")
