"""reference-update for TorchRec's tables, under the optimizer that the script configured.

Each rank publishes the gradient of its outputs, before TorchRec's all-to-all sends it on. A shard's
holder adds up each row's gradient in double precision, and reads a fused row on both sides of the
kernel's backward pass. The oracle judges them in sim/shardsim/checks/reference_update.cpp. Any
other table must get that gradient, and have a torch optimizer.
"""

import contextlib
import hashlib
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from shardsim.protocol import Json
from shardsim.torch import buffers, faults, frames, link
from shardsim.torch.buffers import Tensor
from shardsim.torch.gpu import devices
from shardsim.torch.patches import Original, around, when_imported
from shardsim.torch.values import gradients, untrained
from shardsim.torch.values.coverage import Coverage, NotComparable
from shardsim.torch.values.lookups import ROUNDING, SMALLEST, Lookup, wire_of
from shardsim.traits import LATE_MEAN_TYPES, OPTIMIZERS

_MOST_WEIGHTS = 1 << 14  # That are compared in one update of one shard.
_FUSED_KERNELS = ("fused", "fused_uvm", "fused_uvm_caching")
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


def divisor_of_gradients(group: Any) -> int:
    """TorchRec divides a sharded table's gradient, as DDP averages others, unless told not to."""
    divides = sys.modules["torchrec.distributed.comm_ops"].get_gradient_division()
    return int(group.size()) if divides else 1


