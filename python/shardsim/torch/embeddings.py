"""unsharded-parity for TorchRec's collections: a lookup gives what the whole tables would.

The reference reads the rows that the state dict shows just before the lookup, and pools them in
double precision. Ranks pass ids and rows through files in the run's folder. TorchRec's own
all-to-alls order each write before its reads, so watching adds no collective. Gradients and fused
updates are not compared, except that a replicated table must have an optimizer.
"""

import inspect
import pickle
import sys
import zlib
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from shardsim.protocol import Json
from shardsim.torch import buffers, frames, link, replicas
from shardsim.torch.buffers import Tensor
from shardsim.torch.patches import around, when_imported

Original = Callable[..., Any]

_ROUNDING = 2.0**-24
_SMALLEST = 2.0**-126
_MEAN_EPSILON = 1e-6  # TorchRec adds it to the length by which it divides a row-wise mean.
_EARLY_LOOKUPS = 8  # Later ones are compared if their number is a power of two.
_WATCHED = {
    "ShardedEmbeddingBagCollection": "embedding_bags",
    "ShardedEmbeddingCollection": "embeddings",
}

_watches: dict[int, "Watch"] = {}  # By the module's id. A watch keeps its module alive.
_module_counts: Counter[str] = Counter()
_optimized_storages: set[int] = set()


class NotComparable(Exception):
    """Its text completes "its outputs were not compared, as"."""


