"""TorchRec's keys for a checkpoint that did not come from it.

They are those of `{"model": model.state_dict(), "optim": optimizer.state_dict()}`.
"""

from shardsim.bridge import native_format as native
from shardsim.bridge import residents
from shardsim.bridge.errors import BridgeError, quoted
from shardsim.bridge.scenario_file import STATE_IS_PER_ROW, ScenarioTable, plain_name
from shardsim.protocol import Json

_DLRM_TABLES = "sparse_arch.embedding_bag_collection"
# A manifest does not have the eviction policy, and a loader passes over what it does not need.
_BUFFERS = {
    "none": [],
    "mch": [
        *(residents.IDS, residents.ROWS, residents.COUNTS, residents.TIMES),
        *(residents.STEPS, residents.SEGMENTS),
    ],
    "mpzch": [residents.IDENTITIES, residents.EXPIRIES, residents.BUCKET_COUNT],
}


def origin_for(saved: native.NativeCheckpoint, modules: dict[str, str]) -> Json:
    """In the shape that checkpoint_import leaves under carried.ORIGIN."""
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
        for state in STATE_IS_PER_ROW[identity["optimizer"]]:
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
    """The same with the scenario's modules, and only the statistics that its policies keep."""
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
