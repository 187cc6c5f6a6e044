"""Writes the model's part of a one-rank checkpoint as a safetensors file, under its own keys."""

from itertools import takewhile
from operator import eq
from pathlib import Path

from shardsim.bridge.dcp_format import DcpReader
from shardsim.bridge.native_format import safetensors_header
from shardsim.errors import BridgeError, quoted
from shardsim.protocol import Json

_DTYPES = {
    "float64": "F64",
    "float32": "F32",
    "float16": "F16",
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "complex64": "C64",
    "bool": "BOOL",
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
}
_EXTRA_STATE = "_extra_state"
_LOAD_THE_FOLDER = "Write a folder with --world 1 --out DIR, and load that with dcp.load."


def write_serving_file(source: Path, weights: list[str], out: Path) -> Json:
    """`weights` are the tables' keys in `source`.

    Returns the number of `tensors`, and what was saved beside the model and is `left_out`.
    """
    saved = DcpReader(source)
    paths = {key: tuple(map(str, saved.paths[key])) for key in saved.entries}
    # The model's state dict is the one that has the tables, wherever it was nested.
    model, *others = sorted({paths[key][:-1] for key in weights})
    if others:
        raise BridgeError(
            f"a serving file holds one state dict, but the tables are in {quoted('.'.join(model))} "
            f"and {quoted('.'.join(others[0]))}",
            _LOAD_THE_FOLDER,
        )
    own_keys, left_out = {}, set()
    for key, path in paths.items():
        depth = len(list(takewhile(bool, map(eq, path[:-1], model))))
        is_within, name = depth == len(model), path[depth]
        is_tensor_of_model = path[:-1] == model and saved.is_tensor(key)
        if is_tensor_of_model and saved.dtype(key) in _DTYPES:
            own_keys[key] = name
        elif is_tensor_of_model or (is_within and name.endswith(_EXTRA_STATE)):
            raise BridgeError(f"a safetensors file cannot hold {quoted(key)}", _LOAD_THE_FOLDER)
        else:
            left_out.add(".".join(path[: depth + 1]))
    _write(saved, own_keys, out)
    return {"tensors": len(own_keys), "left_out": sorted(left_out), "warnings": []}


def _write(saved: DcpReader, own_keys: dict[str, str], out: Path) -> None:
    # Widest first, which aligns them all.
    keys = sorted(own_keys, key=lambda key: -saved.item_size(key))
    layout = {
        own_keys[key]: (_DTYPES[saved.dtype(key)], saved.shape(key), saved.item_size(key))
        for key in keys
    }
    with out.open("xb") as file:
        file.write(safetensors_header(layout))
        for key in keys:
            file.write(saved.read_bytes(key))
