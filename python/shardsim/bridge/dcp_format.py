"""Reads and writes torch.distributed.checkpoint's folders a chunk at a time, in one process.

Its own loader and saver want every tensor of a rank at once, and a process for each rank.
"""

import io
import json
import math
import pickle
import re
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint import filesystem, metadata

from shardsim.bridge.native_format import Array
from shardsim.errors import BridgeError, UnavailableError, damaged, quoted
from shardsim.libraries import too_old
from shardsim.protocol import Json

_INDEX = ".metadata"
# With use_collectives=False, each rank writes an index of its own chunks instead.
_RANK_INDEX = "__{}.metadata"
_INDEX_CLASSES = {
    "torch.distributed.checkpoint.metadata": """Metadata MetadataIndex StorageMeta TensorProperties
        TensorStorageMetadata BytesStorageMetadata ChunkStorageMetadata _MEM_FORMAT_ENCODING""",
    "torch.distributed.checkpoint.filesystem": "_StorageInfo",
    "torch.serialization": "_get_layout",
    "torch": "Size",
    "pathlib": "PosixPath",
    "pathlib._local": "PosixPath",
    "collections": "OrderedDict",
}


class _IndexUnpickler(pickle.Unpickler):
    """A pickle can run any code, so this one may name only what an index is made of."""

    def find_class(self, module: str, name: str) -> Any:
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if not is_dtype and name not in _INDEX_CLASSES.get(module, "").split():
            raise pickle.UnpicklingError(f"it names {module}.{name}, which no index has")
        return super().find_class(module, name)


