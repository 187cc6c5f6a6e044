"""Reads and writes shardsim's checkpoint format 1."""

import json
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from shardsim.errors import BridgeError, damaged, quoted
from shardsim.libraries import require
from shardsim.protocol import Json

Array: TypeAlias = Any

POSITION_WEIGHTS = "_feature_processors.position_weights."
COLLISION_MODULES = "_managed_collision_collection._managed_collision_modules."
_MANIFEST = "manifest.json"
_KIND = "shardsim checkpoint"
_BLOCK_BYTES = 1 << 18
_DTYPES = {"I64": "<i8", "F32": "<f4", "F16": "<f2"}  # Widest first, which aligns them all.
_SHARD_FILE = re.compile(r"shardsim-save\d+-rank\d+-part\d+\.safetensors")


def _checksum(data: bytes) -> str:
    return str(require("xxhash", "converting a checkpoint").xxh3_64_hexdigest(data))


def _manifest_checksum(manifest: Json) -> str:
    text = json.dumps(manifest, ensure_ascii=False, separators=(",", ":"), sort_keys=True)
    return _checksum(text.encode())


def _file_record(path: Path) -> Json:
    with path.open("rb") as file:
        blocks = iter(lambda: file.read(_BLOCK_BYTES), b"")
        return {"checksums": "".join(map(_checksum, blocks)), "size": file.tell()}


def file_name(rank: int, part: int) -> str:
    return f"shardsim-save1-rank{rank}-part{part}.safetensors"


def module_key(name: str, identity: dict[str, str]) -> str:
    if identity["pooling"] == "none":
        return f"embeddings.{name}"
    wrapper = "_embedding_bag_collection." if "feature_processor" in identity else ""
    return f"{wrapper}embedding_bags.{name}"


def field_key(name: str, identity: dict[str, str], field: str) -> str:
    """`field` is `weight`, or something of the optimizer's."""
    weight = f"{module_key(name, identity)}.weight"
    return weight if field == "weight" else f"state.{weight}.{name}.{field}"


@dataclass(frozen=True)
class Shard:
    top: int
    height: int
    left: int
    width: int
    row_shard: int
    block: int


def grid_of(table: Json) -> list[Shard]:
    """In the order of a manifest's `files`."""
    return [
        Shard(top, bottom - top, left, right - left, row_shard, block)
        for block, (left, right) in enumerate(pairwise(table["column_offsets"]))
        for row_shard, (top, bottom) in enumerate(pairwise(table["row_offsets"]))
    ]


@dataclass
class Pending:
    """A tensor whose values are made only when it is written, so that one is held at a time."""

    dtype: str
    shape: list[int]
    make: Callable[[], Array]


def ready(dtype: str, values: Array) -> Pending:
    return Pending(dtype, list(np.shape(values)), lambda: values)


def safetensors_header(tensors: dict[str, tuple[str, list[int], int]]) -> bytes:
    """For tensors that follow it in this order. Each has a dtype, a shape and an element size."""
    header: Json = {"__metadata__": {"format": "pt"}}
    offset = 0
    for key, (dtype, shape, item_bytes) in tensors.items():
        end = offset + math.prod(shape) * item_bytes
        header[key] = {"dtype": dtype, "shape": shape, "data_offsets": [offset, end]}
        offset = end
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def write_tensors(path: Path, tensors: dict[str, Pending]) -> Json:
    """Writes a safetensors file, and returns its record for the manifest."""
    ordered = sorted(tensors.items(), key=lambda item: list(_DTYPES).index(item[1].dtype))
    layout = {key: (t.dtype, t.shape, np.dtype(_DTYPES[t.dtype]).itemsize) for key, t in ordered}
    with path.open("xb") as file:
        file.write(safetensors_header(layout))
        for key, tensor in ordered:
            values = np.asarray(tensor.make(), _DTYPES[tensor.dtype], order="C")
            assert list(values.shape) == tensor.shape, f"{key} is {values.shape}"
            file.write(values.reshape(-1).data)
            del values
    return _file_record(path)


def write_manifest(directory: Path, contents: Json) -> None:
    manifest = {"kind": _KIND, "format": 1} | contents
    manifest["checksum"] = _manifest_checksum(manifest)
    (directory / _MANIFEST).write_text(json.dumps(manifest, indent=1) + "\n")


class NativeCheckpoint:
    """Checks every file against the manifest, and then reads a tensor at a time."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self.manifest = self._read_manifest()
        self._headers = {name: self._read_header(name) for name in self.manifest["files"]}
        self.first_file = min(self._headers)

    def keys(self, file: str) -> list[str]:
        return list(self._headers[file])

    def has(self, file: str, key: str) -> bool:
        return key in self._headers[file]

    def read(self, file: str, key: str) -> Array:
        if not self.has(file, key):
            raise damaged(self._directory / file, f"it has no {quoted(key)}")
        dtype, shape, offset = self._headers[file][key]
        values = np.fromfile(self._directory / file, dtype, math.prod(shape), offset=offset)
        return values.reshape(shape)

    def _read_manifest(self) -> Json:
        path = self._directory / _MANIFEST
        if not path.is_file():
            theirs = any(self._directory.glob("*.metadata"))
            raise BridgeError(
                f"{quoted(self._directory)} is no shardsim checkpoint: it has no {_MANIFEST}",
                "It is TorchRec's already." if theirs else "Give a directory that a save wrote.",
            )
        try:
            manifest = json.loads(path.read_bytes())
        except (ValueError, RecursionError):
            raise damaged(path, "it is not JSON") from None
        if not isinstance(manifest, dict) or manifest.get("kind") != _KIND:
            raise damaged(path, "it is not the manifest of a shardsim checkpoint")
        if manifest.get("format") != 1:
            raise BridgeError(f"{quoted(path)} is not of format 1", "Use a newer shardsim.")
        if manifest.pop("checksum", None) != _manifest_checksum(manifest):
            raise damaged(path, "it does not match its checksum")
        if not manifest.get("files") or not all(map(_SHARD_FILE.fullmatch, manifest["files"])):
            raise damaged(path, "it names no files, or one that is not a shard")
        return manifest

    def _read_header(self, name: str) -> dict[str, tuple[str, list[int], int]]:
        path = self._directory / name
        if not path.is_file():
            raise damaged(path, "it is missing")
        saved, found = self.manifest["files"][name], _file_record(path)
        if found["size"] != saved["size"]:
            raise damaged(path, f"it has {found['size']} bytes, and was saved with {saved['size']}")
        if found["checksums"] != saved["checksums"]:
            raise damaged(path, "it was altered: it does not match its checksums")
        with path.open("rb") as file:
            size = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(size))
        return {
            key: (_DTYPES[entry["dtype"]], entry["shape"], 8 + size + entry["data_offsets"][0])
            for key, entry in header.items()
            if key != "__metadata__"
        }
