"""One shard's collision state, between TorchRec's buffers and shardsim's lists of residents.

TorchRec's MCH has an entry for every row, sorted by id, with empty entries last. The very last is
never given out, and its row, the shard's last, is the one that every miss reads. Its MPZCH has an
id for every row. Ours list only the residents.
"""

import numpy as np

from shardsim.bridge.native_format import Array

NO_MCH_ID = 2**63 - 1
NO_MPZCH_ID = -1
IDS = "_mch_sorted_raw_ids"
ROWS = "_mch_remapped_ids_mapping"
COUNTS = "_mch_counts"
TIMES = "_mch_last_access_iter"
STEPS = "_current_iter_tensor"
SEGMENTS = "_output_segments_tensor"
IDENTITIES = "_hash_zch_identities"
EXPIRIES = "_hash_zch_metadata"
BUCKET_COUNT = "_hash_zch_bucket"
MPZCH_ROWS = "_hash_zch_rows"
HISTORY = ("_history_ids", "_history_counts", "_history_last_access_iter")
STATISTICS = {"lfu": [COUNTS], "lru": [TIMES], "distance_lfu": [COUNTS, TIMES]}
MAX_SEGMENTS = 1024


def shard_of(ids: Array, input_hash_size: int, shard_count: int) -> Array:
    """TorchRec's routing: equal ranges of the unsigned ids, and by remainder beyond them."""
    patterns = np.asarray(ids, np.int64).view(np.uint64)
    count = np.uint64(shard_count)
    ranges = patterns // np.uint64(-(-input_hash_size // shard_count))
    return np.where(ranges < count, ranges, patterns % count).astype(np.int64)


def list_mch(buffers: dict[str, Array], top: int, step: int) -> tuple[dict[str, Array], Array]:
    """Our tensors, and the old local row of each new one, or None if no row moves.

    Ours keeps residents in the highest rows. So does TorchRec's, unless it has merged shards.
    Raises ValueError for a state that TorchRec cannot be in.
    """
    height = len(buffers[IDS])
    taken = np.flatnonzero(buffers[IDS] != NO_MCH_ID)
    taken = taken[np.argsort(buffers[IDS][taken])]
    ids, rows = buffers[IDS][taken], buffers[ROWS][taken] - top
    if np.any(ids[1:] == ids[:-1]):
        raise ValueError("an id is resident twice")
    if len(np.unique(rows)) < len(rows) or np.any((rows < 0) | (rows >= height - 1)):
        raise ValueError("its residents do not have rows of their own in their shard")
    order = None
    if len(rows) and rows.min() < height - 1 - len(rows):
        owned = np.zeros(height, bool)
        owned[rows] = owned[-1] = True
        order = np.argsort(owned, kind="stable")
        rows = np.argsort(order)[rows]
    # A policy keeps only the statistics that it scores by.
    counts = buffers[COUNTS][taken] if COUNTS in buffers else np.ones_like(ids)
    times = buffers[TIMES][taken] if TIMES in buffers else np.full_like(ids, step)
    if np.any((counts < 1) | (times < 1) | (times > step)):
        raise ValueError(f"a resident's count or last step is impossible after {step} steps")
    listed = {IDS: ids, ROWS: rows + top, COUNTS: counts, TIMES: times, STEPS: np.array([step])}
    listed |= dict.fromkeys(HISTORY, ids[:0]) | {"_history_capacity": np.array([-1])}
    return listed, order


def fill_mch(listed: dict[str, Array], top: int, height: int) -> dict[str, Array]:
    """TorchRec's buffers. Free rows ascend, so that it goes on filling the highest first."""
    kept = np.flatnonzero(listed[IDS] != NO_MCH_ID)
    kept = kept[np.argsort(listed[IDS][kept])]
    free = np.setdiff1d(np.arange(top, top + height), listed[ROWS][kept], assume_unique=True)
    zeros = np.zeros_like(free)
    empty = {IDS: np.full_like(free, NO_MCH_ID), ROWS: free, COUNTS: zeros, TIMES: zeros}
    return {key: np.concatenate([listed[key][kept], rest]) for key, rest in empty.items()}


def segments_of(row_offsets: list[int]) -> Array:
    return np.array(row_offsets + [-1] * (MAX_SEGMENTS + 1 - len(row_offsets)), np.int64)


def list_mpzch(buffers: dict[str, Array], top: int) -> dict[str, Array]:
    identities = buffers[IDENTITIES].reshape(-1)
    rows = np.flatnonzero(identities != NO_MPZCH_ID)
    rows = rows[np.argsort(identities[rows])]
    expiries = buffers[EXPIRIES].reshape(-1)[rows] if EXPIRIES in buffers else np.zeros_like(rows)
    return {IDENTITIES: identities[rows], MPZCH_ROWS: rows + top, EXPIRIES: expiries}


def fill_mpzch(listed: dict[str, Array], top: int, height: int) -> dict[str, Array]:
    identities = np.full((height, 1), NO_MPZCH_ID, np.int64)
    expiries = np.full((height, 1), -1, np.int32)
    rows = listed[MPZCH_ROWS] - top
    identities[rows, 0] = listed[IDENTITIES]
    expiries[rows, 0] = np.minimum(listed[EXPIRIES], np.iinfo(np.int32).max)
    return {IDENTITIES: identities, EXPIRIES: expiries}
