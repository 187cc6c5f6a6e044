"""TorchRec's sharded pools: an update stores each id's value, and a lookup gives what is stored.

Values are compared as text, which serves tensors and bags alike, and in which NaN equals itself.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import torch

from shardsim.torch import faults, frames, link
from shardsim.torch.buffers import Tensor
from shardsim.torch.patches import Original, around, when_imported
from shardsim.torch.values import coverage, exchange
from shardsim.torch.values.coverage import NotComparable
from shardsim.torch.values.exchange import Exchange

_KINDS = ("ShardedTensorPool", "ShardedKeyedJaggedTensorPool")
_names: dict[int, str] = {}  # By the pool's id.
_running: list[Exchange | None] = []


def _given(pool: Any, values: Any) -> list[str]:
    """What a batch has for each of its ids."""
    if isinstance(values, torch.Tensor):
        return [str(row) for row in values.tolist()]
    if not len(values.lengths()):
        return []
    keys, lengths = values.keys(), values.lengths().tolist()
    items = values.values().tolist()
    if pool.is_weighted:
        items = list(zip(items, values.weights().float().tolist(), strict=True))
    bags, count = _cut(items, lengths), len(lengths) // len(keys)
    firsts = [keys.index(key) * count for key in pool.feature_max_lengths]
    return [str([bags[first + sample] for first in firsts]) for sample in range(count)]


def _cut(items: list[Any], lengths: list[int]) -> list[list[Any]]:
    ends = itertools.pairwise(itertools.accumulate(lengths, initial=0))
    return [items[begin:end] for begin, end in ends]


def _stored(pool: Any, ids: Tensor) -> Iterator[tuple[int, str]]:
    """What the state dict has on this rank, for those of the ids that it holds."""
    state = pool.state_dict(keep_vars=True)
    shards = {k: v.local_shards()[0] for k, v in state.items() if hasattr(v, "local_shards")}
    shard = next(iter(shards.values()))
    first = shard.metadata.shard_offsets[0]
    ids = ids[(ids >= first) & (ids < first + len(shard.tensor))].unique()
    rows = {name: each.tensor[ids - first].tolist() for name, each in shards.items()}
    for at, each in enumerate(ids.tolist()):
        if "_pool" in rows:
            yield each, str(rows["_pool"][at])
            continue
        items = rows["values"][at]
        if pool.is_weighted:
            items = list(zip(items, rows["weights"][at], strict=True))
        yield each, str(_cut(items, rows["key_lengths"][at]))


def _start(pool: Any, what: str, ids: Tensor, values: Any = None) -> Exchange | None:
    if type(pool).__name__ not in _KINDS or not (number := coverage.of(pool).choose(what)):
        return None
    coverage.of(pool).is_watched = True
    with coverage.of(pool).attempt(what):
        if pool._sharding_plan.sharding_type.name != "ROW_WISE" or pool._enable_uvm:
            raise NotComparable("it is replicated, or in unified memory")
        group = pool._sharding_env.process_group
        if id(pool) not in _names:
            _names[id(pool)] = exchange.next_name(group)
        call = Exchange(f"{_names[id(pool)]}-{what}", number, group)
        if len(outside := ids[(ids < 0) | (ids >= pool.pool_size)]):
            problem = f"used id {outside[0]} in {_title(pool)}, which has {pool.pool_size} rows."
            link.find("reference-forward", problem)
        call.publish("ids", (ids.long(), [] if values is None else _given(pool, values)))
        return call
    return None


def _title(pool: Any) -> str:
    return coverage.of(pool).title


def _count(pool: Any, check: str, part: str, count: int) -> None:
    if count:
        link.process.counts[check] += count
        coverage.of(pool).verified.add(part)


def _update(original: Original, pool: Any, /, ids: Tensor, values: Any) -> None:
    call = _start(pool, "updates", ids, values)
    original(pool, ids, values)
    if call is None:
        return
    with coverage.of(pool).attempt("updates"):
        published = call.gather("ids")
        # A rank's last value for an id counts, and nothing says which rank's does.
        latest = [dict(zip(each.tolist(), texts, strict=True)) for each, texts in published]
        stored = dict(_stored(pool, torch.cat([each for each, _ in published])))
        for key, text in stored.items():
            if text not in (given := [each[key] for each in latest if key in each]):
                is_known = hasattr(pool, "feature_max_lengths")
                return link.find(
                    "reference-update",
                    f"stored {text:.200} for id {key} in {_title(pool)}, which was given "
                    f"{given[-1]:.200}." + faults.note("kjt-pool-update-misplaces-bags" * is_known),
                )
        _count(pool, "reference-update", "updates", len(stored))


def _look_up(original: Original, pool: Any, /, ids: Tensor) -> Any:
    _running.append(call := _start(pool, "lookups", ids))
    try:
        awaitable = original(pool, ids)
    finally:
        _running.pop()
    if call is None:
        return awaitable
    place, keys = frames.here(), ids.tolist()

    def compare(output: Any) -> Any:
        with coverage.of(pool).attempt("lookups"):
            stored = {key: text for each in call.gather("rows") for key, text in each.items()}
            for key, text in itertools.zip_longest(keys, _given(pool, output)):
                if text != stored.get(key):
                    problem = f"got {text!s:.200} for id {key} from {_title(pool)}, which holds"
                    link.find(
                        "reference-forward", f"{problem} {stored.get(key)!s:.200}.", place=place
                    )
                    break
            _count(pool, "reference-forward", "outputs", len(keys))
        return output

    awaitable.callbacks.append(compare)
    return awaitable


def _look_up_locally(original: Original, pool: Any, /, ctx: Any, ids: Tensor) -> Any:
    """Every rank's ids have come by now, and no value has left."""
    if _running and (call := _running[-1]):
        with coverage.of(pool).attempt("lookups"):
            wanted = torch.cat([each for each, _ in call.gather("ids")])
            call.publish("rows", dict(_stored(pool, wanted)))
    return original(pool, ctx, ids)


def _watch(kind: Any) -> None:
    around(kind, "update", _update)
    around(kind, "forward", _look_up)
    around(kind, "_lookup_local", _look_up_locally)


def install() -> None:
    when_imported("torchrec.distributed.tensor_pool", lambda m: _watch(m.ShardedTensorPool))
    when_imported(
        "torchrec.distributed.keyed_jagged_tensor_pool",
        lambda module: _watch(module.ShardedKeyedJaggedTensorPool),
    )
