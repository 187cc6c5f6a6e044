"""unsharded-parity for a sharded module whose meaning only its unsharded self knows.

Chosen calls are recorded as they happen: the state, the inputs, the outputs, and the gradients that
enter and leave. Later the rank runs the unsharded module on each. The last rank to do so adds
up all ranks' gradients of the parameters.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from shardsim.protocol import Json
from shardsim.torch import buffers, frames, link
from shardsim.torch.buffers import Tensor
from shardsim.torch.gpu import places
from shardsim.torch.patches import Original, around, when_imported
from shardsim.torch.values import coverage, exchange, gradients, nests, replicas, untrained, updates
from shardsim.torch.values.coverage import NotComparable
from shardsim.torch.values.exchange import Exchange
from shardsim.torch.values.forks import Fork
from shardsim.torch.values.unsharded import (
    Expectation,
    Noise,
    Unsharded,
    are_equal,
    count_beyond,
    mismatch,
)

_PART = "comparison with its unsharded self"
_CHANGED_BY_SHARDING = ("ManagedCollision", "Pool", "ITEP", "Fused")
_REPLICA_REMEDY = (
    "DistributedModelParallel averages the gradients only of the parameters that a module leaves "
    "out of sharded_parameter_names()."
)
_SUM_REMEDY = (
    " That is the sum over the ranks, where DDP and TorchRec take the mean. Divide it by the world "
    "size, or call set_gradient_division(False) if the sum is meant."
)

_watches: dict[int, "Watch"] = {}  # By the sharded module's id.
_running: list["Call | None"] = []


def is_custom(unsharded: Any, sharded: Any) -> bool:
    """The script has had a hand in it, or it has position weights, whose gradients count."""
    modules = [*unsharded.modules(), *sharded.modules()]
    packages = {type(each).__module__.partition(".")[0] for each in modules}
    return bool(packages - {"torch", "torchrec", "fbgemm_gpu"}) or hasattr(
        sharded, "_feature_processors"
    )


def _own_parameters(sharded: Any) -> dict[str, Tensor]:
    """Without those of TorchRec's collections in it, which stand for parts of their kernels."""
    tables = {
        id(each)
        for module in sharded.modules()
        if hasattr(module, "module_sharding_plan")
        for each in module.parameters()
    }
    named = sharded.named_parameters()
    return {
        name: each for name, each in named if buffers.has_values(each) and id(each) not in tables
    }


