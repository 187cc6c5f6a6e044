"""Finds a scenario's table in a TorchRec checkpoint, and checks that the two agree."""

import re
from collections import defaultdict
from dataclasses import dataclass, field

from shardsim.bridge import residents
from shardsim.bridge.dcp_format import DcpReader
from shardsim.bridge.native_format import COLLISION_MODULES, POSITION_WEIGHTS
from shardsim.bridge.scenario_file import ScenarioTable, plain_name
from shardsim.errors import BridgeError, quoted
from shardsim.traits import OPTIMIZERS

WEIGHT_KEY = re.compile(
    r"(?P<module>(?:.*?\.)??)(?:_embedding_module\.|_embedding_bag_collection\.)?"
    r"(?P<holder>embedding_bags|embeddings)\.(?P<table>[^.]+)\.weight",
    re.DOTALL,
)


@dataclass
class TableSource:
    table: ScenarioTable
    fields: dict[str, str]  # The keys of `weight`, and of the optimizer's state that was saved.
    row_offsets: list[int]
    column_offsets: list[int]
    collision_prefix: str
    buffers: list[str] = field(default_factory=list)  # What follows that prefix.
    position_weights: dict[str, str] = field(default_factory=dict)  # Their keys by ours.

    def keys(self) -> list[str]:
        buffers = [self.collision_prefix + buffer for buffer in self.buffers]
        return [*self.fields.values(), *buffers, *self.position_weights.values()]

    def addressing(self) -> dict[str, str]:
        """As in a manifest."""
        if (collision := self.table.collision) is None:
            return {}
        addressing = {"input_hash_size": str(collision.get("input_hash_size", 0))}
        if collision["kind"] == "mch":
            return addressing
        opts_in = collision.get("opt_in_prob", -1) >= 0
        reserved = collision.get("percent_reserved_slots", 0) if opts_in else 0
        return addressing | {
            "total_num_buckets": str(collision["total_num_buckets"]),
            "max_probe": str(collision.get("max_probe", 128)),
            "percent_reserved_slots": str(reserved),
        }


def mismatch(table: ScenarioTable, cause: str, remedy: str = "") -> BridgeError:
    return BridgeError(
        f"table {quoted(table.name)}: {cause}",
        remedy or "Give the scenario that shardsim.from_torchrec makes of the model that saved.",
    )


def find_tables(saved: DcpReader, tables: list[ScenarioTable]) -> list[TableSource]:
    # A model may have thousands of tables, so each looks only at the keys that name it.
    keys_by_word = defaultdict(list)
    for key in saved.entries:
        for word in set(key.split(".")):
            keys_by_word[word].append(key)
    return [_find(saved, t, keys_by_word[t.name.rpartition(".")[2]]) for t in tables]


def _holder_of(table: ScenarioTable) -> str:
    return "embeddings" if table.sequence else "embedding_bags"


def _is_of(weight: re.Match[str], table: ScenarioTable) -> bool:
    path, _, name = table.name.rpartition(".")
    within = not path or f".{weight['module']}".endswith(f".{path}.")
    return within and (weight["holder"], weight["table"]) == (_holder_of(table), name)


def _find(saved: DcpReader, table: ScenarioTable, keys: list[str]) -> TableSource:
    name = table.name.rpartition(".")[2]
    matches = [each for each in map(WEIGHT_KEY.fullmatch, keys) if each and _is_of(each, table)]
    if not matches:
        ending = quoted(f"{_holder_of(table)}.{name}.weight")
        raise mismatch(table, f"the checkpoint has no key that ends in {ending}")
    if len(matches) > 1:
        raise mismatch(
            table,
            f"it could be {quoted(matches[0][0])} or {quoted(matches[1][0])}",
            f"Put its module's path before its name, as in {quoted(matches[0]['module'] + name)}.",
        )
    weight, module = matches[0][0], matches[0]["module"]
    dtype = "float16" if table.data_type == "fp16" else "float32"
    _require(saved, table, weight, [table.rows, table.width], dtype)
    prefix = f"{module}{COLLISION_MODULES}{name}."
    source = TableSource(
        table, {"weight": weight}, saved.cuts(weight, 0), saved.cuts(weight, 1), prefix
    )
    source.buffers = [key.removeprefix(prefix) for key in keys if key.startswith(prefix)]
    _find_state(saved, source, keys)
    _check_collision(saved, source)
    for feature, output in table.outputs.items() if table.max_length else []:
        spellings = [
            f"{module}{POSITION_WEIGHTS}{feature}",
            f"{module}_feature_processors.{feature}.position_weight",
            f"{module}_feature_processors._feature_processors.{feature}.position_weight",
        ]
        if (key := next((each for each in spellings if each in saved.entries), None)) is None:
            raise mismatch(table, f"the checkpoint has no position weights for {quoted(feature)}")
        length = min([*saved.shape(key)[:1], table.max_length or 0])
        _require(saved, table, key, [length], "float32")
        source.position_weights[POSITION_WEIGHTS + output] = key
    return source


