"""What a TorchRec checkpoint has beyond ours: its keys, called its origin, and its other entries.

Both are kept in our checkpoint as extra tensors, which `reshard` copies. Those are F32, so anything
else is packed: each float holds 16 of its bits, exactly. A checkpoint that did not come from
TorchRec gets the keys of `{"model": model.state_dict(), "optim": optimizer.state_dict()}`.
"""

import json

import numpy as np

from shardsim.bridge import native_format as native
from shardsim.bridge import residents
from shardsim.bridge.native_format import Array
from shardsim.bridge.scenario_file import ScenarioTable, plain_name
from shardsim.errors import BridgeError, quoted
from shardsim.protocol import Json
from shardsim.traits import OPTIMIZERS

# The packed JSON that says which key everything had, and what the packed entries were.
ORIGIN = "torchrec.origin"
_DLRM_TABLES = "sparse_arch.embedding_bag_collection"
# A manifest does not have the eviction policy, and a loader skips what it does not need.
_BUFFERS = {
    "none": [],
    "mch": [
        *(residents.IDS, residents.ROWS, residents.COUNTS, residents.TIMES),
        *(residents.STEPS, residents.SEGMENTS),
    ],
    "mpzch": [residents.IDENTITIES, residents.EXPIRIES, residents.BUCKET_COUNT],
}


def packed_key(key: str) -> str:
    return f"torchrec.packed.{key}"


def miss_rows_key(table: str, field: str) -> str:
    return f"torchrec.miss_rows.{table}.{field}"


def packed_length(byte_count: int) -> int:
    return 1 + (byte_count + 1) // 2


def pack(data: bytes) -> Array:
    """The first float says whether the last has a byte of padding."""
    padding = len(data) % 2
    return np.frombuffer(bytes([padding, 0]) + data + bytes(padding), "<u2").astype("<f4")


def unpack(values: Array) -> bytes:
    data = bytes(values[1:].astype("<u2").tobytes())
    return data[: len(data) - int(values[0])]


def pack_origin(origin: Json) -> Array:
    return pack(json.dumps(origin).encode())


def unpack_origin(values: Array) -> Json:
    return dict(json.loads(unpack(values)))


def origin_for(saved: native.NativeCheckpoint, modules: dict[str, str]) -> Json:
    """In the shape that checkpoint_import stores under ORIGIN."""
    tables = saved.manifest["tables"]
    for unknown in sorted(modules.keys() - {"", *(table["name"] for table in tables)}):
        raise BridgeError(f"the checkpoint has no table {quoted(unknown)}", "Correct --module.")
    origin: Json = {"tables": {}, "position_weights": {}, "floats": {}, "packed": {}, "paths": {}}

    def key_at(*path: str) -> str:
        origin["paths"][".".join(path)] = path
        return ".".join(path)

    for table in tables:
        identity = table["identity"]
        own_path, _, name = table["name"].rpartition(".")
        path = modules.get(table["name"], own_path or modules.get("", _DLRM_TABLES))
        module = f"{path}." if path else ""
        buffers = _BUFFERS.get(identity["managed_collision"], [])
        wrapper = "_embedding_module." if buffers else ""
        weight = module + wrapper + native.field_key(name, identity, "weight")
        fields = {"weight": key_at("model", weight)}
        for state in OPTIMIZERS[identity["optimizer"]].state:
            fields[state] = key_at("optim", "state", weight, f"{name}.{state}")
        prefix = f"{module}{native.COLLISION_MODULES}{name}."
        for buffer in buffers:
            key_at("model", prefix + buffer)
        origin["tables"][table["name"]] = {
            "fields": fields,
            "collision_prefix": f"model.{prefix}",
            "buffers": buffers,
            "addressing": {},
            "mch_step": None,
            "residents": 0,
        }
        for ours, feature in _position_weights(saved, table).items():
            theirs = key_at("model", module + native.POSITION_WEIGHTS + feature)
            if any(each["key"] == theirs for each in origin["position_weights"].values()):
                raise BridgeError(
                    f"two tables have position weights for {quoted(feature)}, but a module has one",
                    "Put them in different modules with --module TABLE=PATH.",
                )
            origin["position_weights"][ours] = {"key": theirs, "length": None}
    for key in saved.manifest["tensors"]:
        if key.endswith(".sum"):
            origin["floats"][key] = key_at("optim", "state", key.removesuffix(".sum"), "sum")
        elif not key.startswith("shardsim."):
            origin["floats"][key] = key_at("model", key)
    return origin


def origin_in_model(saved: native.NativeCheckpoint, tables: list[ScenarioTable]) -> Json:
    """As `origin_for`, with the scenario's modules and only the statistics that it keeps."""
    origin = origin_for(saved, {t.name: t.collection for t in tables if t.collection})
    for table in tables:
        collision, entry = table.collision or {}, origin["tables"][table.name]
        if collision.get("kind") == "mch":
            kept = residents.STATISTICS[plain_name(collision.get("eviction_policy", "lfu"))]
        else:
            expires = plain_name(collision.get("eviction_policy", "none")) != "none"
            kept = [residents.EXPIRIES] if expires else []
        unused = {residents.COUNTS, residents.TIMES, residents.EXPIRIES} - set(kept)
        entry["buffers"] = [each for each in entry["buffers"] if each not in unused]
    return origin


def _position_weights(saved: native.NativeCheckpoint, table: Json) -> dict[str, str]:
    """The table's features by their keys in our checkpoint."""
    features = table["identity"].get("feature_processor", "").partition(" for ")[2]
    found = {}
    for key in saved.keys(saved.first_file):
        feature = key.removeprefix(native.POSITION_WEIGHTS).removesuffix(f"@{table['name']}")
        if key.startswith(native.POSITION_WEIGHTS) and f" {feature} " in f" {features} ":
            found[key] = feature
    return found