class Call(Exchange):
    """What one rank saw of one call."""

    def __init__(self, watch: "Watch", number: int, arguments: Any) -> None:
        super().__init__(watch.name, number, watch.group)
        self._unsharded, self._coverage = watch.unsharded, watch.coverage
        self.place, self.output = frames.here(), None
        self._inputs: dict[str, Tensor] = {}  # Those that take a gradient.
        self._arguments = nests.record(arguments, self._note_input)
        if nests.has_variable_batch(self._arguments):
            raise NotComparable("unsharded modules differ in whether they expand a variable batch")
        self._settings, self._random = self._unsharded.changed_settings(), torch.get_rng_state()
        self._autocast = torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")
        pieces = self._unsharded.pieces()
        self.publish("state", pieces)
        self._homes = {
            (part.data_ptr(), part.shape): (key, index)
            for key, parts in pieces.items()
            for index, part in parts
            if part.numel()
        }
        homes = [(self._home_of(each), each) for each in _own_parameters(watch.sharded).values()]
        self._is_trained = {home[0]: each.requires_grad for home, each in homes if home}
        self._whole = {key for key, parts in pieces.items() if parts and not parts[0][0]}
        self._has_grad_mode = torch.is_grad_enabled()
        self._graph = gradients.Graph(self._inputs.values(), self._note_leaving)
        self._entering: dict[str, Tensor] = {}  # The outputs' gradients.
        self._leaving: dict[str, Tensor] = {}  # The inputs'.
        self._shares: dict[str, list[Any]] = {}  # The parameters', each with its index.
        self._unseen: set[str] = set()
        self._detached: set[str] = set()
        self._gap = ""
        keys = sorted(self._whole & self._is_trained.keys())
        named = {f'"{key}" of {self._coverage.title}': pieces[key][0][1] for key in keys}
        replicas.claim_replicas(f"{watch.name} {number}", named, self.group, _REPLICA_REMEDY)

    def _home_of(self, tensor: Tensor) -> Any:
        return self._homes.get((tensor.data_ptr(), tensor.shape))

    def _note_input(self, path: str, tensor: Tensor) -> None:
        if tensor.requires_grad and not path.endswith(".weights"):
            self._inputs[path] = tensor

    def note_output(self, path: str, tensor: Tensor) -> None:
        def note(gradient: Tensor | None) -> None:
            if gradient is None:
                self._gap = "an output was changed in place, or backward kept its graph"
            else:
                self._entering[path] = gradient.clone()

        if tensor.grad_fn is not None:
            self._graph.add_output(tensor)
            gradients.on_gradient_from_outside(tensor, note)
        elif tensor.is_floating_point() and not tensor.requires_grad:
            self._detached.add(path)

    def _note_leaving(self, source: Tensor, gradient: Any) -> None:
        with self._coverage.attempt("gradients"):
            paths = [path for path, each in self._inputs.items() if each is source]
            if len(paths) > 1:
                self._gap = "one tensor is several of its inputs"
            if paths and gradient is None:
                self._gap = "that of an input could not be read"
            elif paths:
                self._leaving[paths[0]] = self._leaving.get(paths[0], 0) + gradient
            elif buffers.has_values(source) and (home := self._home_of(source)):
                if gradient is None:
                    self._unseen.add(home[0])  # The module may apply it in its own backward pass.
                else:
                    self._add_share(home, gradient.to_dense().clone())

    def _add_share(self, home: Any, gradient: Tensor) -> None:
        self._shares.setdefault(home[0], []).append((home[1], gradient))

    def look_up(self, kernel: Any, features: Any, forward: Callable[[], Tensor]) -> Tensor:
        """A kernel may keep its table's gradient to itself, so that is worked out here."""
        output = forward()
        if output.grad_fn is None:
            return output
        with self._coverage.attempt("gradients"):
            if getattr(getattr(kernel.emb_module, "optimizer_args", None), "gradient_clipping", 0):
                self._gap = "a kernel clips them"
            if features.variable_stride_per_key():
                self._gap = "its batch is variable"
                return output
            copy, is_pooled = nests.record(features), "Bag" in type(kernel).__name__
            note = functools.partial(self._note_kernel, kernel, copy, is_pooled)
            gradients.on_output_gradient(output, note)
        return output

    def _note_kernel(self, kernel: Any, features: Any, is_pooled: bool, gradient: Any) -> None:
        if gradient is None:
            self._gap = "a kernel's output was changed in place, or backward kept its graph"
            return
        with self._coverage.attempt("gradients"):
            counts, start = features.length_per_key(), 0
            weights = features.weights_or_none() if is_pooled else None
            weights = torch.ones(sum(counts)) if weights is None else weights
            lengths = features.lengths().long().view(len(counts), -1)
            bags = zip(lengths, features.values().split(counts), weights.split(counts), strict=True)
            shards = kernel.emb_module.split_embedding_weights()
            for table, shard in zip(kernel.config.embedding_tables, shards, strict=True):
                total = torch.zeros(shard.shape)
                for _ in table.feature_names:
                    sizes, ids, shares = next(bags)
                    if is_pooled:
                        vectors = gradient[:, start : start + shard.shape[1]]
                        if kernel.emb_module.pooling_mode.name == "MEAN":
                            vectors = vectors / sizes.clamp(min=1)[:, None]
                        vectors = vectors.repeat_interleave(sizes, 0) * shares[:, None]
                    else:
                        vectors = gradient[start : start + len(ids)]
                    start += shard.shape[1] if is_pooled else len(ids)
                    total.index_add_(0, ids.long(), vectors.float())
                if home := self._home_of(shard):
                    self._add_share(home, total)

    def _parts_of(self, convert: nests.Convert) -> nests.Leaves:
        """Tensors in the place of the output's, taken apart by key as it is."""
        return nests.leaves(nests.restored(self.output, convert))

    def _run_unsharded(self, sign: int) -> Json:
        module, tensors, sources = self._unsharded.module, self._unsharded.tensors, {}
        torch.set_grad_enabled(self._has_grad_mode)
        torch.set_autocast_enabled("cpu", self._autocast[0])
        torch.set_autocast_dtype("cpu", self._autocast[1])
        seen = [*nests.leaves(self.output).values(), *tensors.values()]
        noise = Noise(sign, {each.dtype for each in seen})
        noise.shake(module)
        for key, is_trained in self._is_trained.items():
            tensors[key].requires_grad_(is_trained)

        def restore(path: str, tensor: Tensor) -> Tensor:
            if path not in self._inputs:
                return noise.added_to(tensor)
            sources[path] = noise.added_to(tensor).requires_grad_()
            return sources[path].clone()

        args, kwargs = nests.restored(self._arguments, restore)
        torch.set_rng_state(self._random)
        with places.Mapper():
            output = module(*args, **kwargs)
        torch.set_autocast_enabled("cpu", False)
        attached = {path: each for path, each in nests.leaves(output).items() if each.requires_grad}
        sources |= {key: each for key, each in tensors.items() if each.requires_grad}
        seeds = self._parts_of(lambda path, each: self._entering.get(path, torch.zeros_like(each)))
        paths = [p for p in attached if p in seeds and seeds[p].shape == attached[p].shape]
        found: list[Tensor] = []
        if self._entering and paths:
            roots, given = [attached[p] for p in paths], [seeds[p] for p in paths]
            found = torch.autograd.grad(roots, [*sources.values()], given, materialize_grads=True)
        return {
            "outputs": nests.leaves(nests.record(output)),
            "orders": nests.orders_in(output),
            "is_random": not torch.get_rng_state().equal(self._random),
            "attached": [*attached],
            "gradients": {k: each.to_dense() for k, each in zip(sources, found, strict=False)},
        }

    def _compare(self) -> Json:
        """In a fork. The result has a "problem", a "gap", or this rank's "share" of gradients."""
        self._unsharded.load(self, self._settings)
        first, *moved = (Fork(self._run_unsharded).start(sign).result() for sign in (0, 1, -1))
        outputs, expected = (
            Expectation(first[part], [each[part] for each in moved])
            for part in ("outputs", "gradients")
        )
        actual = nests.leaves(self.output)
        seen = {path: each for path, each in outputs.values.items() if path in actual}
        result = {"orders": first["orders"], "count": Expectation(seen, outputs.moved).count()}
        if text := outputs.difference(actual, nests.gaps_in(self.output)):
            if first["is_random"]:
                return result | {"count": 0, "gap": "it draws other random numbers when sharded"}
            if not are_equal(
                outputs.values, Fork(self._run_unsharded).start(0).result()["outputs"]
            ):
                return result | {"count": 0, "gap": "it does not repeat itself"}
            return result | {"problem": f"got {text}"}
        cut = self._parts_of(lambda path, each: torch.full_like(each, path in self._detached))
        for path in (path for path in first["attached"] if path in cut and cut[path].any()):
            problem = f"got an output{path} that takes no gradient, where the unsharded one's does"
            return result | {"problem": problem}
        if self._gap or not expected.values:
            return result | {"gap": self._gap}
        for path in self._inputs:
            own = self._leaving.get(path, torch.zeros_like(expected.values[path]))
            if text := mismatch(own, expected.values[path], expected.tolerance(path)):
                return result | {"problem": "got " + text.format("the gradient of an input")}
        keys = expected.values.keys() - self._inputs.keys()
        return result | {"share": {k: (expected.values[k], expected.tolerance(k)) for k in keys}}

    def finish(self) -> list[list[str]]:
        """Returns the orders in which the unsharded module gives keys."""
        result: Json = {}
        if self._entering and not self._graph.has_distinct_outputs():
            self._gap = "one of its outputs is made from another, or is an input"
        fork = Fork(self._compare)  # Outside the attempt, where autograd is off.
        with self._coverage.attempt(_PART):
            result = fork.start().result()
        if problem := result.get("problem"):
            self._find(problem)
        if gap := result.get("gap"):
            self._coverage.gaps["gradients" if result["count"] else _PART] = gap
        if result.get("count"):
            link.process.counts["unsharded-parity"] += result["count"]
            self._coverage.verified.add("outputs")
        own = {
            "expected": result.get("share", None if self._entering else {}),
            "actual": self._shares,
            "whole": self._whole,
            "unseen": self._unseen,
            "trained": {key for key, is_trained in self._is_trained.items() if is_trained},
        }
        with self._coverage.attempt("gradients"):
            link.await_turn()  # So that the schedule decides which rank is the last.
            self.publish("gradients", own)
            if self.is_complete("gradients"):
                self._compare_totals(self.gather("gradients"))
        return list(result.get("orders", ()))

    def _compare_totals(self, ranks: list[Json]) -> None:
        """The reference is the gradient of the mean of the ranks' losses, as under DDP."""
        if any(each["expected"] is None for each in ranks):
            return
        world = len(ranks)
        for key in sorted({key for each in ranks for key in each["expected"]}):
            shares = [each["expected"][key] for each in ranks if key in each["expected"]]
            expected = sum(value.double() for value, _ in shares) / world
            tolerance = sum(tolerance for _, tolerance in shares) / world
            is_seen = any(key in each["actual"] or key in each["trained"] for each in ranks)
            if not is_seen or any(key in each["unseen"] for each in ranks):
                self._coverage.gaps["gradients"] = f'that of "{key}" never passes through autograd'
                continue
            actual, holders = torch.zeros_like(expected), torch.zeros_like(expected)
            for member, each in reversed([*enumerate(ranks)]):
                for index, gradient in each["actual"].get(key, ()):
                    actual[index] += gradient
                    holders[index] = member
            if all(key in each["whole"] for each in ranks):
                actual /= world
            is_sum = not mismatch(actual, expected * world, tolerance * world)
            if is_sum and updates.divisor_of_gradients(self.group) == 1:
                expected, tolerance = expected * world, tolerance * world
            for member, rank in enumerate(self.group.identity["members"]):
                if text := mismatch(actual.where(holders == member, expected), expected, tolerance):
                    problem = "got " + text.format(f'the gradient of "{key}"')
                    return self._find(problem, _SUM_REMEDY * is_sum, rank=rank)
            if count := count_beyond(expected, tolerance):
                link.process.counts["unsharded-parity"] += count
                self._coverage.verified.add("gradients")

    def _find(self, problem: str, remedy: str = "", **details: object) -> None:
        problem = f"called {self._coverage.title}, and in call {self.number} {problem}.{remedy}"
        link.find("unsharded-parity", problem, place=self.place, **details)


