"""reference-update for TorchRec's fused tables, under the optimizer that the script configured.

Each rank publishes the gradient of its outputs, before TorchRec's all-to-all sends it on. A shard's
holder adds up each row's gradient in double precision, and reads the row on both sides of the
kernel's backward pass. The oracle judges them in sim/shardsim/checks/reference_update.cpp.
"""

import contextlib
import hashlib
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from shardsim.protocol import Json
from shardsim.torch import buffers, cuda, link
from shardsim.torch.buffers import Tensor
from shardsim.torch.lookups import MEAN_EPSILON, ROUNDING, SMALLEST, Gap, Lookup, NotComparable
from shardsim.torch.patches import Original, around, when_imported
from shardsim.traits import OPTIMIZERS

_MOST_WEIGHTS = 1 << 14  # That are compared in one update of one shard.
_KERNELS = ("BatchedFusedEmbeddingBag", "BatchedFusedEmbedding")
_MODELLED = {each.fused_type: name for name, each in OPTIMIZERS.items() if not each.needs_cuda}
_UNMODELLED_SETTINGS = (
    "gradient_clipping ar_alpha ensemble_mode emainplace_mode counter_based_regularization "
    "cowclip_regularization global_weight_decay optimizer_state_dtypes"
).split()
_DEFAULT_RATE = 0.01
_IGNORED = {
    "weight_decay": "Only row-wise Adagrad applies it, and only with a weight_decay_mode.",
    "max_norm": "Only row-wise Adagrad applies it.",
    "max_gradient": "It needs gradient_clipping=True.",
    "momentum": "The fused SGD has none.",
}

# By FBGEMM's module: what the script has set on it, past TorchRec's optimizer.
_direct_settings: weakref.WeakKeyDictionary[Any, Json] = weakref.WeakKeyDictionary()
_running: list[tuple["Updates", Lookup]] = []
_scaled_passes: set[int] = set()  # The backward passes that began at a GradScaler's loss.


def _evenly_spaced(count: int, most: int) -> Tensor:
    """Places in a list, with its first and its last."""
    return torch.linspace(0, count - 1, min(count, most), dtype=torch.float64).round().long()


def _gradient_name(key: str) -> str:
    return "gradient-" + hashlib.sha256(key.encode()).hexdigest()[:16]


def _keeps_graph() -> bool:
    """One lookup may then go backward several times, which its files cannot tell apart."""
    return bool(torch._C._autograd._get_current_graph_task_keep_graph())


