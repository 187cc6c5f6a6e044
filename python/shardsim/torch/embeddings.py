"""unsharded-parity for TorchRec's collections: a lookup gives what the whole tables would.

The reference reads the rows that the state dict shows just before the lookup, and pools them in
double precision. updates.py compares a fused table's training; any other table must only have an
optimizer.
"""

import inspect
import itertools
import sys
import zlib
from collections import Counter
from types import ModuleType
from typing import Any

import torch

from shardsim.protocol import Json
from shardsim.torch import buffers, frames, link, replicas, updates
from shardsim.torch.buffers import Tensor
from shardsim.torch.lookups import (
    MEAN_EPSILON,
    ROUNDING,
    SMALLEST,
    Bags,
    Gap,
    Lookup,
    NotComparable,
)
from shardsim.torch.patches import Original, around, when_imported

_EARLY_LOOKUPS = 8  # Later ones are compared if their number is a power of two.
_STRAY_WEIGHTS = (
    " The batch has weights, which a sharded module applies even with is_weighted=False."
)
_FUSED_KERNELS = ("fused", "fused_uvm", "fused_uvm_caching")
_WATCHED = {
    "ShardedEmbeddingBagCollection": "embedding_bags",
    "ShardedEmbeddingCollection": "embeddings",
}

_watches: dict[int, "Watch"] = {}  # By the module's id. A watch keeps its module alive.
_module_counts: Counter[str] = Counter()
_optimized_storages: set[int] = set()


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
        self.compared_count = 0
        self.counts_by_mode: Counter[tuple[bool, bool]] = Counter()
        self.gap, self._has_stray_weights = Gap(), False
        # The checksums of tables with no optimizer, as of the first gradient.
        self.untrained: dict[str, int | None] | None = None
        key = self.group.identity["key"]
        _module_counts[key] += 1
        self._name = f"lookup-{zlib.crc32(key.encode())}-{_module_counts[key]}"
        tables = getattr(given["module"], _WATCHED[type(module).__name__])
        self._kernels = {n: plan.compute_kernel for n, plan in module.module_sharding_plan.items()}
        fused = {n: tables[n].weight for n, kind in self._kernels.items() if kind in _FUSED_KERNELS}
        self.updates = updates.Updates(self.configs, fused, self.fused_params)

    def _tables(self) -> Json:
        state, prefix = self.module.state_dict(), _WATCHED[type(self.module).__name__]
        return {config.name: state[f"{prefix}.{config.name}.weight"] for config in self.configs}

    def start(self, features: Any) -> Lookup:
        if type(features).__name__ != "KeyedJaggedTensor" or features.variable_stride_per_key():
            raise NotComparable("its input has variable batches, or is no KeyedJaggedTensor")
        lengths = features.lengths().long().view(len(features.keys()), features.stride())
        counts = lengths.sum(1).tolist()
        ids, weights = features.values().long().clone(), features.weights_or_none()
        if self.is_pooled and self.module._is_weighted and weights is not None:
            weights = weights.detach().double()
        else:
            self._has_stray_weights = self.is_pooled and weights is not None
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
        uses = Counter(name for config in self.configs for name in config.feature_names)
        by_table = {
            c.name: {f if uses[f] == 1 else f"{f}@{c.name}": bags[f] for f in c.feature_names}
            for c in self.configs
        }
        number = self.counts_by_mode.total()
        lookup = Lookup(self._name, number, self.group, self.is_pooled, by_table)
        lookup.publish("ids", {name: lookup.ids_of(name) for name in by_table})
        return lookup

    def read_rows(self, lookup: Lookup) -> None:
        """Of each shard here: the ids that any rank wants, its first column, and their rows."""
        # An output is lazy, and may be compared at a line that only uses it.
        lookup.place, tables, blocks = frames.here(), self._tables(), []
        for name, table in tables.items():
            if not hasattr(table, "local_shards"):
                ids = lookup.ids_of(name).unique()
                ids = ids[(ids >= 0) & (ids < len(table))]
                lookup.replicated[name] = (ids, 0, table[ids].float())
                continue
            wanted = lookup.all_ids[name]
            for shard in table.local_shards():
                (first, column), rows = shard.metadata.shard_offsets, shard.tensor
                ids = wanted[(wanted >= first) & (wanted < first + len(rows))]
                blocks.append((name, ids, column, rows[ids - first].float()))
        lookup.publish("rows", blocks)
        lookup.has_rows = True

    def compare(self, lookup: Lookup, output: Any) -> None:
        blocks: dict[str, list[Any]] = {name: [each] for name, each in lookup.replicated.items()}
        for member in lookup.gather("rows") if len(blocks) < len(self.configs) else []:
            for name, *block in member:
                blocks.setdefault(name, []).append(block)
        for config in self.configs:
            for key, bags in lookup.bags[config.name].items():
                own = output[key] if self.is_pooled else output[key].values()
                feature = key.removesuffix(f"@{config.name}")
                subject = f'table "{config.name}", feature "{feature}", lookup {lookup.number}'
                if problem := self._problem(subject, config, bags, blocks[config.name], own):
                    link.find("unsharded-parity", problem, place=lookup.place)
        self.compared_count += 1

    def watch_gradients(self, lookup: Lookup, output: Any) -> None:
        if self.is_pooled:
            ends = itertools.pairwise(itertools.accumulate(output.length_per_key(), initial=0))
            columns = dict(zip(output.keys(), itertools.starmap(slice, ends), strict=True))
            tensors = [(output.values(), columns)]
        else:
            tensors = [(each.values(), {key: slice(None)}) for key, each in output.items()]
        for values, columns in tensors:
            if values.grad_fn is not None:
                values.register_hook(self.note_gradient)
                self.updates.watch_gradient(lookup, values, columns)

    def _problem(self, subject: str, config: Any, bags: Bags, blocks: Any, output: Tensor) -> str:
        lengths, ids, weights = bags
        if output.dtype != torch.float32:
            raise NotComparable(f"they are {buffers.name_of(output.dtype)}")
        if len(outside := ids[(ids < 0) | (ids >= config.num_embeddings)]):
            return (
                f"looked up id {outside[0]} in {subject}, which has {config.num_embeddings} rows. "
                "The unsharded module raises, and the sharded one reads another row."
            )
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
            error = error * ROUNDING + SMALLEST * (lengths[:, None] > 0)
            if config.pooling.name == "MEAN":
                error += expected.abs() * MEAN_EPSILON / divisor
        if output.shape != expected.shape:
            shapes = (
                f"{list(output.shape)}, where the unsharded module gives {list(expected.shape)}"
            )
            return f"got, for {subject}, an output of {shapes}"
        is_known = expected.abs() < torch.finfo(torch.float32).max
        link.process.counts["unsharded-parity"] += int((is_known & (expected != 0)).sum())
        if len(wrong := (is_known & ~((output.double() - expected).abs() <= error)).nonzero()):
            at = row, column = tuple(wrong[0].tolist())
            plan = ", ".join(
                f'"{name}" {each.sharding_type}'
                for name, each in list(self.module.module_sharding_plan.items())[:6]
            )
            return (
                f"got {output[at]:.9g} for {subject}, {'sample' if self.is_pooled else 'id'} "
                f"{row}, column {column}, where the unsharded module gives {expected[at]:.9g}. "
                f"The plan has {plan}." + _STRAY_WEIGHTS * self._has_stray_weights
            )
        return ""

    def note_gradient(self, gradient: Tensor) -> None:
        if self.untrained is None:
            with buffers.unobserved():
                self.untrained = self._unheld_checksums()

    def _unheld_checksums(self) -> dict[str, int | None]:
        parameters = {
            name.split(".")[-2]: each
            for name, each in self.module.named_parameters()
            if "." in name
        }
        return {
            name: buffers.checksum(parameters[name])
            for name, kernel in self._kernels.items()
            if kernel == "dense"
            and name in parameters
            and parameters[name].requires_grad
            and parameters[name].untyped_storage()._cdata not in _optimized_storages
        }

    def finish(self) -> None:
        gaps = []
        if self.gap.reason or not self.compared_count:
            gaps.append(f"its outputs, as {self.gap.reason or 'it looked nothing up'}")
        if reason := self.updates.gap.reason or self.gap.reason:
            gaps.append(f"its updates, as {reason}")
        elif self.untrained is None:
            gaps.append("its updates, as no lookup that was compared got a gradient")
        if others := [name for name, kind in self._kernels.items() if kind not in _FUSED_KERNELS]:
            gaps.append(f'the updates of tables that are not fused, such as "{others[0]}"')
        if max(self.counts_by_mode.values(), default=0) > _EARLY_LOOKUPS:
            gaps.append(f"most lookups after the first {_EARLY_LOOKUPS}")
        if self.updates.is_sampled:
            gaps.append("the updates of rows beyond a sample")
        if gaps:
            link.process.notes.add(f"of {self.title}: {'; '.join(gaps)}")
        if not self.untrained:
            return
        with buffers.unobserved():
            now = self._unheld_checksums()
        for name in (name for name in now if now[name] == self.untrained.get(name)):
            is_replicated = self.module.module_sharding_plan[name].sharding_type == "data_parallel"
            kind = "data-parallel" if is_replicated else "unfused"
            message = f'never trained the {kind} table "{name}", which got gradients. '
            remedy = "Give its weight to a torch optimizer, or use apply_optimizer_in_backward."
            if is_replicated and self.fused_params.keys() & {"optimizer", "learning_rate"}:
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