class Watch:
    """One module's calls."""

    def __init__(self, unsharded: Unsharded, group: Any) -> None:
        self.unsharded, self.sharded, self.group = unsharded, unsharded.sharded, group
        self.coverage, self.name = coverage.of(self.sharded), exchange.next_name(group)
        self.coverage.is_watched = True
        self._calls: list[Call] = []
        self.orders: list[list[str]] = []
        untrained.watch(
            (f"{self.coverage.path}.{name}".lstrip("."), each)
            for name, each in _own_parameters(self.sharded).items()
        )
        with self.coverage.attempt(_PART):
            for each in (*unsharded.module.modules(), *self.sharded.modules()):
                kind = type(each)
                is_torchrecs = kind.__module__.startswith("torchrec.modules.")
                if is_torchrecs and any(word in kind.__name__ for word in _CHANGED_BY_SHARDING):
                    raise NotComparable(f"sharding changes what its {kind.__name__} means")
                if getattr(each, "_qcomm_codecs_registry", None):
                    raise NotComparable("its collectives are quantised")
            _watches[id(self.sharded)] = self
            self.sharded.register_forward_pre_hook(_before, with_kwargs=True)
            self.sharded.register_forward_hook(_after, always_call=True, prepend=True)

    def start(self, args: Any, kwargs: Any) -> Call | None:
        has_grad_mode = torch.is_grad_enabled()
        if number := self.coverage.choose():
            with self.coverage.attempt(_PART), torch.set_grad_enabled(has_grad_mode):
                # These pipelines look up a step early, in an older state.
                if "EmbeddingPipelined" in type(self.sharded.forward).__name__:
                    raise NotComparable("its pipeline calls it ahead of the model")
                self._calls.append(call := Call(self, number, (args, kwargs)))
                return call
        return None

    def finish(self) -> None:
        while self._calls:
            if (call := self._calls.pop(0)).output is not None:
                self.orders += call.finish()


def _before(module: Any, args: Any, kwargs: Any) -> None:
    """A copy of the module has its hooks, and no watch."""
    watch = None if link.process.is_fork else _watches.get(id(module))
    _running.append(watch.start(args, kwargs) if watch else None)


def _after(module: Any, args: Any, output: Any) -> None:
    if _running and (call := _running.pop()):
        with coverage.of(module).attempt(_PART):
            call.output = nests.record(output, call.note_output)


def _look_up(original: Original, kernel: Any, /, features: Any, *args: Any, **kwargs: Any) -> Any:
    forward = functools.partial(original, kernel, features, *args, **kwargs)
    return (
        _running[-1].look_up(kernel, features, forward) if _running and _running[-1] else forward()
    )


def install() -> None:
    def watch_kernels(module: Any) -> None:
        around(module.BaseBatchedEmbeddingBag, "forward", _look_up)
        around(module.BaseBatchedEmbedding, "forward", _look_up)

    when_imported("torchrec.distributed.batched_embedding_kernel", watch_kernels)
