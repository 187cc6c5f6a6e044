"""What the package knows of each optimizer and each sharding type. A new one is added only here."""

from dataclasses import dataclass
from typing import Literal

from shardsim.calls import Name


@dataclass(frozen=True)
class Optimizer:
    fused_class: str  # In torchrec.optim.
    fused_type: str  # In FBGEMM's EmbOptimType.
    state: dict[str, bool]  # For each tensor, whether it has one value per row, not per element.
    settings: tuple[str, ...] = ()  # Those that FBGEMM always applies, beside the learning rate.
    has_decay_mode: bool = False  # It decays weights only under a `weight_decay_mode`.
    has_max_norm: bool = False
    needs_cuda: bool = True
    ordinary: Name | None = None  # The class that trains a dense table in the same way.


_ADAM_STATE = {"momentum1": False, "exp_avg_sq": False}
_PARTIAL_ROWWISE_STATE = {"momentum1": False, "exp_avg_sq": True}
_ADAM_SETTINGS = ("eps", "beta1", "beta2", "weight_decay")

OPTIMIZERS = {
    "sgd": Optimizer(
        "SGD", "EXACT_SGD", {}, needs_cuda=False, ordinary=Name(None, "torch.optim.SGD")
    ),
    "adagrad": Optimizer(
        "Adagrad",
        "EXACT_ADAGRAD",
        {"momentum1": False},
        ("eps",),
        needs_cuda=False,
        ordinary=Name(None, "torch.optim.Adagrad"),
    ),
    "rowwise_adagrad": Optimizer(
        "RowWiseAdagrad",
        "EXACT_ROWWISE_ADAGRAD",
        {"momentum1": True},
        ("eps",),
        has_decay_mode=True,
        has_max_norm=True,
        needs_cuda=False,
        ordinary=Name("torchrec.optim", "RowWiseAdagrad"),
    ),
    "adam": Optimizer("Adam", "ADAM", _ADAM_STATE, _ADAM_SETTINGS),
    "partial_rowwise_adam": Optimizer(
        "PartialRowWiseAdam", "PARTIAL_ROWWISE_ADAM", _PARTIAL_ROWWISE_STATE, _ADAM_SETTINGS
    ),
    "lamb": Optimizer("LAMB", "LAMB", _ADAM_STATE, _ADAM_SETTINGS),
    "partial_rowwise_lamb": Optimizer(
        "PartialRowWiseLAMB", "PARTIAL_ROWWISE_LAMB", _PARTIAL_ROWWISE_STATE, _ADAM_SETTINGS
    ),
    "lars": Optimizer(
        "LarsSGD", "LARS_SGD", {"momentum1": False}, ("momentum", "eta", "weight_decay")
    ),
}


@dataclass(frozen=True)
class ShardingType:
    rows_over: Literal["world", "host"] | None = None  # The ranks among which rows are split.
    splits_columns: bool = False
    takes_sequences: bool = False  # An EmbeddingCollection can be sharded so.
    # TorchRec divides a mean after the vectors are back, by lengths kept for the whole collection.
    divides_mean_late: bool = False


SHARDING_TYPES = {
    "data_parallel": ShardingType(takes_sequences=True),
    "table_wise": ShardingType(takes_sequences=True),
    "row_wise": ShardingType(rows_over="world", takes_sequences=True, divides_mean_late=True),
    "column_wise": ShardingType(splits_columns=True, takes_sequences=True),
    "table_row_wise": ShardingType(rows_over="host", divides_mean_late=True),
    "table_column_wise": ShardingType(splits_columns=True),
    "grid_shard": ShardingType(rows_over="host", splits_columns=True),
}

ROW_SPLIT_TYPES = [name for name, each in SHARDING_TYPES.items() if each.rows_over]
HOST_SPLIT_TYPES = [name for name, each in SHARDING_TYPES.items() if each.rows_over == "host"]
COLUMN_SPLIT_TYPES = [name for name, each in SHARDING_TYPES.items() if each.splits_columns]
SEQUENCE_TYPES = [name for name, each in SHARDING_TYPES.items() if each.takes_sequences]
LATE_MEAN_TYPES = [name for name, each in SHARDING_TYPES.items() if each.divides_mean_late]
