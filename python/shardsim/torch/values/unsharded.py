"""A sharded module's unsharded self, and how far apart two right results of a module can be."""

import copy
from dataclasses import dataclass
from typing import Any

import torch

from shardsim.protocol import Json
from shardsim.torch import buffers
from shardsim.torch.buffers import Tensor
from shardsim.torch.values.coverage import NotComparable
from shardsim.torch.values.exchange import Exchange
from shardsim.torch.values.nests import Leaves

_MOST_ELEMENTS = 1 << 22  # Of a state that every rank puts together.
_COLLECTIONS = ("EmbeddingBagCollection", "EmbeddingCollection")

Settings = dict[tuple[str, str], Any]  # By a submodule's path and an attribute's name.
Piece = tuple[tuple[Any, ...], Tensor]  # An index into a whole tensor, and what a rank has there.


def _copy_of(module: Any) -> Any:
    """Its tensors are shared, and nothing that a sharder or the script would change in place."""
    result = object.__new__(type(module))
    for name, value in vars(module).items():
        vars(result)[name] = copy.copy(value) if isinstance(value, dict | list | set) else value
    for name, child in module._modules.items():
        result._modules[name] = None if child is None else _copy_of(child)
    return result


def _settings_of(module: Any) -> Settings:
    return {
        (path, name): value
        for path, each in module.named_modules()
        for name, value in vars(each).items()
        if isinstance(value, int | float | str) and not name.startswith("_")
    }


def _index_of(part: Tensor, whole: Tensor) -> tuple[Any, ...] | None:
    """Where a hand-made shard lies, told by its rows or columns, if those are all distinct."""
    axes = [i for i, (a, b) in enumerate(zip(part.shape, whole.shape, strict=False)) if a != b]
    if whole.is_meta or not whole.dim() or part.dim() != whole.dim() or len(axes) > 1:
        return None
    axis = axes[0] if axes else 0
    places = {buffers.bytes_of(each): at for at, each in enumerate(whole.unbind(axis))}
    found = [places.get(buffers.bytes_of(each)) for each in part.unbind(axis)]
    if None in found or len(places) < whole.shape[axis]:
        return None
    return (*[slice(None)] * axis, torch.tensor(found, dtype=torch.int64))


def _block(offsets: Any, tensor: Tensor) -> Piece:
    return tuple(slice(at, at + n) for at, n in zip(offsets, tensor.shape, strict=True)), tensor


class Unsharded:
    """Make it before the module is sharded, and then call `pair_with`."""

    def __init__(self, module: Any) -> None:
        self.module = _copy_of(module)
        self._indexes: Json = {}  # By key, for shards that are plain tensors.
        self.tensors = {
            key: each
            for key, each in self.module.state_dict(keep_vars=True).items()
            if isinstance(each, torch.Tensor)
        }
        self._is_large = sum(each.numel() for each in self.tensors.values()) > _MOST_ELEMENTS
        if self._is_large:
            self.forget_state()

    def forget_state(self) -> None:
        """Code that then reads it raises, where it would have read stale values."""
        self.tensors = {}
        for each in self.module.modules():
            for held in (each._parameters, each._buffers):
                held.update({k: v.detach().to("meta") for k, v in held.items() if v is not None})

    def pair_with(self, sharded: Any) -> None:
        self.sharded, self._first_settings = sharded, _settings_of(sharded)

    def locate_shards(self) -> None:
        """While they still have the values that they were given."""
        state = self.sharded.state_dict(keep_vars=True)
        for key, whole in self.tensors.items():
            part = state.get(key)
            if hasattr(part, "local_shards") or not buffers.has_values(part):
                continue
            is_same = not whole.is_meta and part.equal(whole)
            if not is_same and (index := _index_of(part, whole)) is not None:
                self._indexes[key] = index

    def pieces(self) -> dict[str, list[Piece]]:
        """What this rank holds now, by key. A replica has the empty index."""
        if self._is_large:
            raise NotComparable(f"it has over {_MOST_ELEMENTS:,} numbers")
        state = self.sharded.state_dict(keep_vars=True)
        if lacking := self.tensors.keys() - state.keys():
            raise NotComparable(f'its state_dict lacks "{min(lacking)}"')
        return {key: self._pieces_of(key, state[key]) for key in self.tensors}

    def _pieces_of(self, key: str, part: Any) -> list[Piece]:
        if hasattr(part, "local_shards"):
            return [
                _block(each.metadata.shard_offsets, each.tensor) for each in part.local_shards()
            ]
        if hasattr(part, "placements"):
            from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

            layout = (part.shape, part.device_mesh, part.placements)
            return [_block(compute_local_shape_and_global_offset(*layout)[1], part._local_tensor)]
        if key in self._indexes or part.shape == self.tensors[key].shape:
            return [(self._indexes.get(key, ()), part)]
        if part.numel():
            raise NotComparable(f'"{key}" is no ShardedTensor or DTensor, and its place is unknown')
        return []

    def changed_settings(self) -> Settings:
        """Such as the training mode, or a temperature that the script has set."""
        now = _settings_of(self.sharded)
        return {
            key: value
            for key, value in now.items()
            if value != self._first_settings.get(key) or key[1] == "training"
        }

    def load(self, call: Exchange, settings: Settings) -> None:
        """In a fork only. Ranks publish their pieces as the call's "state"."""
        modules = dict(self.module.named_modules())
        self.module.train(settings["", "training"])
        for (path, name), value in settings.items():
            if name in vars(modules.get(path, object)):
                setattr(modules[path], name, value)
        # Of replicas, this rank's own counts.
        published = call.gather("state", True) + call.gather("state", members=[call.group.rank()])
        loaded: dict[int, Tensor] = {}
        # FBGEMM pools a table of 16 bits in fp32.
        collections = (each for each in modules.values() if type(each).__name__ in _COLLECTIONS)
        tables = {id(p) for each in collections for p in each.parameters() if p.dim() == 2}
        for key, tensor in self.tensors.items():
            dtype = torch.float32 if id(tensor) in tables else tensor.dtype
            whole = torch.empty_like(tensor, device="cpu", dtype=dtype)
            is_known = torch.zeros(tensor.shape, dtype=torch.bool)
            for index, part in (piece for each in published for piece in each[key]):
                whole[index], is_known[index] = part.to(whole.dtype), True
            if not is_known.all():
                raise NotComparable(f'the shards of "{key}" did not all come, or do not cover it')
            is_parameter = isinstance(tensor, torch.nn.Parameter)
            loaded[id(tensor)] = (
                torch.nn.Parameter(whole, tensor.requires_grad) if is_parameter else whole
            )
        # A module may keep a parameter in an attribute or a dictionary of its own, too.
        holders = [vars(each) for each in modules.values()]
        holders += [each for held in holders for each in held.values() if isinstance(each, dict)]
        for held in (*holders, self.tensors):
            held.update({k: loaded[id(v)] for k, v in held.items() if id(v) in loaded})