class _Window(io.RawIOBase):
    """A part of a file, as a file."""

    def __init__(self, file: io.BufferedReader, start: int, length: int) -> None:
        self._file = file
        self._start = start
        self._length = length
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + [0, self._position, self._length][whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        self._file.seek(self._start + self._position)
        room = max(0, self._length - self._position)
        count = self._file.readinto(memoryview(buffer).cast("B")[:room])
        self._position += count
        return count


def _index_files(directory: Path) -> list[Path]:
    if (directory / _INDEX).is_file():
        return [directory / _INDEX]
    if any(directory.glob(_RANK_INDEX.format("*"))):
        ranks = [re.match(r"__(\d+)[_.]", path.name) for path in directory.iterdir()]
        count = max((int(rank[1]) for rank in ranks if rank), default=0) + 1
        return [directory / _RANK_INDEX.format(rank) for rank in range(count)]
    if (directory / "manifest.json").is_file():
        remedy = "It is shardsim's already."
    elif any(directory.glob("*.safetensors")):
        remedy = "It is in Hugging Face's layout. Load it, and save it with dcp's FileSystemWriter."
    else:
        remedy = "Give the folder that dcp.save wrote."
    raise BridgeError(f"cannot read {quoted(directory)}: it has no {_INDEX}", remedy)


class DcpReader:
    def __init__(self, directory: Path) -> None:
        if cause := too_old("torch"):
            raise UnavailableError(
                f"{cause}: before that, a crafted checkpoint can run code in torch.load",
                "Convert it in a Python with a newer torch. TorchRec is not needed there.",
            )
        self._directory = directory
        self.entries: Json = {}
        # Where each flat key stood in the nested dictionary that was saved.
        self.paths: Json = {}
        # Several for a chunk that several ranks saved under their own indexes.
        self._places: dict[Any, list[Any]] = {}
        self._indexes = _index_files(directory)
        for path in self._indexes:
            self._add_index(path)
        files = {str(place.relative_path) for each in self._places.values() for place in each}
        ranks = [int(found[1]) for name in files if (found := re.match(r"__(\d+)_", name))]
        self.world_size = max(ranks, default=0) + 1
        for key in filter(self.is_tensor, self.entries):
            volume = sum(math.prod(chunk.sizes) for chunk in self.entries[key].chunks)
            if volume != math.prod(self.shape(key)):
                raise damaged(self._indexes[0], f"the chunks of {quoted(key)} do not tile it")

    def _add_index(self, path: Path) -> None:
        if not path.is_file():
            raise damaged(path, "it is missing")
        try:
            index = _IndexUnpickler(io.BytesIO(path.read_bytes())).load()
            entries, places = dict(index.state_dict_metadata), dict(index.storage_data)
            files = {str(place.relative_path) for place in places.values()}
        except Exception as error:  # Unpickling bad bytes can raise nearly anything.
            raise damaged(path, f"it is not a checkpoint's index: {error}") from None
        if any(Path(name).is_absolute() or ".." in Path(name).parts for name in files):
            raise damaged(path, "it names a file outside its folder")
        self.paths |= index.planner_data if isinstance(index.planner_data, dict) else {}
        for chunk, place in places.items():
            self._places.setdefault(chunk, []).append(place)
        for key, entry in entries.items():
            known = self.entries.setdefault(key, entry)
            if getattr(known, "size", None) != getattr(entry, "size", None):
                raise _differs_by_rank(key)
            if known is not entry and self.is_tensor(key):
                chunks = self.entries[key].chunks
                chunks += [chunk for chunk in entry.chunks if chunk not in chunks]

    def is_tensor(self, key: str) -> bool:
        return isinstance(self.entries[key], metadata.TensorStorageMetadata)

    def shape(self, key: str) -> list[int]:
        return list(self.entries[key].size) if self.is_tensor(key) else []

    def dtype(self, key: str) -> str:
        if not self.is_tensor(key):
            return "bytes"
        return str(self.entries[key].properties.dtype).removeprefix("torch.")

    def item_size(self, key: str) -> int:
        return int(self.entries[key].properties.dtype.itemsize)

    def cuts(self, key: str, axis: int) -> list[int]:
        """Where its chunks begin along `axis`, and where the last ends."""
        entry = self.entries[key]
        starts = {chunk.offsets[axis] for chunk in entry.chunks if math.prod(chunk.sizes)}
        return sorted(starts | {0, entry.size[axis]})

    def read(self, key: str, offsets: Sequence[int], sizes: Sequence[int]) -> Array:
        return self._assemble(key, offsets, sizes).numpy()

    def read_whole(self, key: str) -> Array:
        return self.read(key, [0] * len(self.shape(key)), self.shape(key))

    def read_bytes(self, key: str) -> bytes:
        """A tensor's elements, or an object as it was serialised. No object is unpickled."""
        if self.is_tensor(key):
            tensor = self._assemble(key, [0] * len(self.shape(key)), self.shape(key))
            return _bytes_of(tensor)
        copies = set()
        for path, place in self._locate(key, None):
            with path.open("rb") as file:
                view = _Window(file, place.offset, place.length)
                if zipfile.is_zipfile(view):
                    _verify(path, key, view)
                file.seek(place.offset)
                copies.add(file.read(place.length))
        if len(copies) > 1:
            raise _differs_by_rank(key)
        return copies.pop()

    def _assemble(self, key: str, offsets: Sequence[int], sizes: Sequence[int]) -> Any:
        entry = self.entries[key]
        for chunk in entry.chunks:
            if (list(chunk.offsets), list(chunk.sizes)) == (list(offsets), list(sizes)):
                return self._load(key, chunk)
        result = torch.empty(list(sizes), dtype=entry.properties.dtype)
        covered = 0
        for chunk in entry.chunks:
            axes = zip(offsets, sizes, chunk.offsets, chunk.sizes, strict=True)
            spans = [(max(a, b), min(a + m, b + n), a, b) for a, m, b, n in axes]
            if all(begin < end for begin, end, _, _ in spans):
                there = tuple(slice(begin - b, end - b) for begin, end, _, b in spans)
                here = tuple(slice(begin - a, end - a) for begin, end, a, _ in spans)
                result[here] = self._load(key, chunk)[there]
                covered += result[here].numel()
        if covered != result.numel():
            raise damaged(self._indexes[0], f"the chunks of {quoted(key)} do not tile it")
        return result

    def _locate(self, key: str, offsets: Any) -> Iterator[tuple[Path, Any]]:
        places = self._places.get(metadata.MetadataIndex(key, offsets))
        if places is None:
            raise damaged(self._indexes[0], f"it has no place for {quoted(key)}")
        for place in places:
            path = self._directory / place.relative_path
            if getattr(place, "transform_descriptors", None):
                raise BridgeError(
                    f"{quoted(path)} was saved through {place.transform_descriptors}",
                    "Save it again without stream extensions.",
                )
            if not path.is_file():
                raise damaged(path, "it is missing")
            if path.stat().st_size < place.offset + place.length:
                raise damaged(path, "it is truncated")
            yield path, place

    def _load(self, key: str, chunk: Any) -> Any:
        dtype = self.entries[key].properties.dtype
        copies = (_load_copy(*at, key, chunk, dtype) for at in self._locate(key, chunk.offsets))
        tensor = next(copies)
        if any(_bytes_of(copy) != _bytes_of(tensor) for copy in copies):
            raise _differs_by_rank(key)
        return tensor


def _differs_by_rank(key: str) -> BridgeError:
    return BridgeError(
        f"the ranks saved different values of {quoted(key)}, and only one can be carried",
        "Save with use_collectives=True, which keeps one rank's, or under a key for each rank.",
    )


def _bytes_of(tensor: Any) -> bytes:
    return bytes(tensor.contiguous().reshape(-1).view(torch.uint8).numpy())


def _load_copy(path: Path, place: Any, key: str, chunk: Any, dtype: Any) -> Any:
    with path.open("rb") as file:
        file.seek(place.offset + 8)
        if file.read(1) == b"{":
            return _load_safetensor(path, file, place.offset, key, chunk, dtype)
        view = _Window(file, place.offset, place.length)
        _verify(path, key, view)
        try:
            view.seek(0)
            tensor = torch.load(view, map_location="cpu", weights_only=True).detach()
        except (RuntimeError, pickle.UnpicklingError, AttributeError) as error:
            raise damaged(path, f"{quoted(key)} is not a tensor: {error}") from None
    if tensor.shape != chunk.sizes or tensor.dtype != dtype:
        raise damaged(path, f"{quoted(key)} has another shape or type than the index says")
    return tensor


def _load_safetensor(path: Path, file: Any, start: int, key: str, chunk: Any, dtype: Any) -> Any:
    """All of a file's tensors are one safetensors document at `start`, after its objects."""
    file.seek(start)
    header_size = int.from_bytes(file.read(8), "little")
    try:
        header = json.loads(file.read(min(header_size, path.stat().st_size)))
        begin, end = map(int, header[key]["data_offsets"])
        shape = header[key]["shape"]
        offsets = json.loads(header["__metadata__"]["DCP_SHARDING_INFO"])[key]["saved_offsets"]
    except (ValueError, LookupError, TypeError, RecursionError):
        raise damaged(path, f"its safetensors header does not describe {quoted(key)}") from None
    if offsets != list(chunk.offsets):
        raise BridgeError(
            f"{quoted(path)} lacks the chunk of {quoted(key)} at {list(chunk.offsets)}: in the "
            "safetensors format, torch keeps only the last of a rank's shards of a tensor",
            "Save it again in the default format.",
        )
    if shape != list(chunk.sizes) or begin < 0 or end - begin != math.prod(shape) * dtype.itemsize:
        raise damaged(path, f"{quoted(key)} has another shape or type than the index says")
    data = torch.empty(end - begin, dtype=torch.uint8)
    file.seek(start + 8 + header_size + begin)
    if file.readinto(data.numpy()) != len(data):
        raise damaged(path, "it is truncated")
    return data.view(dtype).reshape(shape) if len(data) else torch.empty(shape, dtype=dtype)


def _verify(path: Path, key: str, view: Any) -> None:
    """torch.load does not look at the CRCs that torch.save writes, unless told not to write any."""
    try:
        with zipfile.ZipFile(view) as archive:
            intact = not any(each.CRC for each in archive.infolist()) or archive.testzip() is None
    except (zipfile.BadZipFile, ValueError, EOFError, RuntimeError, OSError):
        intact = False
    if not intact:
        raise damaged(path, f"it was altered: {quoted(key)} does not match its checksum")


class DcpWriter:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._entries: Json = {}
        self._places: dict[Any, Any] = {}

    def add_chunk(
        self, key: str, values: Array, shape: Sequence[int], offsets: Sequence[int], file: int = 0
    ) -> None:
        tensor = torch.as_tensor(values)
        properties = metadata.TensorProperties(dtype=tensor.dtype)
        if key not in self._entries:
            self._entries[key] = metadata.TensorStorageMetadata(properties, torch.Size(shape), [])
        chunks = self._entries[key].chunks
        chunks.append(metadata.ChunkStorageMetadata(torch.Size(offsets), tensor.shape))
        self._append(metadata.MetadataIndex(key, offsets, len(chunks) - 1), tensor, file)

    def add_whole(self, key: str, values: Array) -> None:
        self.add_chunk(key, values, values.shape, [0] * len(values.shape))

    def add_bytes(self, key: str, data: bytes, dtype: str, shape: list[int]) -> None:
        """The reverse of DcpReader.read_bytes."""
        if dtype == "bytes":
            self._entries[key] = metadata.BytesStorageMetadata()
            self._append(metadata.MetadataIndex(key), data, 0)
        elif data:
            tensor = torch.frombuffer(bytearray(data), dtype=getattr(torch, dtype))
            self.add_whole(key, tensor.reshape(shape))
        else:
            self.add_whole(key, torch.empty(shape, dtype=getattr(torch, dtype)))

    def finish(self, paths: Json) -> None:
        index = metadata.Metadata(
            self._entries,
            planner_data={key: tuple(paths.get(key, [key])) for key in self._entries},
            storage_data=self._places,
        )
        index.version = getattr(filesystem, "CURRENT_DCP_VERSION", None)
        (self._directory / _INDEX).write_bytes(pickle.dumps(index))

    def _append(self, index: Any, data: Any, number: int) -> None:
        name = f"__{number}_0.distcp"
        with (self._directory / name).open("ab") as file:
            offset = file.tell()
            if isinstance(data, bytes):
                file.write(data)
            else:
                torch.save(data, file)
            self._places[index] = filesystem._StorageInfo(name, offset, file.tell() - offset)
