"""What a TorchRec checkpoint has beyond ours, kept as the caller's tensors that `reshard` copies.

Those are F32, so anything else is packed: each float holds 16 of its bits, exactly.
"""

import json

import numpy as np

from shardsim.bridge.native_format import Array
from shardsim.protocol import Json

# The packed JSON that says which key everything had, and what the packed entries were.
ORIGIN = "torchrec.origin"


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
