"""Converts TorchRec's checkpoint to ours, shard for shard."""

import math
import os
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np

from shardsim.bridge import carried, residents
from shardsim.bridge import native_format as native
from shardsim.bridge.atomic import new_directory
from shardsim.bridge.dcp_format import DcpReader
from shardsim.bridge.native_format import Array, Pending, Shard, ready
from shardsim.bridge.scenario_file import read_tables
from shardsim.bridge.table_source import WEIGHT_KEY, TableSource, find_tables, mismatch
from shardsim.errors import BridgeError, quoted
from shardsim.protocol import Json
from shardsim.traits import OPTIMIZERS


def checkpoint_from_torchrec(
    source: str | os.PathLike[str],
    scenario: str | os.PathLike[str],
    out: str | os.PathLike[str],
    step: int | None = None,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> Json:
    """Writes the new directory `out`, and returns its `tables`, `carried` and `warnings`.

    `scenario` is the model's, since a checkpoint does not say how ids are routed or what the
    optimizer is. `step` is the count of training steps, which only MCH saves.
    """
    if step is not None and not 0 <= step < 2**61:
        raise BridgeError(f"the step count is {step}", "Give the number of steps trained.")
    return import_checkpoint(
        Path(source), Path(scenario), Path(out), step, progress, for_training=True
    )


def import_checkpoint(
    source: Path,
    scenario: Path,
    out: Path,
    step: int | None,
    progress: Callable[[int, int], None],
    *,
    for_training: bool,
) -> Json:
    """Warns of state that TorchRec did not save only if shardsim is to continue the training."""
    saved = DcpReader(source)
    sources = find_tables(saved, read_tables(scenario))
    tables = [_TableImport(saved, each) for each in sources]
    known_steps = [table.mch_step for table in tables if table.mch_step is not None]
    step = max(known_steps, default=None) if step is None else step
    warnings = [warning for table in tables for warning in table.warnings(step) if for_training]
    claimed = {key for each in sources for key in each.keys()}  # noqa: SIM118
    others = [key for key in saved.entries if key not in claimed]
    for key in others:
        if native.COLLISION_MODULES in key:
            raise BridgeError(
                f"{quoted(key)} is the collision state of a table that the scenario lacks",
                "Give the scenario of the whole model.",
            )
        if WEIGHT_KEY.fullmatch(key):
            warnings.append(f"{quoted(key)} is not in the scenario, and is carried as it is")

    with new_directory(out) as draft:
        files = {}
        done, total = 0, sum(len(table.grid) for table in tables)
        for rank in range(max((len(table.grid) for table in tables), default=0)):
            name = native.file_name(rank, 1)
            tensors: dict[str, Pending] = {}
            for table in tables:
                if rank < len(table.grid):
                    tensors |= table.shard_tensors(table.grid[rank], step or 0)
                    table.entry["files"].append(name)
                    done += 1
            files[name] = native.write_tensors(draft / name, tensors)
            progress(done, total)
        # Written last, since writing the shards collects the rows that ids without a slot read.
        extras = _carried_tensors(saved, tables, others)
        positions = {key: each for table in tables for key, each in table.position_weights()}
        first = native.file_name(0, 0)
        files[first] = native.write_tensors(draft / first, extras | positions)
        manifest = {
            "world_size": saved.world_size,
            "position": {"sample": 0, "step": step or 0, "epoch": 0},
            "tensors": sorted(extras),
            "tables": [table.entry for table in tables],
            "files": files,
        }
        native.write_manifest(draft, manifest)
    summaries = [table.summary() for table in tables]
    return {"tables": summaries, "carried": len(others), "warnings": warnings}


def _carried_tensors(
    saved: DcpReader, tables: list["_TableImport"], others: list[str]
) -> dict[str, Pending]:
    tensors = {}
    packed = {}
    for key in others:
        shape = saved.shape(key)
        if saved.dtype(key) == "float32" and not key.startswith(("torchrec.", "_")):
            tensors[key] = Pending("F32", shape, partial(saved.read_whole, key))
            continue
        packed[key] = {"dtype": saved.dtype(key), "shape": shape}
        if saved.is_tensor(key):
            size = math.prod(shape) * saved.item_size(key)
        else:
            size = len(saved.read_bytes(key))
        tensors[carried.packed_key(key)] = Pending(
            "F32", [carried.packed_length(size)], partial(_read_packed, saved, key)
        )
    origin = {
        "tables": {table.entry["name"]: table.origin() for table in tables},
        "position_weights": {
            ours: {"key": theirs, "length": saved.shape(theirs)[0]}
            for table in tables
            for ours, theirs in table.source.position_weights.items()
        },
        "floats": {key: key for key in others if key not in packed},
        "packed": packed,
        "paths": saved.paths,
    }
    for table in tables:
        for field, rows in table.miss_rows.items():
            tensors[carried.miss_rows_key(table.entry["name"], field)] = ready(
                "F32", np.stack(rows)
            )
    return tensors | {carried.ORIGIN: ready("F32", carried.pack_origin(origin))}


def _read_packed(saved: DcpReader, key: str) -> Array:
    return carried.pack(saved.read_bytes(key))


class _TableImport:
    def __init__(self, saved: DcpReader, source: TableSource) -> None:
        self._saved = saved
        self.source = source
        self._table = table = source.table
        self._per_row = {"weight": False} | OPTIMIZERS[table.optimizer].state
        self._resident_count = 0
        self.miss_rows: dict[str, list[Array]] = {}
        self.mch_step: int | None = None
        if residents.STEPS in source.buffers:
            self.mch_step = int(saved.read_whole(source.collision_prefix + residents.STEPS)[0])
        if table.collision and len(source.column_offsets) > 2:
            raise mismatch(table, "it has managed collision, but was saved in column blocks")
        heights = [end - begin for begin, end in pairwise(source.row_offsets)]
        self.entry: Json = {
            "name": table.name,
            "identity": table.identity(),
            "initializer": {},  # Every row is saved.
            "addressing": source.addressing(),
            "row_offsets": source.row_offsets,
            "column_offsets": source.column_offsets,
            "slot_counts": heights if table.collision else [0] * len(heights),
            "files": [],
        }
        self.grid = native.grid_of(self.entry)

    def warnings(self, step: int | None) -> list[str]:
        causes = []
        if len(self.source.fields) < len(self._per_row):
            causes.append("no fused optimizer state was saved, so shardsim's starts at zero")
        elif step is None and "exp_avg_sq" in self._per_row:
            causes.append("its step count was not saved; give --step to train on in shardsim")
        return [f"table {quoted(self._table.name)}: {cause}" for cause in causes]

    def summary(self) -> Json:
        summary = {"name": self._table.name, "shards": len(self.grid)}
        return summary | ({"residents": self._resident_count} if self._table.collision else {})

    def origin(self) -> Json:
        return {
            "fields": self.source.fields,
            "collision_prefix": self.source.collision_prefix,
            "buffers": self.source.buffers,
            "addressing": self.entry["addressing"],
            "mch_step": self.mch_step,
            "residents": self._resident_count,
        }

    def position_weights(self) -> list[tuple[str, Pending]]:
        """A feature with fewer positions than its table's longest is padded with untrained ones."""
        padded = []
        for ours, theirs in self.source.position_weights.items():
            values = self._saved.read_whole(theirs)
            ones = np.ones((self._table.max_length or 0) - len(values))
            padded.append((ours, ready("F32", np.concatenate([values, ones]))))
        return padded

    def shard_tensors(self, shard: Shard, step: int) -> dict[str, Pending]:
        name, identity = self._table.name, self.entry["identity"]
        integers: dict[str, Array] = {}
        order = None
        if shard.block == 0:
            integers[native.field_key(name, identity, "iter")] = [step]
        if self._table.collision:
            listed, order = self._list_residents(shard)
            integers |= {f"{native.COLLISION_MODULES}{name}.{k}": v for k, v in listed.items()}
        elif shard.block == 0:
            integers[f"{native.module_key(name, identity)}.unsynced"] = []
        tensors = {key: ready("I64", values) for key, values in integers.items()}
        for field, per_row in self._per_row.items():
            halves = field == "weight" and self._table.data_type == "fp16"
            shape = [shard.height] if per_row else [shard.height, shard.width]
            tensors[native.field_key(name, identity, field)] = Pending(
                "F16" if halves else "F32", shape, partial(self._values, field, shard, shape, order)
            )
        return tensors

    def _values(self, field: str, shard: Shard, shape: list[int], order: Array) -> Array:
        if field not in self.source.fields:
            return np.zeros(shape, np.float32)
        # TorchRec lays the per-row state of column blocks end to end.
        stacked = [shard.block * self._table.rows + shard.top]
        offsets = stacked if self._per_row[field] else [shard.top, shard.left]
        values = self._saved.read(self.source.fields[field], offsets, shape)
        if self.mch_step is not None:
            self.miss_rows.setdefault(field, []).append(values[-1].copy())
        return values if order is None else values[order]

    def _list_residents(self, shard: Shard) -> tuple[dict[str, Array], Array]:
        buffers = {}
        for buffer in self.source.buffers:
            if buffer not in (residents.STEPS, residents.SEGMENTS, residents.BUCKET_COUNT):
                key = self.source.collision_prefix + buffer
                rest = self._saved.shape(key)[1:]
                offsets = [shard.top] + [0] * len(rest)
                buffers[buffer] = self._saved.read(key, offsets, [shard.height, *rest])
        if self.mch_step is None:
            listed = residents.list_mpzch(buffers, shard.top)
            self._resident_count += len(listed[residents.IDENTITIES])
            return listed, None
        try:
            listed, order = residents.list_mch(buffers, shard.top, self.mch_step)
        except ValueError as error:
            cause = f"the collision state of shard {shard.row_shard} is damaged: {error}"
            raise mismatch(self._table, cause, "Use another checkpoint.") from None
        ids = listed[residents.IDS]
        id_range = int(self.entry["addressing"]["input_hash_size"])
        strays = ids[residents.shard_of(ids, id_range, len(self.grid)) != shard.row_shard]
        if len(strays):
            raise mismatch(
                self._table,
                f"id {strays[0]} is resident in shard {shard.row_shard} of {len(self.grid)}, where "
                f"input_hash_size = {id_range} does not send it",
                "Give the scenario the model's input_hash_size, and a checkpoint of the world "
                "that admitted these ids.",
            )
        self._resident_count += len(ids)
        return listed, order
