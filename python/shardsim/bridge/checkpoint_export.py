"""Converts our checkpoint to TorchRec's, shard for shard."""

import fcntl
import os
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path

import numpy as np

from shardsim.bridge import carried, residents
from shardsim.bridge import native_format as native
from shardsim.bridge.atomic import locked, new_directory
from shardsim.bridge.dcp_format import DcpWriter
from shardsim.bridge.native_format import Array, NativeCheckpoint, Shard
from shardsim.bridge.scenario_file import read_tables
from shardsim.errors import BridgeError, quoted
from shardsim.protocol import Json
from shardsim.traits import OPTIMIZERS

_LOSSES = {
    "lost_residents": "resident ids that it has fewer than when it came from TorchRec",
    "dropped_residents": "resident ids that TorchRec takes for an empty slot, and are dropped",
    "unreachable_residents": "negative resident ids that TorchRec seeks in another bucket",
    "dropped_history_ids": "ids awaiting an eviction round, which TorchRec does not save",
    "zeroed_miss_rows": "rows for misses that were never trained, and start at zero",
}


def checkpoint_to_torchrec(
    source: str | os.PathLike[str],
    out: str | os.PathLike[str],
    modules: dict[str, str] | None = None,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> Json:
    """Writes the new directory `out`, and returns its `tables`, `carried` and `warnings`.

    A checkpoint that came from TorchRec gets its keys back. For any other, `modules` has the path
    in the model of each table's module by the table's name, and of all others' under "".
    """
    # A save into `source` would otherwise remove the files that are being read.
    with locked(Path(source), fcntl.LOCK_SH) if Path(source).is_dir() else nullcontext():
        saved = NativeCheckpoint(Path(source))
        origin = _carried_origin(saved)
        if origin and modules:
            raise BridgeError("this checkpoint knows its keys in TorchRec", "Leave out --module.")
        return _export(
            saved, origin or carried.origin_for(saved, modules or {}), Path(out), progress
        )


def export_resharded(
    source: Path, scenario: Path, out: Path, progress: Callable[[int, int], None]
) -> Json:
    """For `reshard`, which has counted the ids that it dropped. `weights` are the tables' keys."""
    saved = NativeCheckpoint(source)
    origin = _carried_origin(saved) or carried.origin_in_model(saved, read_tables(scenario))
    result = _export(saved, origin, out, progress)
    return result | {
        "warnings": [each for each in result["warnings"] if _LOSSES["lost_residents"] not in each],
        "weights": [table["fields"]["weight"] for table in origin["tables"].values()],
    }


def _carried_origin(saved: NativeCheckpoint) -> Json | None:
    if not saved.has(saved.first_file, carried.ORIGIN):
        return None
    return carried.unpack_origin(saved.read(saved.first_file, carried.ORIGIN))


def _export(
    saved: NativeCheckpoint, origin: Json, out: Path, progress: Callable[[int, int], None]
) -> Json:
    first = saved.first_file
    tables = [_TableExport(saved, t, origin["tables"][t["name"]]) for t in saved.manifest["tables"]]

    with new_directory(out) as draft:
        writer = DcpWriter(draft)
        shards = [(table, *each) for table in tables for each in enumerate(table.grid)]
        for done, (table, index, shard) in enumerate(shards, 1):
            table.write_shard(writer, index, shard)
            progress(done, len(shards))
        # Tables that share a feature share its position weights in TorchRec.
        positions = {each["key"]: ours for ours, each in origin["position_weights"].items()}
        for theirs, ours in positions.items():
            length = origin["position_weights"][ours]["length"]
            writer.add_whole(theirs, saved.read(first, ours)[:length])
        for ours, theirs in origin["floats"].items():
            writer.add_whole(theirs, saved.read(first, ours))
        for key, entry in origin["packed"].items():
            data = carried.unpack(saved.read(first, carried.packed_key(key)))
            writer.add_bytes(key, data, entry["dtype"], entry["shape"])
        writer.finish(origin["paths"])
    return {
        "tables": [table.summary() for table in tables],
        "carried": len(origin["floats"]) + len(origin["packed"]),
        "warnings": [warning for table in tables for warning in table.warnings()],
    }


class _TableExport:
    def __init__(self, saved: NativeCheckpoint, entry: Json, origin: Json) -> None:
        self._saved = saved
        self._entry = entry
        self._origin = origin
        self._name = entry["name"]
        self._kind = entry["identity"]["managed_collision"]
        self._rows = entry["row_offsets"][-1]
        self._per_row = {"weight": False} | OPTIMIZERS[entry["identity"]["optimizer"]].state
        self._counts: Counter[str] = Counter()
        self.grid = native.grid_of(entry)
        self._require_expressible()

    def summary(self) -> Json:
        summary = {"name": self._name, "shards": len(self.grid)}
        if self._kind == "none":
            return summary
        counts = {key: self._counts[key] for key in ("residents", *_LOSSES)}
        counts["lost_residents"] = max(0, self._origin["residents"] - counts["residents"])
        return summary | counts

    def warnings(self) -> list[str]:
        summary = self.summary()
        causes = [f"{text}: {summary[key]}" for key, text in _LOSSES.items() if summary.get(key)]
        for key, value in self._entry["addressing"].items():
            if self._origin["addressing"].get(key) != value:
                causes.append(f"TorchRec finds its ids only if the model's {key} is {value}")
        return [f"table {quoted(self._name)}: {cause}" for cause in causes]

    def write_shard(self, writer: DcpWriter, index: int, shard: Shard) -> None:
        file = self._entry["files"][index]
        needed = self._write_residents(writer, file, shard) if self._kind != "none" else None
        columns = self._entry["column_offsets"]
        for field, key in self._origin["fields"].items():
            values = self._read_field(file, field, shard, needed)
            if self._per_row[field]:
                shape = [(len(columns) - 1) * self._rows]
                offsets = [shard.block * self._rows + shard.top]
            else:
                shape, offsets = [self._rows, columns[-1]], [shard.top, shard.left]
            writer.add_chunk(key, values, shape, offsets, index)
            del values

    def _refuse(self, cause: str, remedy: str) -> BridgeError:
        return BridgeError(f"table {quoted(self._name)}: {cause}", remedy)

    def _require_expressible(self) -> None:
        addressing = self._entry["addressing"]
        if len(self._entry["files"]) > len(self.grid):
            raise self._refuse(
                "its 2D replicas differ", "Average them: reshard to a scenario without replication."
            )
        if self._kind != "none" and len(self._entry["column_offsets"]) > 2:
            raise self._refuse(
                "TorchRec shards managed collision only by rows", "Reshard it as row_wise."
            )
        if self._kind == "mpzch" and self._rows % int(addressing["total_num_buckets"]):
            raise self._refuse(
                "TorchRec needs buckets of one size",
                "Reshard it with a total_num_buckets that divides num_embeddings.",
            )
        if self._kind not in ("none", "mch", "mpzch"):
            raise self._refuse(f"TorchRec has no {self._kind} remapping", "Use mch or mpzch.")
        if self._kind != "mch":
            return
        if self._entry["identity"]["mch_size"] != "0":
            raise self._refuse("TorchRec has no fallback rows", "Train it with mch_size = 0.")
        if addressing["input_hash_size"] == "0" and len(self.grid) > 1:
            raise self._refuse(
                "its ids are routed by hash, so TorchRec would seek them on other ranks",
                "Reshard it with the model's managed_collision.input_hash_size, which is "
                f"{residents.NO_MCH_ID} by default.",
            )
        if len(self.grid) > residents.MAX_SEGMENTS:
            raise self._refuse("TorchRec's MCH has at most 1024 shards", "Use fewer ranks.")

    def _buffer(self, file: str, name: str) -> Array:
        return self._saved.read(file, f"{native.COLLISION_MODULES}{self._name}.{name}")

    def _write_residents(self, writer: DcpWriter, file: str, shard: Shard) -> Array:
        """Returns the rows whose weights matter, or None if all do."""
        if self._kind == "mch":
            names = [residents.IDS, residents.ROWS, residents.COUNTS, residents.TIMES]
            listed = {name: self._buffer(file, name) for name in names}
            ids, empty = listed[residents.IDS], residents.NO_MCH_ID
            by_row = residents.fill_mch(listed, shard.top, shard.height)
            whole = {
                residents.STEPS: self._buffer(file, residents.STEPS),
                residents.SEGMENTS: residents.segments_of(self._entry["row_offsets"]),
            }
            self._counts["dropped_history_ids"] += len(self._buffer(file, residents.HISTORY[0]))
        else:
            names = [residents.IDENTITIES, residents.MPZCH_ROWS, residents.EXPIRIES]
            listed = {name: self._buffer(file, name) for name in names}
            ids, empty = listed[residents.IDENTITIES], residents.NO_MPZCH_ID
            by_row = residents.fill_mpzch(listed, shard.top, shard.height)
            buckets = int(self._entry["addressing"]["total_num_buckets"])
            whole = {residents.BUCKET_COUNT: np.array([[buckets]], np.int64)}
            # FBGEMM takes the signed id's remainder, and has no rule for ids beyond the ranges.
            by_range = self._entry["addressing"]["input_hash_size"] != "0"
            if by_range or 2**64 % buckets:
                self._counts["unreachable_residents"] += int(np.sum(ids < empty))
        self._counts["dropped_residents"] += int(np.sum(ids == empty))
        self._counts["residents"] += int(np.sum(ids != empty))
        for name in self._origin["buffers"]:
            key = self._origin["collision_prefix"] + name
            if name in by_row:
                rest = list(by_row[name].shape[1:])
                offsets = [shard.top] + [0] * len(rest)
                writer.add_chunk(key, by_row[name], [self._rows, *rest], offsets, shard.row_shard)
            elif shard.row_shard == 0:
                writer.add_whole(key, whole[name])
        # TorchRec's MCH initialises a row when it admits an id to it. Its MPZCH does not.
        return listed[residents.ROWS] if self._kind == "mch" else None

    def _read_field(self, file: str, field: str, shard: Shard, needed: Array) -> Array:
        identity = self._entry["identity"]
        values = self._saved.read(file, native.field_key(self._name, identity, field))
        has_last_row = True
        if len(values) < shard.height:
            held = self._saved.read(file, f"{native.module_key(self._name, identity)}.rows")
            if needed is None or not np.isin(needed, held).all():
                raise self._refuse(
                    "it was saved without its untouched rows",
                    "Write it whole with `shardsim reshard --world 1 --whole-gib N`, and reshard "
                    "that to your world.",
                )
            filled = np.zeros((shard.height, *values.shape[1:]), values.dtype)
            filled[held - shard.top] = values
            values, has_last_row = filled, shard.top + shard.height - 1 in held[-1:]
        if self._kind != "mch":
            return values
        if self._origin["mch_step"] == self._buffer(file, residents.STEPS)[0]:
            values[-1] = self._former_miss_row(field, shard)
        elif field == "weight" and not has_last_row:
            self._counts["zeroed_miss_rows"] += 1
        return values

    def _former_miss_row(self, field: str, shard: Shard) -> Array:
        """Ids without a slot read their shard's last row, which `reshard` resets. Each new shard
        gets the last row of the old shard to which the first id of its range was routed."""
        rows = self._saved.read(self._saved.first_file, carried.miss_rows_key(self._name, field))
        span = -(-int(self._entry["addressing"]["input_hash_size"]) // len(self.grid))
        former_range = int(self._origin["addressing"]["input_hash_size"])
        return rows[residents.shard_of([shard.row_shard * span], former_range, len(rows))[0]]