def _input_dist(original: Original, module: Any, /, ctx: Any, features: Any) -> Any:
    if watch := _watches.get(id(module)):
        # An evaluation before training must not use up the lookups that are compared.
        mode = (module.training, torch.is_grad_enabled())
        number = watch.counts_by_mode[mode] = watch.counts_by_mode[mode] + 1
        is_chosen = number <= _EARLY_LOOKUPS or number.bit_count() == 1
        ctx.shardsim_lookup = None
        if is_chosen:
            with watch.gap.attempt():
                ctx.shardsim_lookup = watch.start(features)
    return original(module, ctx, features)


def _look_up(original: Original, module: Any, /, ctx: Any, *args: Any, **kwargs: Any) -> Any:
    watch, lookup = _watches.get(id(module)), vars(ctx).pop("shardsim_lookup", None)
    if watch is None or lookup is None:
        return original(module, ctx, *args, **kwargs)
    with watch.gap.attempt():
        watch.read_rows(lookup)

    def on_output(output: Any) -> Any:
        if lookup.has_rows:
            lookup.has_rows = False
            with watch.gap.attempt():
                watch.compare(lookup, output)
        watch.watch_gradients(lookup, output)
        return output

    with watch.updates.watching_kernels(lookup):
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
    updates.install()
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
