"""Names the known TorchRec fault that a finding looks like. It decides no finding.

Each name is that of a folder in fixtures/torchrec, which reproduces the fault.
"""

import traceback

_SEPARATE_MEANS = "shard means table-wise or column-wise, or give each a collection of its own"
_DIVIDE_WEIGHTS = "use sum pooling, and divide the weights"
_USE_FUSED = "use the fused kernel, and not data_parallel"
_FILL_SHARDS = "give the table a row for every rank, or shard it table-wise"
_EQUAL_WIDTHS = "cut the table into column blocks of one width"

WRONG_ANSWERS = {
    "empty-shard-misplaces-next-update": _FILL_SHARDS,
    "eviction-keeps-optimizer-state": "use SGD, or row-wise Adagrad on a GPU",
    "grid-mean-returns-sum": "shard the mean table_row_wise or column_wise",
    "ids-beyond-table": "take the ids modulo the table's size",
    "kjt-pool-update-misplaces-bags": "sort an update's ids, and their bags with them",
    "managed-collision-drops-weights": "pass need_preprocess=False to ManagedCollisionCollection",
    "managed-collision-largest-id": "keep ids below 2^63 - 1",
    "managed-collision-shared-range": "give tables that share a feature one input_hash_size",
    "mean-divided-by-positions": "use sum pooling, or do not shard the table by rows",
    "mean-divisor-hits-other-tables": _SEPARATE_MEANS,
    "mean-divisor-shared-feature": "give each table its own copy of the feature",
    "mean-divisor-variable-batch": _SEPARATE_MEANS,
    "mean-weights-cancel": _DIVIDE_WEIGHTS,
    "row-shards-routed-evenly": "leave the sizes of row shards to TorchRec",
    "rowwise-adagrad-drops-weight-decay": "do without weight decay on the CPU",
    "weighted-mean-gradient-undivided": _DIVIDE_WEIGHTS,
}

# Words of the error, a function of TorchRec's or FBGEMM's that it came through, and the workaround.
ERRORS = {
    "dense-sequence-on-cpu": ("split_with_sizes", "construct_jagged_tensors", _USE_FUSED),
    "dense-variable-batch-on-cpu": (
        "split_with_sizes",
        "VariableBatchEmbeddingBagCollectionAwaitable._wait_impl",
        _USE_FUSED,
    ),
    "dynamic-filter-without-ids": (
        "division by zero",
        "dynamic_threshold_filter",
        "use average_threshold_filter",
    ),
    "empty-batch": ("reshape tensor of 0 elements", "", "give every rank at least one sample"),
    "empty-shard-on-cpu": ("weights[0] must be a GPU or MTIA tensor", "invoke", _FILL_SHARDS),
    "grid-rowwise-state-one-shard": (
        "Total volume of shards",
        "get_sharded_optim_state",
        "give the table a row for every rank of a host, or shard it column-wise",
    ),
    "managed-collision-dense-kernel": ("reset_embedding_weight_momentum", "_evict", _USE_FUSED),
    "managed-collision-empty-shard": (
        "zch_size must be > 0",
        "rebuild_with_output_id_range",
        "choose a size that leaves the last rank a row",
    ),
    "managed-collision-resharded": (
        "cannot be built out of",
        "validate_state",
        "convert the checkpoint with `shardsim reshard`",
    ),
    "pool-negative-shard": (
        "must be non-negative",
        "Pool.__init__",
        "make the pool's size a multiple of the world size",
    ),
    "sequence-column-widths": (
        "is invalid for input of size",
        "ShardedEmbeddingCollection.compute_and_output_dist",
        _EQUAL_WIDTHS,
    ),
    "two-widths-on-one-rank": (
        "is invalid for input of size",
        "_gen_named_parameters_by_table_fused",
        _EQUAL_WIDTHS,
    ),
    "width-not-multiple-of-4": (
        "not divisible by 4",
        "_assert_local_cols_divisible_by_4",
        "give each shard a width that 4 divides",
    ),
}


def note(name: str) -> str:
    """To follow a finding's message. The empty name gives nothing."""
    workaround = WRONG_ANSWERS.get(name) or (ERRORS[name][2] if name else "")
    return name and f"\nThis looks like TorchRec's known fault {name}. Workaround: {workaround}."


def note_for(error: BaseException) -> str:
    functions = {
        frame.f_code.co_qualname
        for frame, _ in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").startswith(("torchrec.", "fbgemm_gpu."))
    }
    for name, (words, function, _) in ERRORS.items():
        if words in str(error) and any(each.endswith(function) for each in functions):
            return note(name)
    return ""
