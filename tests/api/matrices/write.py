"""Writes the files beside it with the real NumPy and safetensors, which it needs.

They were written by NumPy 2.4.6 and safetensors 0.8.0.
"""

from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

FOLDER = Path(__file__).parent
# Every value is exact in each of the types, bf16 too.
MATRIX = (np.arange(7 * 8).reshape(7, 8) - 20) / 4

for name, array in {
    "f2": MATRIX.astype("<f2"),
    "f4": MATRIX.astype("<f4"),
    "f8": MATRIX,
    "f2_big_endian": MATRIX.astype(">f2"),
    "f4_big_endian": MATRIX.astype(">f4"),
    "f4_fortran": np.asfortranarray(MATRIX, "<f4"),
    "f8_big_endian_fortran": np.asfortranarray(MATRIX, ">f8"),
    "integers": MATRIX.astype("<i2"),
    "records": np.zeros((1, 1), [("a", "<f4")]),
    "vector": MATRIX[0].astype("<f4"),
}.items():
    np.save(FOLDER / f"{name}.npy", array)
for major in (2, 3):
    with (FOLDER / f"version{major}.npy").open("wb") as file:
        np.lib.format.write_array(file, MATRIX.astype("<f4"), version=(major, 0))
np.savez(FOLDER / "archive.npz", MATRIX[:1, :1])

safetensors.numpy.save_file(
    {
        "f2": MATRIX.astype("<f2"),
        "f4": MATRIX.astype("<f4"),
        "f8": MATRIX,
        "mask": MATRIX > 0,
        "empty": np.zeros((0, 3), "<i4"),
        "scalar": np.array(1, "<f4"),
    },
    FOLDER / "several.safetensors",
    metadata={"format": "np"},
)
# NumPy has no bf16, which is the upper half of an fp32.
upper = (MATRIX.astype("<f4").view("<u4") >> 16).astype("<u2")
spec = safetensors.TensorSpec(
    dtype="bfloat16", shape=upper.shape, data_ptr=upper.ctypes.data, data_len=upper.nbytes
)
safetensors.serialize_file({"weight": spec}, FOLDER / "bf16.safetensors")
