"""Reads from a scenario file what converting a checkpoint must know of its tables."""

import json
import tomllib
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from shardsim.errors import BridgeError, quoted
from shardsim.protocol import Json
from shardsim.traits import OPTIMIZERS


def plain_name(spelling: object) -> str:
    """`row_wise` for `ShardingType.ROW_WISE`, or for that member itself."""
    return str(getattr(spelling, "name", spelling)).rpartition(".")[2].lower()


def optimizer_name(spelling: object) -> str | None:
    """Our name for FBGEMM's EmbOptimType or an optimizer's class, if we have that optimizer."""
    name = plain_name(getattr(spelling, "__name__", spelling)).replace("_", "")
    for ours, traits in OPTIMIZERS.items():
        if name.removeprefix("exact") in (ours.replace("_", ""), traits.fused_class.lower()):
            return ours
    return None


@dataclass
class ScenarioTable:
    name: str
    rows: int
    width: int
    data_type: str
    sequence: bool
    optimizer: str
    collision: Json | None
    max_length: int | None
    outputs: dict[str, str]  # Each feature's output, which is `feature@table` if it is shared.
    collection: str

    def identity(self) -> dict[str, str]:
        """As in a manifest."""
        kind = self.collision["kind"] if self.collision else "none"
        identity = {
            "num_embeddings": str(self.rows),
            "embedding_dim": str(self.width),
            "data_type": self.data_type,
            "pooling": "none" if self.sequence else "sum or mean",
            "optimizer": self.optimizer,
            "managed_collision": kind,
        }
        if self.collision and kind == "mch":
            identity["mch_size"] = str(self.collision.get("mch_size", 0))
        if self.max_length is not None:
            features = " ".join(self.outputs)
            identity["feature_processor"] = f"max_length {self.max_length} for {features}"
        return identity


def read_tables(path: Path) -> list[ScenarioTable]:
    try:
        text = path.read_text(encoding="utf-8")
        if text.lstrip().startswith("{"):
            scenario = json.loads(
                text, object_pairs_hook=lambda pairs: {k: v for k, v in pairs if v is not None}
            )
        else:
            scenario = tomllib.loads(text)
        tables = _listed(scenario["tables"])
        readers = Counter(feature for table in tables for feature in _features_of(table))
        return [_table_of(table, scenario.get("optimizer", {}), readers) for table in tables]
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise BridgeError(
            f"cannot read the scenario {quoted(path)}: {cause}",
            "`shardsim plan` checks a scenario, and shardsim.from_torchrec writes one.",
        ) from None


def _listed(value: object) -> list[Json]:
    return value if isinstance(value, list) else [value]  # type: ignore[list-item]


def _features_of(table: Json) -> list[str]:
    return [str(name) for name in _listed(table.get("feature_names") or table["name"])]


def _table_of(table: Json, shared_optimizer: Json, readers: Counter[str]) -> ScenarioTable:
    name = str(table["name"])
    spelling = (shared_optimizer | table.get("optimizer", {})).get("type", "sgd")
    if (optimizer := optimizer_name(spelling)) is None:
        raise ValueError(f"{quoted(spelling)} is not an optimizer")
    given = table.get("managed_collision", False)
    collision = None
    if given is not False:
        collision = {} if given is True else dict(given)
        collision["kind"] = plain_name(collision.get("kind", "mch"))
        for key in ("input_hash_size", "mch_size", "total_num_buckets", "max_probe"):
            if not isinstance(collision.get(key, 0), int):
                raise ValueError(f"{key} is not a whole number")
    processor = table.get("feature_processor")
    return ScenarioTable(
        name,
        int(table["num_embeddings"]),
        int(table["embedding_dim"]),
        plain_name(table.get("data_type", "fp32")),
        plain_name(table.get("pooling", "sum")) == "none",
        optimizer,
        collision,
        int(processor["max_length"]) if processor else None,
        {f: f"{f}@{name}" if readers[f] > 1 else f for f in _features_of(table)},
        str(table.get("collection", "")),
    )