def _require(
    saved: DcpReader, table: ScenarioTable, key: str, shape: list[int], dtype: str
) -> None:
    if (saved.shape(key), saved.dtype(key)) != (shape, dtype):
        found = f"{saved.dtype(key)} {saved.shape(key)}"
        raise mismatch(table, f"{quoted(key)} is {found}, but the scenario needs {dtype} {shape}")


def _find_state(saved: DcpReader, source: TableSource, keys: list[str]) -> None:
    """An optimizer's keys hold the parameter's, after whatever they were saved under."""
    table = source.table
    name = table.name.rpartition(".")[2]
    per_row = OPTIMIZERS[table.optimizer].state
    for key in keys:
        found = WEIGHT_KEY.match(key)
        if not found or not _is_of(found, table) or not key.startswith(f"{found[0]}."):
            continue
        rest = key[found.end() + 1 :]
        state = rest.removeprefix(f"{name}.")
        fused = state != rest
        if fused and state in per_row and state not in source.fields:
            blocks = len(source.column_offsets) - 1
            shape = [blocks * table.rows] if per_row[state] else [table.rows, table.width]
            _require(saved, table, key, shape, "float32")
            source.fields[state] = key
        elif fused or (table.collision and saved.shape(key)[:1] == [table.rows]):
            raise mismatch(table, f"{quoted(key)} is not part of the scenario's {table.optimizer}")
    if 1 < len(source.fields) <= len(per_row):
        raise mismatch(table, f"the checkpoint has only part of the state of {table.optimizer}")


def _check_collision(saved: DcpReader, source: TableSource) -> None:
    table, collision = source.table, source.table.collision
    kinds = {residents.IDS: "mch", residents.IDENTITIES: "mpzch"}
    kind = next((kinds[buffer] for buffer in source.buffers if buffer in kinds), "none")
    if kind != (wanted := collision["kind"] if collision else "none") or (
        source.buffers and not collision
    ):
        raise mismatch(table, f"its managed collision is {kind}, but {wanted} in the scenario")
    if collision is None:
        return
    shapes: dict[str, tuple[list[int], str]]
    if kind == "mch":
        if collision.get("mch_size"):
            raise mismatch(table, "TorchRec has no fallback rows", "Set mch_size = 0.")
        if collision.get("input_hash_size", 0) < 1:
            raise mismatch(
                table,
                "without input_hash_size the scenario routes ids by hash, unlike TorchRec",
                f"Set it to the model's: {residents.NO_MCH_ID} by default, and 1 for its 0.",
            )
        policy = plain_name(collision.get("eviction_policy", "lfu"))
        by_row = [residents.IDS, residents.ROWS, *residents.STATISTICS.get(policy, [])]
        shapes = dict.fromkeys(by_row, ([table.rows], "int64"))
        shapes |= {residents.STEPS: ([1], "int64")}
        shapes |= {residents.SEGMENTS: ([residents.MAX_SEGMENTS + 1], "int64")}
    else:
        if "total_num_buckets" not in collision:
            raise mismatch(table, "the scenario has no total_num_buckets")
        policy = plain_name(collision.get("eviction_policy", "none"))
        shapes = {residents.IDENTITIES: ([table.rows, 1], "int64")}
        if policy != "none":
            shapes[residents.EXPIRIES] = ([table.rows, 1], "int32")
        if residents.BUCKET_COUNT in source.buffers:
            shapes[residents.BUCKET_COUNT] = ([1, 1], "int64")
    for buffer in sorted(shapes.keys() ^ set(source.buffers)):
        has = "lacks" if buffer in shapes else "has"
        raise mismatch(table, f"it {has} {quoted(buffer)}, unlike {kind} with policy {policy}")
    for buffer, (shape, dtype) in shapes.items():
        _require(saved, table, source.collision_prefix + buffer, shape, dtype)
    if residents.BUCKET_COUNT in shapes:
        buckets = saved.read_whole(source.collision_prefix + residents.BUCKET_COUNT).item()
        if buckets != collision["total_num_buckets"]:
            raise mismatch(table, f"it has {buckets} buckets, unlike the scenario's")
