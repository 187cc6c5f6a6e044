"""reference-forward for TorchRec's collections: a lookup gives what the whole tables would.

The reference reads the rows that the state dict shows just before the lookup, and pools them in
double precision. collisions.py finds the rows of raw ids, and updates.py judges the training.
"""

import copy
import inspect
import itertools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from shardsim.protocol import Json
from shardsim.torch import buffers, faults, frames, link
from shardsim.torch.buffers import Tensor
from shardsim.torch.gpu import places
from shardsim.torch.patches import Original, around, when_imported
from shardsim.torch.values import collisions, coverage, exchange, updates
from shardsim.torch.values.coverage import NotComparable
from shardsim.torch.values.lookups import (
    MEAN_EPSILON,
    ROUNDING,
    Bags,
    Block,
    Lookup,
    bags_by_table,
    expected_output,
    wire_of,
)
from shardsim.traits import LATE_MEAN_TYPES, ROW_SPLIT_TYPES

_PHASES = ("input_dist", "compute", "output_dist", "compute_and_output_dist")
_STRAY_WEIGHTS = (
    " The batch has weights, which a sharded module applies even with is_weighted=False."
)

_watches: dict[int, "Watch"] = {}  # By the id of the collection, and of a module around it.


class Watch:
    def __init__(self, module: Any, given: Json) -> None:
        self.module, self.group = module, given["env"].process_group
        self.coverage = coverage.of(module)
        self.coverage.is_watched = True
        self.configs = list(module._table_name_to_config.values())
        self.is_pooled = hasattr(module, "embedding_bags")
        self.is_weighted = self.is_pooled and module._is_weighted
        self.processors: Any = None  # Those of a position-weighted collection.
        self.collisions: collisions.Collisions | None = None
        # Each rank's part of a sum is rounded, and so is each partial sum and each scaling.
        self._wire = wire_of(module, "forward", self.group.size() + 2)
        self.updates = updates.Updates(self.coverage, module, given)
        self._types = {n: plan.sharding_type for n, plan in module.module_sharding_plan.items()}
        self._name = exchange.next_name(self.group)

    def _tables(self) -> Json:
        state = self.module.state_dict()
        prefix = "embedding_bags" if self.is_pooled else "embeddings"
        return {config.name: state[f"{prefix}.{config.name}.weight"] for config in self.configs}

    def start(self, number: int, features: Any) -> Lookup:
        is_weighted = self.is_weighted and self.processors is None
        bags = bags_by_table(features, self.configs, is_weighted)
        traits = features.variable_stride_per_key(), features.weights_or_none() is not None
        lookup = Lookup(self._name, number, self.group, self.is_pooled, bags, *traits)
        if self.collisions:
            self.collisions.hash_ids(lookup)
        lookup.publish("ids", {name: lookup.ids_of(name) for name in bags})
        return lookup

    def read_rows(self, lookup: Lookup) -> None:
        """Of each shard here: the ids that any rank wants, its first column, and their rows."""
        # An output is lazy, and may be compared at a line that only uses it.
        lookup.place, blocks = frames.here(), []
        remapped = self.collisions.publish_rows_of_ids(lookup) if self.collisions else None
        for name, table in self._tables().items():
            if not hasattr(table, "local_shards"):
                ids = lookup.ids_of(name).unique()
                ids = ids[(ids >= 0) & (ids < len(table))]
                lookup.replicated[name] = (ids, 0, table[ids].float())
                continue
            wanted = (remapped or lookup.all_ids)[name]
            for shard in table.local_shards():
                (first, column), rows = shard.metadata.shard_offsets, shard.tensor
                ids = wanted[(wanted >= first) & (wanted < first + len(rows))]
                blocks.append((name, ids, column, rows[ids - first].float()))
        lookup.publish("rows", blocks)
        for config in self.configs if self.is_pooled else ():
            for key, bags in lookup.bags[config.name].items():
                lookup.bags[config.name][key] = self._weighted(lookup, config, key, bags)
        lookup.has_rows = True

    def _position_weights(self, feature: str) -> Tensor | None:
        kind = type(self.processors).__name__
        if kind == "PositionWeightedModuleCollection":
            return self.processors.position_weights.get(feature)
        if kind == "ModuleDict" and all(
            type(each).__name__ == "PositionWeightedModule" for each in self.processors.values()
        ):
            return self.processors[feature].position_weight
        raise NotComparable("its feature processor is not TorchRec's")

    def _divides_late(self, config: Any) -> bool:
        return config.pooling.name == "MEAN" and self._types[config.name] in LATE_MEAN_TYPES

    def _weighted(self, lookup: Lookup, config: Any, key: str, bags: Bags) -> Bags:
        """With each id's whole share in its bag's vector."""
        if self.processors is not None:
            weights = self._position_weights(key.removesuffix(f"@{config.name}"))
            if weights is not None:
                bags = bags._replace(weights=weights.double()[bags.positions()])
        lengths = bags.lengths.double()
        divisors = lengths if config.pooling.name == "MEAN" else torch.ones_like(lengths)
        # A collection that divides one table late divides them all, if only by 1 + epsilon.
        epsilon = MEAN_EPSILON + ROUNDING if any(map(self._divides_late, self.configs)) else 0.0
        errors = torch.full_like(lengths, epsilon)
        if self._divides_late(config) and self.processors is None and self.is_weighted:
            if self.module._qcomm_codecs_registry:
                raise NotComparable("it has quantised collectives under a weighted mean")
            # By TorchRec's design, row shards divide a weighted mean by the sum of its weights.
            divisors, sizes = bags.sums(bags.weights), bags.sums(bags.weights.abs())
            errors += lengths * ROUNDING * sizes
            if len(cancelled := ((divisors.abs() <= 2 * errors) & (sizes > 0)).nonzero()):
                self.find(
                    lookup,
                    f"divided the mean of {_subject(lookup, config, key)}, sample "
                    f"{cancelled[0, 0]}, by {MEAN_EPSILON}, as its weights add up to nothing."
                    + faults.note("mean-weights-cancel"),
                )
        return bags.divided(divisors, errors)

    def find(self, lookup: Lookup, problem: str) -> None:
        link.find("reference-forward", problem, place=lookup.place)
        if self.coverage.path is not None:
            problem = (
                f"got another output from {self.coverage.title} than its unsharded self gives."
            )
            link.find("unsharded-parity", problem, place=lookup.place)

    def compare(self, lookup: Lookup, output: Any) -> None:
        parts = [output] if self.is_pooled else output.values()
        if not all(buffers.has_values(each.values()) for each in parts):
            raise NotComparable("they are no plain tensors")
        if self.collisions:
            self.collisions.remap(lookup)
        order = [key for each in lookup.bags.values() for key in each]
        if not self.coverage.path and order != [*output.keys()]:
            self.coverage.gaps[coverage.KEY_ORDER] = ""
        blocks = {name: [each] for name, each in lookup.replicated.items()}
        for member in lookup.gather("rows") if len(blocks) < len(self.configs) else []:
            for name, *block in member:
                blocks.setdefault(name, []).append(tuple(block))
        for config in self.configs:
            for key in lookup.bags[config.name]:
                if problem := self._problem(lookup, config, key, blocks[config.name], output[key]):
                    self.find(lookup, problem)

    def _problem(self, lookup: Lookup, config: Any, key: str, rows: list[Block], own: Any) -> str:
        bags, subject = lookup.bags[config.name][key], _subject(lookup, config, key)
        output = own if self.is_pooled else own.values()
        if output.dtype != torch.float32:
            raise NotComparable(f"they are {buffers.name_of(output.dtype)}")
        if len(outside := bags.ids[(bags.ids < 0) | (bags.ids >= config.num_embeddings)]):
            return (
                f"looked up id {outside[0]} in {subject}, which has {config.num_embeddings} rows. "
                "The unsharded module raises, and the sharded one reads another row."
            ) + faults.note("ids-beyond-table")
        if not (self.is_pooled or lookup.is_variable or own.lengths().long().equal(bags.lengths)):
            return f"got, for {subject}, other lengths than it asked for."
        expected, error = expected_output(
            bags, rows, config.embedding_dim, self.is_pooled, self._wire
        )
        if output.shape != expected.shape:
            return (
                f"got, for {subject}, an output of {list(output.shape)}, where the unsharded "
                f"module gives {list(expected.shape)}."
            )
        is_known = expected.abs() < torch.finfo(torch.float32).max
        if count := int((is_known & (expected != 0)).sum()):
            self.coverage.verified.add("outputs")
            link.process.counts["reference-forward"] += count
            link.process.counts["unsharded-parity"] += count * (self.coverage.path == "")
        if not len(wrong := (is_known & ~((output.double() - expected).abs() <= error)).nonzero()):
            return ""
        at = row, column = tuple(wrong[0].tolist())
        plan = ", ".join(f'"{name}" {kind}' for name, kind in list(self._types.items())[:6])
        is_stray = self.is_pooled and lookup.has_weights and not self.is_weighted
        cause = _STRAY_WEIGHTS if is_stray else faults.note(self._fault(lookup, config, key))
        return (
            f"got {output[at]:.9g} for {subject}, {'sample' if self.is_pooled else 'id'} {row}, "
            f"column {column}, where the unsharded module gives {expected[at]:.9g}. The plan has "
            f"{plan}.{cause}"
        )

    def _fault(self, lookup: Lookup, config: Any, key: str) -> str:
        """The known one that this table is open to, if there is one."""
        kind = self._types[config.name]
        if self.collisions and (lookup.raw_ids[key] == collisions.NO_ID).any():
            return "managed-collision-largest-id"
        if self.collisions and self.is_weighted:
            return "managed-collision-drops-weights"
        if kind in ROW_SPLIT_TYPES and not self.collisions:
            shards = self._tables()[config.name].metadata().shards_metadata
            heights = [each.shard_sizes[0] for each in shards if each.shard_offsets[1] == 0]
            if heights[0] != -(-config.num_embeddings // len(heights)):
                return "row-shards-routed-evenly"
        if not self.is_pooled:
            return ""
        if not any(map(self._divides_late, self.configs)):
            is_summed = kind == "grid_shard" and config.pooling.name == "MEAN"
            return "grid-mean-returns-sum" if is_summed else ""
        if kind not in LATE_MEAN_TYPES:
            return "mean-divisor-hits-other-tables"
        if self.processors is not None:
            return "mean-divided-by-positions"
        if key not in config.feature_names:
            return "mean-divisor-shared-feature"
        return "mean-divisor-variable-batch" * lookup.is_variable

    def on_output(self, lookup: Lookup, output: Any) -> Any:
        if lookup.has_rows:
            lookup.has_rows = False
            with self.coverage.attempt("outputs"):
                self.compare(lookup, output)
        if self.is_pooled:
            ends = itertools.pairwise(itertools.accumulate(output.length_per_key(), initial=0))
            columns = dict(zip(output.keys(), itertools.starmap(slice, ends), strict=True))
            self.updates.watch_gradient(lookup, output.values(), columns)
        else:
            for key, each in output.items():
                self.updates.watch_gradient(lookup, each.values(), {key: slice(None)})
        return output


def _subject(lookup: Lookup, config: Any, key: str) -> str:
    feature = key.removesuffix(f"@{config.name}")
    return f'table "{config.name}", feature "{feature}", lookup {lookup.number}'


def _has_own_phases(module: Any) -> bool:
    """A subclass may mean something else by a lookup. custom.py asks its unsharded self."""
    methods = [inspect.unwrap(getattr(type(module), name)) for name in _PHASES]
    return not all(each.__module__.startswith("torchrec.") for each in methods)


def _reason_not_to_watch(module: Any, env: Any) -> str:
    if _has_own_phases(module):
        return "its class has its own way to look up"
    if type(env).__name__ != "ShardingEnv" or env.output_dtensor:
        return "it is 2D parallel, or its state is of DTensors"
    if not hasattr(env.process_group, "identity"):
        return "it has no process group"
    for config in module._table_name_to_config.values():
        if getattr(config, "use_virtual_table", False) or config.num_embeddings_post_pruning:
            return "a table is virtual or pruned"
    return ""


def _shard(original: Original, module: Any, /, *args: Any, **kwargs: Any) -> None:
    original(module, *args, **kwargs)
    given = inspect.signature(original).bind(module, *args, **kwargs).arguments
    names = [f'"{name}"' for name in module._table_name_to_config]
    covered = coverage.of(module)
    covered.kind += f" of {', '.join(names[:3])}" + " and more" * (len(names) > 3)
    with covered.attempt("lookups and updates"):
        if reason := _reason_not_to_watch(module, given["env"]):
            raise NotComparable(reason)
        _watches[id(module)] = Watch(module, given)


def _merge(outer: Any, inner: Any) -> Watch | None:
    """A module and the collection in it are one entry of the verdict."""
    covered = coverage.by_module.pop(id(inner))
    covered.kind = coverage.of(outer).kind + "".join(covered.kind.partition(" of ")[1:])
    covered.module, coverage.by_module[id(outer)] = outer, covered
    return _watches.get(id(inner))


def _shard_processed(original: Original, module: Any, /, *args: Any, **kwargs: Any) -> None:
    original(module, *args, **kwargs)
    if watch := _merge(module, module._embedding_bag_collection):
        watch.processors = module._feature_processors


def _shard_managed(original: Original, module: Any, /, *args: Any, **kwargs: Any) -> None:
    original(module, *args, **kwargs)
    del coverage.by_module[id(module._managed_collision_collection)]
    if watch := _merge(module, module._embedding_module):
        with watch.coverage.attempt("lookups and updates"):
            if _has_own_phases(module):
                raise NotComparable("its class has its own way to look up")
            watch.collisions = collisions.Collisions(watch.coverage, module, watch.configs)
            _watches[id(module)] = watch


def declared_tables(module: Any) -> Json:
    """By name, before a sharder can change them: each table's config, and if it is weighted."""
    return {
        config.name: (copy.copy(config), getattr(each, "_is_weighted", False))
        for each in module.modules()
        for config in getattr(each, "_embedding_bag_configs", ())
    }


def hold_to(declared: Json, sharded: Any) -> None:
    """The reference is the module that the script made, and not one that its sharder rebuilt."""
    for watch in filter(None, (_watches.get(id(each)) for each in sharded.modules())):
        if all(config.name in declared for config in watch.configs):
            watch.is_weighted = declared[watch.configs[0].name][1]
            watch.configs = [declared[config.name][0] for config in watch.configs]


def _lookups_in(ctx: Any) -> dict[int, Lookup]:
    """By the watch's id, since a module of the script's may give one context to several."""
    lookups: dict[int, Lookup] = vars(ctx).setdefault("shardsim_lookups", {})
    return lookups


def _input_dist(original: Original, module: Any, /, ctx: Any, features: Any) -> Any:
    places.require_ids_beside_tables(features, getattr(module, "_device", None))
    if watch := _watches.get(id(module)):
        _lookups_in(ctx).pop(id(watch), None)
        if number := watch.coverage.choose("lookups"):
            with watch.coverage.attempt("lookups and updates"):
                _lookups_in(ctx)[id(watch)] = watch.start(number, features)
    return original(module, ctx, features)


def _phase(computes: bool, answers: bool) -> Callable[..., Any]:
    def phase(original: Original, module: Any, /, ctx: Any, *args: Any, **kwargs: Any) -> Any:
        watch = _watches.get(id(module))
        lookup = watch and _lookups_in(ctx).get(id(watch))
        if watch and lookup and computes:
            with watch.coverage.attempt("lookups and updates"):
                watch.read_rows(lookup)
        if not (watch and lookup and lookup.has_rows):
            return original(module, ctx, *args, **kwargs)
        with watch.updates.watching_kernels(lookup):
            result = original(module, ctx, *args, **kwargs)
        if answers:
            del _lookups_in(ctx)[id(watch)]
            result.callbacks.append(lambda output: watch.on_output(lookup, output))
        return result

    return phase


def _compute_managed(original: Original, module: Any, /, ctx: Any, dist_input: Any) -> Any:
    watch = _watches.get(id(module))
    if watch is None or watch.collisions is None:
        return original(module, ctx, dist_input)
    if lookup := _lookups_in(ctx).get(id(watch)):
        lookup.arrived = dist_input
    with watch.collisions.watching_evictions():
        return original(module, ctx, dist_input)


def _output_dist_managed(original: Original, module: Any, /, ctx: Any, output: Any) -> Any:
    watch = _watches.get(id(module))
    lookup = watch and _lookups_in(ctx).get(id(watch))
    vectors, rows = original(module, ctx, output)
    if watch and lookup and (managed := watch.collisions):
        rows.callbacks.append(lambda remapped: managed.on_remapped(lookup, remapped))
    return vectors, rows


def _note_module(original: Original, module: Any, /, *args: Any, **kwargs: Any) -> None:
    original(module, *args, **kwargs)
    coverage.of(module)


def _watch_collection(kind: Any) -> None:
    around(kind, "__init__", _shard)
    around(kind, "input_dist", _input_dist)
    around(kind, "compute", _phase(computes=True, answers=False))
    around(kind, "output_dist", _phase(computes=False, answers=True))
    around(kind, "compute_and_output_dist", _phase(computes=True, answers=True))


def _watch_managed(module: ModuleType) -> None:
    kind = module.BaseShardedManagedCollisionEmbeddingCollection
    around(kind, "__init__", _shard_managed)
    around(kind, "input_dist", _input_dist)
    around(kind, "compute", _compute_managed)
    around(kind, "output_dist", _output_dist_managed)


def install() -> None:
    updates.install()
    collisions.install()
    patches: dict[str, Callable[[Any], None]] = {
        "types": lambda m: around(m.ShardedModule, "__init__", _note_module),
        "embeddingbag": lambda m: _watch_collection(m.ShardedEmbeddingBagCollection),
        "embedding": lambda m: _watch_collection(m.ShardedEmbeddingCollection),
        "fp_embeddingbag": lambda m: around(
            m.ShardedFeatureProcessedEmbeddingBagCollection, "__init__", _shard_processed
        ),
        "mc_embedding_modules": _watch_managed,
        "mc_embeddingbag": lambda m: around(
            m.ShardedManagedCollisionEmbeddingBagCollection, "input_dist", _input_dist
        ),
    }
    for name, patch in patches.items():
        when_imported(f"torchrec.distributed.{name}", patch)
