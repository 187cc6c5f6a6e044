"""One lookup in a sharded collection: its bags, and what the whole tables would make of them."""

import functools
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from shardsim.protocol import Json
from shardsim.torch.buffers import Tensor
from shardsim.torch.values.coverage import NotComparable
from shardsim.torch.values.exchange import Exchange

ROUNDING = 2.0**-24
SMALLEST = 2.0**-126
MEAN_EPSILON = 1e-6  # TorchRec adds it to whatever it divides a row-wise mean by.

Block = tuple[Tensor, int, Tensor]  # Ids in order, a shard's first column, and their rows in it.


class Wire(NamedTuple):
    """How far a quantised collective may move a number: by a share of it, and by an amount."""

    share: float = 0.0
    amount: float = 0.0


_ROUNDINGS = {"FP32": Wire(), "FP16": Wire(2.0**-11, 2.0**-24), "BF16": Wire(2.0**-8, SMALLEST)}


def wire_of(module: Any, way: str, rounding_count: int) -> Wire:
    """`way` is "forward" or "backward". The coarsest of the module's codecs counts."""
    codecs = [getattr(each, way) for each in module._qcomm_codecs_registry.values()]
    wires = [Wire()]
    for codec in (each for each in codecs if type(each).__name__ != "NoOpQuantizedCommCodec"):
        if (name := getattr(codec._comm_precision, "name", "")) not in _ROUNDINGS:
            raise NotComparable(f"its collectives are quantised to {name}")
        wires.append(_ROUNDINGS[name])
    return Wire(*(max(each) * rounding_count for each in zip(*wires, strict=True)))


class Bags(NamedTuple):
    """A rank's bags of one feature. All but `lengths` have an element for each id."""

    lengths: Tensor
    ids: Tensor
    weights: Tensor  # In double precision. In the end they hold a mean's division too.
    slack: Tensor  # How far a weight may be off beyond its roundings, as a share of it.

    def sums(self, values: Tensor) -> Tensor:
        totals = values.new_zeros(len(self.lengths), *values.shape[1:])
        return totals.index_add_(0, torch.repeat_interleave(self.lengths), values)

    def positions(self) -> Tensor:
        starts = self.lengths.cumsum(0) - self.lengths
        return torch.arange(len(self.ids)) - starts.repeat_interleave(self.lengths)

    def select(self, chosen: Tensor) -> "Bags":
        lengths, starts = self.lengths[chosen], (self.lengths.cumsum(0) - self.lengths)[chosen]
        shifts = (starts - (lengths.cumsum(0) - lengths)).repeat_interleave(lengths)
        places = torch.arange(len(shifts)) + shifts
        return Bags(lengths, self.ids[places], self.weights[places], self.slack[places])

    def divided(self, divisors: Tensor, errors: Tensor) -> "Bags":
        """Each bag's divisor may be off by its error. A bag whose divisor is 0 has no weight."""
        divisors = divisors.where(divisors != 0, torch.inf).repeat_interleave(self.lengths)
        errors = errors.repeat_interleave(self.lengths)
        slack = errors / (divisors.abs() - errors)
        return self._replace(weights=self.weights / divisors, slack=slack)


def bags_by_table(features: Any, configs: list[Any], is_weighted: bool) -> dict[str, Json]:
    """Copies, by table and then by the output's key. A variable batch gets a bag per sample."""
    if type(features).__name__ != "KeyedJaggedTensor":
        raise NotComparable("its input is no KeyedJaggedTensor")
    keys, ids = features.keys(), features.values().long().clone()
    lengths = features.lengths().long().clone().split(features.stride_per_key())
    counts = [int(each.sum()) for each in lengths]
    weights = features.weights_or_none() if is_weighted else None
    weights = torch.ones(len(ids)) if weights is None else weights.detach()
    if sum(counts) != len(ids) or weights.shape != ids.shape or len(set(keys)) < len(keys):
        raise NotComparable("its input repeats a key, or has lengths that do not fit its ids")
    columns = (ids, weights.to(torch.float64, copy=True), torch.zeros(len(ids)).double())
    parts = zip(lengths, *(each.split(counts) for each in columns), strict=True)
    bags = dict(zip(keys, map(Bags._make, parts), strict=True))
    if features.variable_stride_per_key() and (inverse := features.inverse_indices_or_none()):
        bags = {k: bags[k].select(at.long()) for k, at in zip(*inverse, strict=True) if k in bags}
    uses = Counter(name for config in configs for name in config.feature_names)
    if uses.keys() - bags.keys():
        raise NotComparable("its input lacks a feature")
    return {
        c.name: {f if uses[f] == 1 else f"{f}@{c.name}": bags[f] for f in c.feature_names}
        for c in configs
    }


def expected_output(
    bags: Bags, blocks: list[Block], width: int, is_pooled: bool, wire: Wire
) -> tuple[Tensor, Tensor]:
    """In double precision, with the most by which fp32 may differ. An unknown row is infinite."""
    vectors = torch.full((len(bags.ids), width), torch.inf, dtype=torch.float64)
    for held, column, rows in blocks:
        is_held = torch.isin(bags.ids, held)
        found = rows[torch.searchsorted(held, bags.ids[is_held])].double()
        vectors[is_held, column : column + rows.shape[1]] = found
    if not is_pooled:
        return vectors, vectors.abs() * wire.share + wire.amount
    terms = vectors * bags.weights[:, None]
    # In any order, n terms take n - 1 roundings, and a weight and a mean up to four more.
    shares = (bags.lengths + 3).repeat_interleave(bags.lengths) * ROUNDING + bags.slack
    errors = terms.abs() * (shares[:, None] + wire.share) + SMALLEST + wire.amount
    return bags.sums(terms), bags.sums(errors)


@dataclass
class Lookup(Exchange):
    is_pooled: bool
    bags: dict[str, dict[str, Bags]]  # This rank's, by table and then by the output's key.
    is_variable: bool
    has_weights: bool  # The batch has, whether or not the collection takes them.
    place: Json = field(default_factory=dict)
    replicated: dict[str, Block] = field(default_factory=dict)  # Of each data-parallel table.
    has_rows: bool = False  # They have been read, and not yet compared.
    # Under managed collision: the features that came to this rank, and its own ids as they were.
    arrived: Any = None
    raw_ids: dict[str, Tensor] = field(default_factory=dict)

    def ids_of(self, table: str) -> Tensor:
        return torch.cat([each.ids for each in self.bags[table].values()])

    @functools.cached_property
    def all_ids(self) -> dict[str, Tensor]:
        """By table: the distinct ids of every rank, in order."""
        published = self.gather("ids")
        return {name: torch.cat([each[name] for each in published]).unique() for name in self.bags}