class Noise:
    """Moves numbers by more than sums in another order would, to see how far results then move.

    A result may differ by as much as it moves under this noise and under its opposite. So the
    tolerance follows the model's own sensitivity, and needs no run in another precision.
    """

    def __init__(self, sign: int, dtypes: set[Any]) -> None:
        """The sign 0 moves nothing. `dtypes` are those that the module computes in."""
        if torch.is_autocast_enabled("cpu"):
            dtypes = dtypes | {torch.get_autocast_dtype("cpu")}
        floats = [each for each in dtypes if each.is_floating_point]
        self._size = sign * 4 * max(map(_rounding_room, floats), default=0.0)
        self._generator = torch.Generator().manual_seed(0)

    def added_to(self, tensor: Tensor) -> Tensor:
        if not self._size or not tensor.is_floating_point() or not buffers.has_values(tensor):
            return tensor.detach().clone()
        shares = torch.rand(tensor.shape, generator=self._generator, dtype=torch.float64)
        return (tensor.detach() * (1 + self._size * shares)).to(tensor.dtype)

    def shake(self, module: Any) -> None:
        for each in module.parameters() if self._size else ():
            if type(each) is torch.nn.Parameter and not each.is_meta:
                each.data = self.added_to(each)


def _rounding_room(dtype: Any) -> float:
    """As a share of a value. Sums of fewer bits are made in fp32, and rounded once."""
    if not dtype.is_floating_point:
        return 0.0
    return float(torch.finfo(dtype).eps) * (16 if dtype.itemsize >= 4 else 1)


def _largest(tensor: Tensor) -> float:
    return float(tensor.nan_to_num(0, 0, 0).abs().max()) if tensor.numel() else 0.0


@dataclass
class Expectation:
    """The reference's results, and those under noise."""

    values: Leaves
    moved: list[Leaves]

    def tolerance(self, path: str) -> float:
        value = self.values[path]
        others = [each[path] for each in self.moved if path in each]
        shifts = [_largest(x.double() - value.double()) for x in others if x.shape == value.shape]
        return max(shifts, default=0.0) + _largest(value.double()) * _rounding_room(value.dtype)

    def count(self) -> int:
        return sum(count_beyond(each, self.tolerance(path)) for path, each in self.values.items())

    def difference(self, actual: Leaves, gaps: list[str]) -> str:
        """It follows "got". Beneath the paths in `gaps`, nothing is known of the actual result."""
        for path in sorted(actual.keys() ^ self.values.keys()):
            if not path.startswith(tuple(gaps)):
                return f"{'an extra' if path in actual else 'no'} output{path}"
        for path, value in self.values.items():
            if path in actual and (text := mismatch(actual[path], value, self.tolerance(path))):
                return text.format(f"output{path}")
        return ""


def count_beyond(expected: Tensor, tolerance: float) -> int:
    """The numbers whose comparison would show an error of a tenth."""
    if not expected.is_floating_point():
        return 0
    return int((expected.isfinite() & (expected.abs() > 10 * tolerance)).sum())


def are_equal(one: Leaves, other: Leaves) -> bool:
    return one.keys() == other.keys() and all(
        each.shape == other[path].shape and each.nan_to_num().equal(other[path].nan_to_num())
        for path, each in one.items()
    )


def mismatch(actual: Tensor, expected: Tensor, tolerance: float) -> str:
    """With {} for what the tensor is."""
    if actual.shape != expected.shape:
        return f"{{}} of {list(actual.shape)}, where the unsharded one gives {list(expected.shape)}"
    is_close = (actual.double() - expected.double()).abs() <= tolerance
    if not (tolerance or expected.is_floating_point()):
        is_close = actual == expected  # A double cannot hold every id.
    if not len(wrong := (expected.isfinite() & ~is_close).nonzero()):
        return ""
    at = tuple(wrong[0].tolist())
    return (
        f"{actual[at].item():.9g} in {{}}{f' at {list(at)}' if at else ''}, where the unsharded "
        f"one gives {expected[at].item():.9g}, give or take {tolerance:.2g}"
    )
