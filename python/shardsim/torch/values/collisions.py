"""Managed collision: an id reads the row that it owns, and an evicted row starts afresh.

Each shard admits and evicts on its own, so its residents are taken as they are. An id that is not
among those of the shard that it came to must read that shard's last row.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from shardsim.torch import faults, link
from shardsim.torch.buffers import Tensor
from shardsim.torch.patches import Original, around, when_imported
from shardsim.torch.values.coverage import Coverage, NotComparable
from shardsim.torch.values.lookups import Lookup

NO_ID = 2**63 - 1  # That of a free slot.

_running: list["Collisions"] = []


class Collisions:
    """Those of one sharded collection."""

    def __init__(self, coverage: Coverage, module: Any, configs: list[Any]) -> None:
        self._coverage, self._module = coverage, module
        self._configs = {config.name: config for config in configs}
        self._remappers = dict(module._managed_collision_collection._managed_collision_modules)
        if any(type(x).__name__ != "MCHManagedCollisionModule" for x in self._remappers.values()):
            raise NotComparable("its collision module is not MCH")
        self._evictions: list[tuple[str, Tensor, Tensor]] = []  # Local rows, and their weights.

    def hash_ids(self, lookup: Lookup) -> None:
        for name, remapper in self._remappers.items():
            function = remapper._input_hash_func
            if function and self._module._managed_collision_collection.need_preprocess:
                for key, bags in lookup.bags[name].items():
                    ids = function(bags.ids, remapper._input_hash_size)
                    lookup.bags[name][key] = bags._replace(ids=ids.long())

    def publish_rows_of_ids(self, lookup: Lookup) -> dict[str, Tensor]:
        """Returns, by table, the distinct rows of the ids that came to this rank."""
        arrived = {
            key: ids
            for each in lookup.arrived
            for key, ids in zip(
                each.keys(), each.values().split(each.length_per_key()), strict=True
            )
        }
        published = {}
        for name, remapper in self._remappers.items():
            ids = torch.cat([arrived[key] for key in self._configs[name].feature_names])
            ids, slots = ids.long().unique(), remapper._mch_sorted_raw_ids
            self._require_own_range(lookup, name, ids)
            is_wanted = torch.isin(slots, lookup.all_ids[name]) & (slots != NO_ID)
            residents, homes = slots[is_wanted], remapper._mch_remapped_ids_mapping[is_wanted]
            rows = torch.full_like(ids, remapper._output_global_offset + len(slots) - 1)
            has_come = torch.isin(residents, ids)
            rows[torch.searchsorted(ids, residents[has_come])] = homes[has_come]
            published[name] = (ids, rows, residents[has_come], residents[~has_come])
        lookup.publish("remapped", published)
        return {name: each[1].unique() for name, each in published.items()}

    def _require_own_range(self, lookup: Lookup, name: str, ids: Tensor) -> None:
        """Shards take equal ranges of [0, input_hash_size). Other ids may go anywhere."""
        size, group = self._remappers[name]._input_hash_size, lookup.group
        ids = ids[(ids >= 0) & (ids < min(size, NO_ID))]
        if len(ids) and len(stray := ids[ids // -(-size // group.size()) != group.rank()]):
            is_shared = any(
                key not in self._configs[name].feature_names for key in lookup.bags[name]
            )
            self._find(
                lookup,
                f'was sent id {stray[0]} of table "{name}", though an input_hash_size of {size} '
                "gives it to another shard."
                + faults.note("managed-collision-shared-range" * is_shared),
            )

    def remap(self, lookup: Lookup) -> None:
        """Puts rows in the place of the lookup's ids, once."""
        if lookup.raw_ids:
            return
        published = lookup.gather("remapped")
        for name, by_key in lookup.bags.items():
            parts = zip(*(each[name] for each in published), strict=True)
            ids, rows, hits, elsewhere = (torch.cat(list(each)) for each in parts)
            ids, order = ids.sort()
            if not ids.equal(lookup.all_ids[name]):
                self._find(lookup, f'did not send each id of table "{name}" to exactly one shard.')
                raise NotComparable("an id went astray")
            if len(lost := elsewhere[~torch.isin(elsewhere, hits)]):
                self._find(
                    lookup,
                    f'sent id {lost[0]} of table "{name}" to another shard than the one in which '
                    "it owns a row, so it misses. Ids must move to their new shards when a "
                    "checkpoint is loaded on other ranks; `shardsim reshard` does that.",
                )
            for key, bags in by_key.items():
                lookup.raw_ids[key] = bags.ids
                by_key[key] = bags._replace(ids=rows[order][torch.searchsorted(ids, bags.ids)])
            lookup.all_ids[name] = rows.unique()

    def on_remapped(self, lookup: Lookup, remapped: Any) -> Any:
        with self._coverage.attempt("remapped ids"):
            for name in lookup.bags if remapped is not None else ():
                self.remap(lookup)
                for key, bags in lookup.bags[name].items():
                    if len(wrong := (remapped[key].values() != bags.ids).nonzero()):
                        at = int(wrong[0])
                        raw = int(lookup.raw_ids[key][at])
                        self._find(
                            lookup,
                            f'got row {remapped[key].values()[at]} for id {raw} of table "{name}", '
                            f"where the table's residents give row {bags.ids[at]}."
                            + faults.note("managed-collision-largest-id" * (raw == NO_ID)),
                        )
        return remapped

    def _find(self, lookup: Lookup, problem: str) -> None:
        link.find("reference-forward", problem, place=lookup.place)

    def _shard(self, name: str) -> list[Tensor]:
        """Its weights, and then its optimizer's state."""
        kernel, index = self._module._table_to_tbe_and_index[name]
        states = kernel.split_optimizer_states()
        return [kernel.split_embedding_weights()[int(index)], *(states and states[int(index)])]

    def note_evictions(self, remapper: Any, evict: Original) -> None:
        def owners() -> Tensor:
            rows = remapper._mch_remapped_ids_mapping - remapper._output_global_offset
            return torch.empty_like(rows).scatter_(0, rows, remapper._mch_sorted_raw_ids)

        with self._coverage.attempt("evictions"):
            before = owners()
        evict(remapper)
        with self._coverage.attempt("evictions"):
            (name,) = (name for name, each in self._remappers.items() if each is remapper)
            if len(rows := ((owners() != before) & (before != NO_ID)).nonzero()[:, 0]):
                self._evictions.append((name, rows, self._shard(name)[0][rows]))

    @contextlib.contextmanager
    def watching_evictions(self) -> Iterator[None]:
        """Around a lookup. Every one is watched, since evictions come at long intervals."""
        _running.append(self)
        try:
            yield
        finally:
            _running.pop()
        while self._evictions:
            with self._coverage.attempt("evictions"):
                self._require_reset(*self._evictions.pop())

    def _require_reset(self, name: str, rows: Tensor, old: Tensor) -> None:
        weights, *states = (each[rows].reshape(len(rows), -1) for each in self._shard(name))
        with torch.random.fork_rng():
            one, other = (self._configs[name].init_fn(torch.zeros_like(old)) for _ in range(2))
        if (one == other[0]).all():
            is_stale = (weights != one).any(1)
        else:
            is_stale = (weights == old).all(1) & (one != other).any(1)
        problems = {"its weights.": is_stale}
        if states:
            known = faults.note("eviction-keeps-optimizer-state")
            problems[f"its optimizer's state.{known}"] = (torch.cat(states, 1) != 0).any(1)
        for problem, is_wrong in problems.items():
            if is_wrong.any():
                row = int(rows[is_wrong][0]) + self._remappers[name]._output_global_offset
                subject = f'row {row} of table "{name}"'
                link.find(
                    "eviction-reset", f"gave {subject} to a new id, and did not reset {problem}"
                )
        link.process.counts["eviction-reset"] += len(rows)
        self._coverage.verified.add("evictions")


def _coalesce_history(original: Original, remapper: Any) -> None:
    if _running:
        _running[-1].note_evictions(remapper, original)
    else:
        original(remapper)


def install() -> None:
    when_imported(
        "torchrec.modules.mc_modules",
        lambda m: around(m.MCHManagedCollisionModule, "_coalesce_history", _coalesce_history),
    )
