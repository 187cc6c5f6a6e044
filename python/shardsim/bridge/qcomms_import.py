"""The precision of a model's collectives, as a scenario's `qcomms`."""

from typing import Any

from shardsim.bridge.errors import BridgeError, quoted
from shardsim.bridge.model_tables import ModelTable, stock_name
from shardsim.bridge.scenario_file import plain_name
from shardsim.protocol import Json

_ALL_TO_ALL = "POOLED_EMBEDDINGS_ALL_TO_ALL"
_REDUCE_SCATTER = "POOLED_EMBEDDINGS_REDUCE_SCATTER"
_POOLED_COLLECTIVES = {
    "table_wise": [_ALL_TO_ALL],
    "column_wise": [_ALL_TO_ALL],
    "table_column_wise": [_ALL_TO_ALL],
    "row_wise": [_REDUCE_SCATTER],
}


def qcomms_keys(tables: list[ModelTable], shardings: Json) -> Json:
    """Empty for fp32. A scenario has one setting for all of its collectives."""
    used = [
        (table, collective, _keys(table, collective))
        for table in tables
        for collective in _collectives(table, shardings[table.name])
    ]
    for table, collective, keys in used:
        first, first_collective, first_keys = used[0]
        if keys != first_keys:
            raise BridgeError(
                f"table {quoted(first.name)} has {first_keys or 'fp32'} in {first_collective}, but "
                f"table {quoted(table.name)} has {keys or 'fp32'} in {collective}, and a scenario "
                "has one precision for all",
                "Give every sharder the same codecs, or import each collection alone.",
            )
    return used[0][2] if used else {}


def _collectives(table: ModelTable, sharding: Any) -> list[str]:
    kind = plain_name(sharding.sharding_type) if sharding else ""
    if kind == "data_parallel":
        return []
    if table.sequence:
        return ["SEQUENCE_EMBEDDINGS_ALL_TO_ALL"]
    return _POOLED_COLLECTIVES.get(kind, [_ALL_TO_ALL, _REDUCE_SCATTER])


def _keys(table: ModelTable, collective: str) -> Json:
    owner = table.collection if table.sharded else table.inner_sharder
    codecs = (getattr(owner, "qcomm_codecs_registry", None) or {}).get(collective)
    keys: Json = {}
    for way in ("forward", "backward") if codecs else ():
        codec = getattr(codecs, way)
        name = stock_name(type(codec))
        if name == "NoOpQuantizedCommCodec":
            continue
        precision = plain_name(codec._comm_precision) if name == "QuantizedCommCodec" else None
        output = plain_name(getattr(codec, "_output_dtype", None) or "fp32")
        if precision not in ("fp32", "fp16", "bf16") or output != "fp32":
            raise table.refusal(
                f"a scenario cannot represent its {way} codec "
                f"({precision or type(codec).__name__}, decoded to {output})",
                "Use get_qcomm_codecs_registry with FP32, FP16 or BF16, and no output_dtype.",
            )
        if precision != "fp32":
            keys[f"{way}_precision"] = precision
        if codec._loss_scale is not None:
            keys[f"{way}_loss_scale"] = float(codec._loss_scale)
    return keys