class Updates:
    """Those of one collection."""

    def __init__(self, configs: list[Any], parameters: Json, fused_params: Json) -> None:
        """`parameters` has the unsharded weight of each fused table."""
        self.gap, self.is_sampled = Gap(), False
        self._fused = {config.name: config for config in configs if config.name in parameters}
        self._frozen = {name for name, each in parameters.items() if not each.requires_grad}
        # TorchRec has by now put the optimizer's class and its `lr` into FBGEMM's terms.
        own = {name: getattr(p, "_optimizer_kwargs", [{}])[0] for name, p in parameters.items()}
        self._settings = {name: fused_params | each for name, each in own.items()}
        # A sharder's other settings may be meant only for the tables that use its optimizer.
        self._meant = {name: dict(each or fused_params) for name, each in own.items()}

    @contextlib.contextmanager
    def watching_kernels(self, lookup: Lookup) -> Iterator[None]:
        _running.append((self, lookup))
        try:
            yield
        finally:
            _running.pop()

    def watch_gradient(self, lookup: Lookup, values: Tensor, columns: dict[str, slice]) -> None:
        """`columns` has each key's part of `values`. A node's hook runs after the script's own."""
        alias, version, is_view = values.detach(), values._version, values._is_view()
        number = values.output_nr

        def publish(gradients: tuple[Tensor | None, ...]) -> None:
            # Writing into a view leads the later part of its gradient round this node.
            is_whole = not (_keeps_graph() or (is_view and alias._version != version))
            with buffers.unobserved():
                given = gradients[number]
                gradient = (torch.zeros_like(alias) if given is None else given).detach().float()
                for table, bags in lookup.bags.items():
                    for key in bags.keys() & columns.keys() if table in self._fused else ():
                        value = (*bags[key], gradient[:, columns[key]]) if is_whole else ()
                        lookup.publish(_gradient_name(key), value)

        values.grad_fn.register_prehook(publish)

    def watch_kernel(self, lookup: Lookup, kernel: Any, node: Any) -> None:
        first_rate, held_rate = self._rate(kernel), kernel.emb_module.get_learning_rate()
        reports: list[Callable[[], None]] = []

        def before(gradients: object) -> None:
            with self.gap.attempt():
                if _keeps_graph():
                    raise NotComparable("a backward pass retained its graph")
                if torch._C._current_graph_task_id() in _scaled_passes:
                    # The script may divide the gradient again at any point on its way here.
                    problem = (
                        "trained a fused table from a GradScaler's loss. unscale_() never reaches "
                        "it, so the step is too large by the scale, unless a hook divides by that."
                    )
                    link.find("", problem, place=lookup.place, warning="loss-scaled")
                    raise NotComparable("a GradScaler scaled the loss")
                if self._rate(kernel) != first_rate:
                    raise NotComparable("the rate changed between a lookup and its backward pass")
                weights = kernel.emb_module.split_embedding_weights()
                states = kernel.emb_module.split_optimizer_states() or [()] * len(weights)
                for index, state in enumerate(states):
                    with self.gap.attempt():
                        tensors = [weights[index], *state]
                        reports.append(self._read_shard(lookup, kernel, index, tensors, held_rate))

        def after(*gradients: object) -> None:
            while reports:
                with self.gap.attempt():
                    reports.pop(0)()

        node.register_prehook(before)
        node.register_hook(after)

    def _rate(self, kernel: Any) -> float:
        configured = kernel.fused_optimizer.param_groups[0]["lr"]
        return float(_direct_settings.get(kernel.emb_module, {}).get("lr", configured))

    def _optimizer(self, kernel: Any, name: str) -> Json:
        """As the script configured it, with FBGEMM's defaults."""
        settings = self._settings[name] | _direct_settings.get(kernel.emb_module, {})
        kind = getattr(settings.get("optimizer"), "name", "EXACT_SGD")
        mode = getattr(settings.get("weight_decay_mode"), "name", "NONE").lower()
        if kind not in _MODELLED or mode not in ("none", "l2", "decouple"):
            raise NotComparable("its optimizer is not modelled")
        if keys := [key for key in _UNMODELLED_SETTINGS if settings.get(key)]:
            raise NotComparable(f"{keys[0]} is not modelled")
        traits = OPTIMIZERS[_MODELLED[kind]]
        decays = traits.has_decay_mode and mode != "none"
        decay = float(settings.get("weight_decay", 0)) if decays else 0.0
        max_norm = float(settings.get("max_norm", 0)) if traits.has_max_norm else 0.0
        has_empty_shard = any(each.local_rows == 0 for each in kernel.config.embedding_tables)
        if cuda.is_asked_for() and (decay or max_norm or has_empty_shard):
            raise NotComparable("only a GPU's kernel takes weight decay, max_norm or empty shards")
        taken = {
            "weight_decay": decays,
            "max_norm": traits.has_max_norm,
            "max_gradient": False,
            "momentum": bool(traits.state),  # It is a setting of torch's SGD, and of no Adagrad.
        }
        return {
            "type": _MODELLED[kind],
            "learning_rate": self._rate(kernel),
            "eps": float(settings.get("eps", 1e-8)),
            "weight_decay": decay,
            "weight_decay_mode": mode,
            "max_norm": max_norm,
            "dropped": [key for key in taken if self._meant[name].get(key) and not taken[key]],
        }

    def _gradient(self, lookup: Lookup, name: str, rows: Tensor, columns: slice) -> list[Tensor]:
        """The least and the greatest sum that fp32 can give, for each of these global rows."""
        config, width = self._fused[name], columns.stop - columns.start
        total, size, slack = torch.zeros(3, len(rows), width, dtype=torch.float64)
        counts = torch.zeros(len(rows), dtype=torch.int64)
        for key in lookup.bags[name]:
            # Each sequence has a tensor of its own, which gets no gradient if nothing uses it.
            parts = lookup.gather(_gradient_name(key), is_optional=not lookup.is_pooled)
            if not all(parts):
                raise NotComparable("an output was changed in place, or its graph was retained")
            for lengths, ids, weights, gradient in parts:
                is_held = torch.isin(ids, rows)
                at = torch.searchsorted(rows, ids[is_held])
                vectors = torch.repeat_interleave(lengths) if lookup.is_pooled else None
                chosen = is_held if vectors is None else vectors[is_held]
                terms = gradient[:, columns][chosen].double() * weights[is_held, None]
                if lookup.is_pooled and config.pooling.name == "MEAN":
                    terms /= lengths[chosen, None]
                    slack.index_add_(0, at, terms.abs() * MEAN_EPSILON / lengths[chosen, None])
                total.index_add_(0, at, terms)
                size.index_add_(0, at, terms.abs())
                counts += torch.bincount(at, minlength=len(rows))
        divides = sys.modules["torchrec.distributed.comm_ops"].get_gradient_division()
        divisor = lookup.group.size() if divides else 1
        # A term is rounded once for its weight, twice for a mean, and four times for the divisor.
        roundings = counts[:, None] + 7
        error = (size * roundings * ROUNDING + slack) / divisor + SMALLEST * roundings * (size > 0)
        return [total / divisor - error, total / divisor + error]

    def _read_shard(
        self, lookup: Lookup, kernel: Any, index: int, tensors: list[Tensor], held_rate: float
    ) -> Callable[[], None]:
        """Returns what reports the update, once it is made. `tensors` are weights and state."""
        table = kernel.config.embedding_tables[index]
        name, weights = table.name, tensors[0]
        if weights.dtype != torch.float32:
            raise NotComparable(f"a table is {buffers.name_of(weights.dtype)}")
        optimizer = self._optimizer(kernel, name)
        (first, column), (height, width) = table.local_metadata.shard_offsets, weights.shape
        touched = lookup.all_ids[name]
        if ((touched < 0) | (touched >= table.num_embeddings)).any():
            raise NotComparable("an id is beyond its table")
        touched = touched[(touched >= first) & (touched < first + height)] - first
        most = max(_MOST_WEIGHTS // width, 2)
        self.is_sampled |= height > most
        rows, others = touched[_evenly_spaced(len(touched), most)], _evenly_spaced(height, most)
        others = others[~torch.isin(others, touched)]

        def read(places: Tensor) -> Tensor:
            return torch.column_stack([each[places] for each in tensors]).double()

        def changed(places: Tensor, old: Tensor) -> list[int]:
            differs = (read(places).view(torch.int64) != old.view(torch.int64)).any(1)
            return list((places[differs] + first).tolist())

        old_rows, old_others = read(rows), read(others)
        subject = f'table "{name}" after lookup {lookup.number}'

        def find(problem: str) -> None:
            link.find("reference-update", problem, place=lookup.place)

        is_default = _as_float32(optimizer["learning_rate"]) == _as_float32(_DEFAULT_RATE)
        if is_default and "learning_rate" not in self._settings[name] and name not in self._frozen:
            problem = (
                f'trained the fused table "{name}" at FBGEMM\'s default rate of {_DEFAULT_RATE}. A '
                "torch optimizer does not train it; set a rate with apply_optimizer_in_backward."
            )
            link.find("", problem, place=lookup.place, warning="default-rate")

        def report() -> None:
            if stray := changed(others, old_others):
                find(f"changed row {stray[0]} of {subject}, though no rank looked it up.")
            if name in self._frozen:
                if changed(rows, old_rows):
                    find(
                        f'trained the frozen table "{name}". A fused kernel ignores requires_grad; '
                        "give the table an optimizer in backward with a rate of 0."
                    )
            elif len(rows) and optimizer["dropped"]:
                key = optimizer["dropped"][0]
                find(
                    f'trained table "{name}" without its {key} of {self._meant[name][key]}, as it '
                    f"would on GPUs too. {_IGNORED[key]}"
                )
            elif len(rows):
                # On one rank, the gradient may be published only after the rows were read.
                bounds = self._gradient(lookup, name, rows + first, slice(column, column + width))
                path = lookup.path(f"update-{id(kernel)}-{index}", lookup.group.rank())
                path.write_bytes(torch.cat([*bounds, old_rows, read(rows)], 1).numpy().data)
                update = {
                    "subject": subject,
                    "optimizer": optimizer,
                    "rows": (rows + first).tolist(),
                    "first_column": column,
                    "width": width,
                    "path": str(path),
                    "remedy": _remedy(optimizer, held_rate),
                }
                link.process.claims.append({"update": update, "place": lookup.place})

        return report


def _as_float32(number: float) -> float:
    return float(torch.tensor(number, dtype=torch.float32))


def _remedy(optimizer: Json, held_rate: float) -> str:
    if held_rate != _as_float32(rate := optimizer["learning_rate"]):
        return (
            f"At the lookup, the kernel's rate was {held_rate:.7g} and its optimizer's {rate:.7g}. "
            "A new rate reaches the kernel only in that optimizer's step() or zero_grad(), so call "
            "model.fused_optimizer.zero_grad() right after the scheduler's step."
        )
    if optimizer["weight_decay"] or optimizer["max_norm"]:
        return (
            "On the CPU, FBGEMM ignores max_norm, and the weight decay of a table with one feature."
        )
    return ""


def _forward(original: Original, kernel: Any, /, *args: Any, **kwargs: Any) -> Tensor:
    output = original(kernel, *args, **kwargs)
    if _running and type(kernel).__name__ in _KERNELS:
        updates, lookup = _running[-1]
        node = output.grad_fn
        while node is not None and "Lookup" not in node.name():
            node = node.next_functions[0][0] if node.next_functions else None
        if node is not None:
            updates.watch_kernel(lookup, kernel, node)
        elif output.requires_grad:
            updates.gap.reason = "this FBGEMM's backward pass was not recognised"
    return output


def _set_learning_rate(original: Original, fbgemm: Any, /, lr: float) -> None:
    original(fbgemm, lr)
    settings = _direct_settings.setdefault(fbgemm, {})
    settings["lr"] = lr
    if sys._getframe(2).f_globals.get("__name__", "").startswith("torchrec."):
        del settings["lr"]


def _update_hyper_parameters(original: Original, fbgemm: Any, /, params_dict: Json) -> None:
    original(fbgemm, params_dict)
    _direct_settings.setdefault(fbgemm, {}).update(params_dict)


def _scale(original: Original, scaler: Any, /, outputs: Any) -> Any:
    scaled = original(scaler, outputs)
    for loss in buffers.tensors_in(scaled) if scaler.is_enabled() else ():
        if loss.requires_grad and scaler.get_scale() != 1:
            loss.register_hook(lambda _: _scaled_passes.add(torch._C._current_graph_task_id()))
    return scaled


def _watch_kernels(module: Any) -> None:
    around(torch.amp.GradScaler, "scale", _scale)
    around(module.BaseBatchedEmbeddingBag, "forward", _forward)
    around(module.BaseBatchedEmbedding, "forward", _forward)
    fbgemm = module.SplitTableBatchedEmbeddingBagsCodegen
    around(fbgemm, "set_learning_rate", _set_learning_rate)
    around(fbgemm, "update_hyper_parameters", _update_hyper_parameters)


def install() -> None:
    when_imported("torchrec.distributed.batched_embedding_kernel", _watch_kernels)