def _wrapped(value: Any) -> Any:
    """Arrays pickle many times as fast as tensors."""
    if isinstance(value, dict):
        return {key: _wrapped(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_wrapped(each) for each in value]
    return value.numpy() if isinstance(value, torch.Tensor) else value


class Watch:
    def __init__(self, module: Any, given: Json) -> None:
        self.module, self.group = module, given["env"].process_group
        self.configs = list(module._table_name_to_config.values())
        self.is_pooled = "Bag" in type(module).__name__
        self.title = "the sharded collection of " + ", ".join(
            f'"{c.name}"' for c in self.configs[:3]
        )
        self.title += " and more" * (len(self.configs) > 3)
        self.place, self.fused_params = frames.here(), given.get("fused_params") or {}
        self.lookup_count = self.compared_count = 0
        self.gap, self._lookup_place = "", self.place
        self.untrained: dict[str, int | None] = {}  # The checksums of replicated tables.
        key = self.group.identity["key"]
        _module_counts[key] += 1
        self._name = f"lookup-{zlib.crc32(key.encode())}-{_module_counts[key]}"

    def _tables(self) -> Json:
        state, prefix = self.module.state_dict(), _WATCHED[type(self.module).__name__]
        return {config.name: state[f"{prefix}.{config.name}.weight"] for config in self.configs}

    def _path(self, number: int, kind: str, member: int) -> Path:
        return Path(link.process.settings["folder"], f"{self._name}-{number}-{kind}-{member}")

    def _publish(self, number: int, kind: str, value: object) -> None:
        self._path(number, kind, self.group.rank()).write_bytes(pickle.dumps(_wrapped(value)))

    def _gather(self, number: int, kind: str) -> list[Any]:
        try:
            paths = [self._path(number, kind, member) for member in range(self.group.size())]
            return [pickle.loads(path.read_bytes()) for path in paths]
        except FileNotFoundError:
            raise NotComparable("the ranks did not all take part in a lookup") from None

    def start(self, features: Any) -> Json:
        """A rank's bags: the lengths, the ids and the weights, by feature."""
        if type(features).__name__ != "KeyedJaggedTensor" or features.variable_stride_per_key():
            raise NotComparable("its input has variable batches, or is no KeyedJaggedTensor")
        lengths = features.lengths().long().view(len(features.keys()), features.stride())
        counts = lengths.sum(1).tolist()
        ids, weights = features.values().long().clone(), features.weights_or_none()
        if self.is_pooled and self.module._is_weighted and weights is not None:
            weights = weights.detach().double()
        else:
            weights = torch.ones(len(ids), dtype=torch.float64)
        if (
            sum(counts) != len(ids)
            or len(weights) != len(ids)
            or len(set(features.keys())) < len(counts)
        ):
            raise NotComparable("its input repeats a key, or has lengths that do not fit its ids")
        parts = zip(lengths.clone(), ids.split(counts), weights.split(counts), strict=True)
        bags = dict(zip(features.keys(), parts, strict=True))
        if any(name not in bags for config in self.configs for name in config.feature_names):
            raise NotComparable("its input lacks a feature")
        wanted = {c.name: torch.cat([bags[f][1] for f in c.feature_names]) for c in self.configs}
        self._publish(self.lookup_count, "ids", wanted)
        return {"number": self.lookup_count, "bags": bags, "wanted": wanted}

    def read_rows(self, lookup: Json) -> None:
        """Of each shard here: the ids that any rank wants, its first column, and their rows."""
        tables = self._tables()
        sharded = {name: table for name, table in tables.items() if hasattr(table, "local_shards")}
        wanted = self._gather(lookup["number"], "ids") if sharded else []
        # An output is lazy, and may be compared at a line that only uses it.
        lookup["replicated"], lookup["place"], blocks = {}, frames.here(), []
        for name, table in tables.items():
            if name not in sharded:
                ids = lookup["wanted"][name].unique()
                ids = ids[(ids >= 0) & (ids < len(table))]
                lookup["replicated"][name] = (ids, 0, table[ids].float())
                continue
            for shard in table.local_shards():
                (first, column), rows = shard.metadata.shard_offsets, shard.tensor
                ids = torch.cat([torch.from_numpy(each[name]) for each in wanted]).unique()
                ids = ids[(ids >= first) & (ids < first + len(rows))]
                blocks.append((name, ids, column, rows[ids - first].float()))
        lookup["has_shards"] = bool(sharded)
        self._publish(lookup["number"], "rows", blocks)

    def compare(self, lookup: Json, output: Any) -> None:
        blocks: dict[str, list[Any]] = {name: [each] for name, each in lookup["replicated"].items()}
        for member in self._gather(lookup["number"], "rows") if lookup["has_shards"] else []:
            for name, ids, column, rows in member:
                block = (torch.from_numpy(ids), column, torch.from_numpy(rows))
                blocks.setdefault(name, []).append(block)
        self._lookup_place = lookup["place"]
        uses = Counter(name for config in self.configs for name in config.feature_names)
        for config in self.configs:
            for feature in config.feature_names:
                key = feature if uses[feature] == 1 else f"{feature}@{config.name}"
                own = output[key] if self.is_pooled else output[key].values()
                subject = f'table "{config.name}", feature "{feature}", lookup {lookup["number"]}'
                self._compare(subject, config, lookup["bags"][feature], blocks[config.name], own)
        self.compared_count += 1

    def _compare(self, subject: str, config: Any, bags: Any, blocks: Any, output: Tensor) -> None:
        lengths, ids, weights = bags
        if output.dtype != torch.float32:
            raise NotComparable(f"they are {buffers.name_of(output.dtype)}")
        if len(outside := ids[(ids < 0) | (ids >= config.num_embeddings)]):
            self._find(
                f"looked up id {outside[0]} in {subject}, which has {config.num_embeddings} rows. "
                "The unsharded module raises, and the sharded one reads another row.",
            )
            return
        expected = torch.full((len(ids), config.embedding_dim), torch.inf, dtype=torch.float64)
        for held, column, rows in blocks:
            is_held = torch.isin(ids, held)
            found = rows[torch.searchsorted(held, ids[is_held])].double()
            expected[is_held, column : column + rows.shape[1]] = found
        error = torch.zeros_like(expected)
        if self.is_pooled:
            terms, bag = expected * weights[:, None], torch.repeat_interleave(lengths)
            zeros = torch.zeros(len(lengths), config.embedding_dim, dtype=torch.float64)
            divisor = lengths.clamp(min=1)[:, None] if config.pooling.name == "MEAN" else 1
            expected = zeros.index_add(0, bag, terms) / divisor
            # In any order, n terms take n - 1 roundings, and a weight and a mean up to three more.
            error = zeros.index_add(0, bag, terms.abs()) / divisor * (lengths[:, None] + 3)
            error = error * _ROUNDING + _SMALLEST * (lengths[:, None] > 0)
            if config.pooling.name == "MEAN":
                error += expected.abs() * _MEAN_EPSILON / divisor
        if output.shape != expected.shape:
            shapes = (
                f"{list(output.shape)}, where the unsharded module gives {list(expected.shape)}"
            )
            self._find(f"got, for {subject}, an output of {shapes}")
            return
        is_known = expected.abs() < torch.finfo(torch.float32).max
        link.process.counts["unsharded-parity"] += int((is_known & (expected != 0)).sum())
        if len(wrong := (is_known & ~((output.double() - expected).abs() <= error)).nonzero()):
            at = row, column = tuple(wrong[0].tolist())
            plan = ", ".join(
                f'"{name}" {each.sharding_type}'
                for name, each in list(self.module.module_sharding_plan.items())[:6]
            )
            self._find(
                f"got {output[at]:.9g} for {subject}, {'sample' if self.is_pooled else 'id'} "
                f"{row}, column {column}, where the unsharded module gives {expected[at]:.9g}. "
                f"The plan has {plan}.",
            )

    def _find(self, problem: str) -> None:
        link.find("unsharded-parity", problem, place=self._lookup_place)

    def note_gradient(self, gradient: Tensor) -> None:
        if not self.untrained:
            with buffers.unobserved():
                self.untrained = {"": None} | self._replicated_checksums()

    def _replicated_checksums(self) -> dict[str, int | None]:
        parameters = {
            name.split(".")[-2]: each
            for name, each in self.module.named_parameters()
            if "." in name
        }
        return {
            name: buffers.checksum(parameters[name])
            for name, plan in self.module.module_sharding_plan.items()
            if plan.sharding_type == "data_parallel"
            and name in parameters
            and parameters[name].requires_grad
            and parameters[name].untyped_storage()._cdata not in _optimized_storages
        }

    def finish(self) -> None:
        covered = "its gradients and updates, and its later lookups but for a few"
        if self.lookup_count <= _EARLY_LOOKUPS:
            covered = "its gradients and updates"
        if self.gap or not self.compared_count:
            covered += f"; its outputs, as {self.gap or 'it looked nothing up'}"
        else:
            covered += " (its outputs were compared)"
        link.process.notes.add(f"of {self.title}: {covered}")
        with buffers.unobserved():
            now = self._replicated_checksums() if self.untrained else {}
        for name in (name for name in now if now[name] == self.untrained.get(name)):
            message = f'never trained the data-parallel table "{name}", which got gradients. '
            remedy = "Give its weight to a torch optimizer, or use apply_optimizer_in_backward."
            if self.fused_params.keys() & {"optimizer", "learning_rate"}:
                message += f"TorchRec ignores a sharder's fused_params for such a table. {remedy}"
                link.find("reference-update", message, place=self.place)
            else:
                link.find("", message + remedy, place=self.place, warning="never-trained")


def _reason_not_to_watch(module: Any, given: Json) -> str:
    makers = [name for _, _, name in frames.stack_of(sys._getframe()) if name.endswith(".__init__")]
    if type(module).__name__ not in _WATCHED or sum(n.startswith("Sharded") for n in makers) > 0:
        return "it is part of another sharded module"
    if type(given["env"]).__name__ != "ShardingEnv" or given["env"].output_dtensor:
        return "it is 2D parallel, or its state is of DTensors"
    if not hasattr(given["env"].process_group, "identity"):
        return "it has no process group"
    if module._qcomm_codecs_registry:
        return "its collectives are quantised"
    for config in module._table_name_to_config.values():
        if getattr(config, "use_virtual_table", False) or config.num_embeddings_post_pruning:
            return "a table is virtual or pruned"
        if getattr(module, "_is_weighted", False) and config.pooling.name == "MEAN":
            return "the unsharded module has no weighted mean"
    return ""


def _shard(original: Original, module: Any, /, *args: Any, **kwargs: Any) -> None:
    original(module, *args, **kwargs)
    given = inspect.signature(original).bind(module, *args, **kwargs).arguments
    if reason := _reason_not_to_watch(module, given):
        names = ", ".join(f'"{name}"' for name in list(module._table_name_to_config)[:3])
        link.process.notes.add(f"the sharded collection of {names}, as {reason}")
    elif link.process.rank >= 0:
        _watches[id(module)] = watch = Watch(module, given)
        link.process.at_end.append(watch.finish)


def _attempt(watch: Watch, step: Original, *args: Any) -> Any:
    try:
        with buffers.unobserved():
            return step(*args)
    except NotComparable as reason:
        watch.gap = str(reason)
        return None


def _input_dist(original: Original, module: Any, /, ctx: Any, features: Any) -> Any:
    if watch := _watches.get(id(module)):
        number = watch.lookup_count = watch.lookup_count + 1
        is_chosen = number <= _EARLY_LOOKUPS or number.bit_count() == 1
        ctx.shardsim_lookup = _attempt(watch, watch.start, features) if is_chosen else None
    return original(module, ctx, features)


def _look_up(original: Original, module: Any, /, ctx: Any, *args: Any, **kwargs: Any) -> Any:
    watch, lookup = _watches.get(id(module)), vars(ctx).pop("shardsim_lookup", None)
    if watch is None or lookup is None:
        return original(module, ctx, *args, **kwargs)
    _attempt(watch, watch.read_rows, lookup)

    def on_output(output: Any) -> Any:
        if "has_shards" in lookup:
            _attempt(watch, watch.compare, lookup, output)
            del lookup["has_shards"]
        for each in [output] if watch.is_pooled else output.values():
            if each.values().requires_grad:
                each.values().register_hook(watch.note_gradient)
        return output

    awaitable = original(module, ctx, *args, **kwargs)
    awaitable.callbacks.append(on_output)
    return awaitable


def _note_other_module(original: Original, module: Any, /, *args: Any, **kwargs: Any) -> None:
    original(module, *args, **kwargs)
    if type(module).__name__ not in _WATCHED:
        link.process.notes.add(f"what {type(module).__name__} computes")


def _add_param_group(original: Original, optimizer: Any, param_group: Json) -> None:
    original(optimizer, param_group)
    _optimized_storages.update(replicas.storages_of(optimizer.param_groups[-1]["params"]))


def _claim_state(original: Original, model: Any, /, *args: Any, **kwargs: Any) -> None:
    original(model, *args, **kwargs)
    group = model._env.process_group
    if type(model._env).__name__ == "ShardingEnv" and hasattr(group, "identity"):
        state = {f'"{key}"': value for key, value in model.state_dict().items()}
        replicas.claim_sizes("shard", state, group, checks_replicas=False)


def _watch_collections(module: ModuleType) -> None:
    for name in _WATCHED:
        if (kind := getattr(module, name, None)) and kind.__module__ == module.__name__:
            around(kind, "__init__", _shard)
            around(kind, "input_dist", _input_dist)
            around(kind, "compute_and_output_dist", _look_up)


def install() -> None:
    around(torch.optim.Optimizer, "add_param_group", _add_param_group)
    when_imported("torchrec.distributed.embeddingbag", _watch_collections)
    when_imported("torchrec.distributed.embedding", _watch_collections)
    when_imported(
        "torchrec.distributed.types",
        lambda types: around(types.ShardedModule, "__init__", _note_other_module),
    )
    when_imported(
        "torchrec.distributed.model_parallel",
        lambda module: around(module.DistributedModelParallel, "__init__", _claim_state),
    )