class Updates:
    """Those of one collection."""

    def __init__(self, coverage: Coverage, module: Any, given: Json) -> None:
        """`given` has the arguments with which the sharded `module` was made."""
        self._coverage, self._module, self._place = coverage, module, frames.here()
        # A gradient is rounded as it is sent, and as it is divided or scaled.
        self._wire = wire_of(module, "backward", 4)
        self._plans, self._fused_params = (
            module.module_sharding_plan,
            given.get("fused_params") or {},
        )
        self._prefix = "embedding_bags" if hasattr(module, "embedding_bags") else "embeddings"
        parameters = {
            name: getattr(given["module"], self._prefix)[name].weight for name in self._plans
        }
        self._frozen = {name for name, each in parameters.items() if not each.requires_grad}
        # TorchRec has by now put the optimizer's class and its `lr` into FBGEMM's terms.
        own = {name: getattr(p, "_optimizer_kwargs", [{}])[0] for name, p in parameters.items()}
        self._settings = {name: self._fused_params | each for name, each in own.items()}
        self._has_own_optimizer = {name: bool(each) for name, each in own.items()}
        # A sharder's other settings may be meant only for the tables that use its optimizer.
        self._meant = {name: dict(each or self._fused_params) for name, each in own.items()}
        # The checksums of tables with no optimizer, as of the first gradient.
        self._untrained: dict[str, int | None] | None = None
        self._dense_counts: dict[str, int] = {}  # By table: the elements of gradients compared.
        link.process.at_end.append(self._finish)

    def _parameter(self, name: str) -> Tensor:
        return getattr(self._module, self._prefix)[name].weight

    def _unheld_checksums(self) -> dict[str, int | None]:
        dense = [name for name, plan in self._plans.items() if plan.compute_kernel == "dense"]
        return {
            name: buffers.checksum(each)
            for name, each in zip(dense, map(self._parameter, dense), strict=True)
            if each.requires_grad and each.numel() and not untrained.is_optimized(each)
        }

    def _finish(self) -> None:
        if self._untrained is None:
            if self._coverage.verified:
                self._coverage.gaps["updates"] = "no lookup that was compared got a gradient"
            return
        with buffers.unobserved():
            now = self._unheld_checksums()
        for name, count in self._dense_counts.items():
            if count and name not in now:
                link.process.counts["reference-update"] += count
                self._coverage.verified.add("unfused updates")
        for name in (name for name in now if now[name] == self._untrained.get(name)):
            is_replicated = self._plans[name].sharding_type == "data_parallel"
            kind = "data-parallel" if is_replicated else "unfused"
            message = f'never trained the {kind} table "{name}", which got gradients. '
            remedy = "Give its weight to a torch optimizer after sharding."
            if self._settings[name].keys() & {"optimizer", "learning_rate"} and (
                is_replicated or self._has_own_optimizer[name]
            ):
                message += (
                    "TorchRec ignores a sharder's fused_params for such a table, and an optimizer "
                    f"in backward that was applied before sharding. {remedy}"
                )
                link.find("reference-update", message, place=self._place)
            else:
                link.find("", message + remedy, place=self._place, warning="never-trained")

    @contextlib.contextmanager
    def watching_kernels(self, lookup: Lookup) -> Iterator[None]:
        _running.append((self, lookup))
        try:
            yield
        finally:
            _running.pop()

    def watch_gradient(self, lookup: Lookup, values: Tensor, columns: dict[str, slice]) -> None:
        """`columns` has each key's part of `values`."""

        def publish(gradient: Tensor | None) -> None:
            with self._coverage.attempt("updates"):
                if self._untrained is None:
                    self._untrained = self._unheld_checksums()
                for bags in lookup.bags.values():
                    for key in bags.keys() & columns.keys():
                        value = () if gradient is None else (bags[key], gradient[:, columns[key]])
                        lookup.publish(_gradient_name(key), value)

        if values.grad_fn is not None:
            gradients.on_output_gradient(values, publish)

    def look_up(self, lookup: Lookup, kernel: Any, forward: Callable[[], Tensor]) -> Tensor:
        kind = self._plans[kernel.config.embedding_tables[0].name].compute_kernel
        graph = gradients.Graph((), lambda *given: self._compare_dense(lookup, kernel, *given))
        output = forward()
        if output.grad_fn is None:
            return output
        with self._coverage.attempt("updates"):
            if kind == "dense":
                graph.add_output(output)
                return output
            if kind not in _FUSED_KERNELS:
                raise NotComparable(f"the {kind} kernel is not modelled")
            node = output.grad_fn
            while "Lookup" not in node.name():
                node = node.next_functions[0][0]
            self._watch_fused(lookup, kernel, node)
        return output

    def _watch_fused(self, lookup: Lookup, kernel: Any, node: Any) -> None:
        first_rate, held_rate = self._rate(kernel), kernel.emb_module.get_learning_rate()
        reports: list[Callable[[], None]] = []

        def before(received: object) -> None:
            with self._coverage.attempt("updates"):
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
                    with self._coverage.attempt("updates"):
                        tensors = [weights[index], *state]
                        reports.append(self._read_shard(lookup, kernel, index, tensors, held_rate))

        def after(*given: object) -> None:
            while reports:
                with self._coverage.attempt("updates"):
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
        if devices.is_asked_for() and (decay or max_norm or has_empty_shard):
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
        total, size, slack = torch.zeros(3, len(rows), columns.stop - columns.start).double()
        counts = torch.zeros(len(rows), dtype=torch.int64)
        is_replicated = name in lookup.replicated  # DDP averages its gradient afterwards.
        for key in lookup.bags[name]:
            # Each sequence has a tensor of its own, which gets no gradient if nothing uses it.
            members = [lookup.group.rank()] if is_replicated else None
            parts = lookup.gather(_gradient_name(key), not lookup.is_pooled, members)
            if not all(parts):
                raise NotComparable("an output was changed in place, or backward kept its graph")
            for bags, gradient in parts:
                is_held = torch.isin(bags.ids, rows)
                at = torch.searchsorted(rows, bags.ids[is_held])
                chosen = (
                    torch.repeat_interleave(bags.lengths)[is_held] if lookup.is_pooled else is_held
                )
                terms = gradient[:, columns][chosen].double() * bags.weights[is_held, None]
                total.index_add_(0, at, terms)
                size.index_add_(0, at, terms.abs())
                shares = bags.slack[is_held, None] + self._wire.share
                amounts = bags.weights[is_held, None].abs().clamp(min=1) * self._wire.amount
                slack.index_add_(0, at, terms.abs() * shares + amounts * lookup.group.size())
                counts += torch.bincount(at, minlength=len(rows))
        divisor = 1 if is_replicated else divisor_of_gradients(lookup.group)
        # A term is rounded once for its weight, twice for a mean, and four times for the divisor.
        roundings = counts[:, None] + 7
        error = (size * roundings * ROUNDING + slack) / divisor + SMALLEST * roundings * (size > 0)
        return [total / divisor - error, total / divisor + error]

    def _sample(self, lookup: Lookup, table: Any, shape: Any) -> tuple[Tensor, Tensor, int, slice]:
        """Local rows that were looked up and that were not, the first row, and the columns."""
        name, (height, width) = table.name, shape
        is_replicated = name in lookup.replicated
        first, column = (0, 0) if is_replicated else table.local_metadata.shard_offsets
        touched = lookup.ids_of(name).unique() if is_replicated else lookup.all_ids[name]
        if ((touched < 0) | (touched >= table.num_embeddings)).any():
            raise NotComparable("an id is beyond its table")
        if self._is_undivided(table) and devices.is_asked_for():
            raise NotComparable("only a GPU's kernel divides a weighted mean's gradient")
        touched = touched[(touched >= first) & (touched < first + height)] - first
        most = max(_MOST_WEIGHTS // width, 2)
        if height > most:
            self._coverage.gaps["updates of rows beyond a sample"] = ""
        rows, others = touched[_evenly_spaced(len(touched), most)], _evenly_spaced(height, most)
        return rows, others[~torch.isin(others, touched)], first, slice(column, column + width)

    def _is_undivided(self, table: Any) -> bool:
        """Whether the kernel itself takes a weighted mean."""
        is_late = self._plans[table.name].sharding_type in LATE_MEAN_TYPES
        return bool(table.is_weighted and table.pooling.name == "MEAN" and not is_late)

    def _compare_dense(self, lookup: Lookup, kernel: Any, source: Tensor, gradient: Any) -> None:
        with self._coverage.attempt("updates"):
            whole = kernel.emb_module.weights
            if gradient is None or source.data_ptr() != whole.data_ptr():
                return
            if whole.dtype != torch.float32:
                raise NotComparable(f"a table that is not fused is {buffers.name_of(whole.dtype)}")
            shards = kernel.emb_module.split_embedding_weights()
            for table, shard in zip(kernel.config.embedding_tables, shards, strict=True):
                rows, others, first, columns = self._sample(lookup, table, shard.shape)
                rows = torch.cat([rows, others]).sort().values
                start = shard.storage_offset() - whole.storage_offset()
                own = gradient[start : start + shard.numel()].view(shard.shape)[rows]
                low, high = self._gradient(lookup, table.name, rows + first, columns)
                is_known = high.abs() < torch.finfo(torch.float32).max
                count = int((is_known & ((low > 0) | (high < 0))).sum())
                self._dense_counts[table.name] = self._dense_counts.get(table.name, 0) + count
                if len(wrong := (is_known & ~((low <= own) & (own <= high))).nonzero()):
                    at = row, column = tuple(wrong[0].tolist())
                    problem = (
                        f"gave row {rows[row] + first}, column {columns.start + column} of table "
                        f'"{table.name}" a gradient of {own[at]:.9g} after lookup {lookup.number}, '
                        f"where the unsharded module gives {(low[at] + high[at]) / 2:.9g}."
                        + faults.note(
                            "weighted-mean-gradient-undivided" * self._is_undivided(table)
                        )
                    )
                    link.find("reference-update", problem, place=lookup.place)

    def _read_shard(
        self, lookup: Lookup, kernel: Any, index: int, tensors: list[Tensor], held_rate: float
    ) -> Callable[[], None]:
        """Returns what reports the update, once it is made. `tensors` are weights and state."""
        table = kernel.config.embedding_tables[index]
        name, weights = table.name, tensors[0]
        if weights.dtype not in (torch.float32, torch.float16):
            raise NotComparable(f"a table is {buffers.name_of(weights.dtype)}")
        optimizer = self._optimizer(kernel, name)
        rows, others, first, columns = self._sample(lookup, table, weights.shape)
        is_frozen = name in self._frozen

        def read(places: Tensor) -> Tensor:
            return torch.column_stack([each[places].double() for each in tensors])

        def changed(places: Tensor, old: Tensor) -> list[int]:
            now = read(places)[:, : old.shape[1]]
            differs = (now.view(torch.int64) != old.view(torch.int64)).any(1)
            return list((places[differs] + first).tolist())

        old_rows, old_others = read(rows), read(others)
        subject = f'table "{name}" after lookup {lookup.number}'
        known = faults.note(self._fault(kernel, table, optimizer))

        def find(problem: str) -> None:
            link.find("reference-update", problem, place=lookup.place)

        is_default = _as_float32(optimizer["learning_rate"]) == _as_float32(_DEFAULT_RATE)
        if is_default and "learning_rate" not in self._settings[name] and not is_frozen:
            problem = (
                f'trained the fused table "{name}" at FBGEMM\'s default rate of {_DEFAULT_RATE}. A '
                "torch optimizer does not train it; set a rate with apply_optimizer_in_backward."
            )
            link.find("", problem, place=lookup.place, warning="default-rate")

        def report() -> None:
            if stray := changed(others, old_others):
                find(f"changed row {stray[0]} of {subject}, though no rank looked it up.{known}")
            if is_frozen:
                if changed(rows, old_rows[:, : weights.shape[1]]):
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
                bounds = self._gradient(lookup, name, rows + first, columns)
                path = lookup.path(f"update-{id(kernel)}-{index}", lookup.group.rank())
                path.write_bytes(torch.cat([*bounds, old_rows, read(rows)], 1).numpy().data)
                update = {
                    "subject": subject,
                    "optimizer": optimizer,
                    "rows": (rows + first).tolist(),
                    "first_column": columns.start,
                    "width": weights.shape[1],
                    "is_fp16": weights.dtype == torch.float16,
                    "path": str(path),
                    "remedy": _remedy(optimizer, held_rate) or known.strip(),
                }
                link.process.claims.append({"update": update, "place": lookup.place})
                if changed(rows, old_rows) and read(rows).isfinite().any():
                    self._coverage.verified.add("fused updates")

        return report

    def _fault(self, kernel: Any, table: Any, optimizer: Json) -> str:
        """The known one that this table is open to, if there is one."""
        if self._is_undivided(table):
            return "weighted-mean-gradient-undivided"
        if any(each.local_rows == 0 for each in kernel.config.embedding_tables):
            return "empty-shard-misplaces-next-update"
        return "rowwise-adagrad-drops-weight-decay" if optimizer["weight_decay"] else ""


def _as_float32(number: float) -> float:
    return float(torch.tensor(number, dtype=torch.float32))


def _remedy(optimizer: Json, held_rate: float) -> str:
    if held_rate != _as_float32(rate := optimizer["learning_rate"]):
        return (
            f"At the lookup, the kernel's rate was {held_rate:.7g} and its optimizer's {rate:.7g}. "
            "A new rate reaches the kernel only in that optimizer's step() or zero_grad(), so call "
            "model.fused_optimizer.zero_grad() right after the scheduler's step."
        )
    return "On the CPU, FBGEMM ignores max_norm." if optimizer["max_norm"] else ""


def _forward(original: Original, kernel: Any, /, *args: Any, **kwargs: Any) -> Tensor:
    if not _running:
        return original(kernel, *args, **kwargs)
    updates, lookup = _running[-1]
    return updates.look_up(lookup, kernel, lambda: original(kernel, *args, **kwargs))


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
