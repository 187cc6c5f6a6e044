"""unsharded-parity for the model in DistributedModelParallel, around its sharded modules.

A fork keeps the state and the random numbers with which a forward pass began. It later runs the
pass again with the unsharded modules. Each gives what its sharded form gave, which is judged on its
own, but in the unsharded order of keys. So the two passes are usually equal bit for bit.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from shardsim.protocol import Json
from shardsim.torch import buffers, frames, link
from shardsim.torch.patches import Original, around, when_imported
from shardsim.torch.values import coverage, custom, embeddings, exchange, nests, replicas
from shardsim.torch.values.coverage import NotComparable
from shardsim.torch.values.exchange import Exchange
from shardsim.torch.values.forks import Fork
from shardsim.torch.values.nests import Leaves
from shardsim.torch.values.unsharded import Expectation, Noise, Unsharded, are_equal

_EARLY_PASSES, _LATER_BASE = 2, 8
_DRAWS = {"bernoulli": 1.0} | dict.fromkeys("rand randn normal uniform".split(), 0.5)
_ORDER_REMEDY = (
    " A sharded module gives its keys in the plan's order. Read them by name, or with "
    "KeyedTensor.regroup, and not by their place in values()."
)

_models: dict[int, "Model"] = {}  # By the id of the DistributedModelParallel.
_forwards: list[Any] = []  # The wrappers whose forward is running.
_pending: list["_Pass"] = []
_being_sharded: list[dict[str, Unsharded]] = []


class _WithoutChance(TorchDispatchMode):
    """Dropout over columns in another order drops others, which is no fault."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = operator(*args, **(kwargs or {}))
        value = _DRAWS.get(operator.overloadpacket.__name__.removesuffix("_like").rstrip("_"))
        return result if value is None else result.fill_(value)


def _inputs_of(name: str, number: int, arguments: Any) -> Leaves:
    """They are outputs of the code before it. TorchRec writes positions over a batch's weights."""
    found = nests.leaves(nests.record(arguments)).items()
    prefix = f' that call {number + 1} of "{name}" takes as input'
    return {prefix + path: each for path, each in found if not path.endswith(".weights")}


def _copies(output: Any) -> Leaves:
    found = nests.leaves(output).items()
    return {path: each.detach().clone() for path, each in found if buffers.has_values(each)}


class _Pass:
    """One forward pass that is compared."""

    def __init__(self, model: "Model", number: int, args: Any, kwargs: Json) -> None:
        self._model, self._number, self._place = model, number, frames.here()
        self._root, self._arguments = model.wrapper.module, (args, kwargs)
        self._calls: dict[str, list[Any]] = {path: [] for path in model.parts}
        self._inputs: Leaves = {}
        self._output: Any = None
        self._gaps: list[str] | None = None  # In the output, once the fork has been started.
        self._states: dict[str, Exchange] = {}
        for index, (path, part) in enumerate(model.parts.items()):
            # Only a model that reads a sharded module's tensors itself needs them.
            with coverage.if_possible():
                state = Exchange(f"{model.name}-{index}", number, model.group)
                state.publish("state", part.pieces())
                self._states[path] = state
        self._fork = Fork(self._compare)

    def hooks(self) -> list[Any]:
        def before(path: str, module: Any, args: Any, kwargs: Any) -> None:
            with self._model.coverage.attempt("outputs"):
                self._inputs |= _inputs_of(path, len(self._calls[path]), (args, kwargs))

        def after(path: str, module: Any, args: Any, output: Any) -> None:
            with self._model.coverage.attempt("outputs"):
                self._calls[path].append((nests.record(output), torch.get_rng_state()))

        def at_end(module: Any, args: Any, output: Any) -> None:
            with self._model.coverage.attempt("outputs"):
                self._output = [nests.record(output)]

        handles = [self._root.register_forward_hook(at_end)]
        for path, part in self._model.parts.items():
            hook = functools.partial(before, path)
            handles.append(part.sharded.register_forward_pre_hook(hook, with_kwargs=True))
            hook = functools.partial(after, path)
            handles.append(part.sharded.register_forward_hook(hook, prepend=True))
        return handles

    def _run(self, is_unsharded: bool, sign: int, has_chance: bool) -> Sequence[Any]:
        """In a fork: the model's results, and, without chance, those of each module in turn."""
        inputs, steps = {}, []
        dtypes = {each.dtype for each in (*self._root.parameters(), *self._actual.values())}
        noise = Noise(sign, dtypes)

        def replay(path: str, number: int, *args: Any, **kwargs: Any) -> Any:
            inputs.update(_inputs_of(path, number, (args, kwargs)))
            if number >= len(self._calls[path]):
                raise NotComparable(f'the model goes round the hooks of "{path}"')
            output, random = self._calls[path][number]
            torch.set_rng_state(random)
            orders = self._orders[path] if is_unsharded else ()
            return nests.restored(output, lambda _, each: noise.added_to(each), orders)

        for path, part in self._model.parts.items():
            module = part.module if is_unsharded else part.sharded
            # Hooks that the script has put on the sharded module would be on the unsharded one.
            for name, hooks in vars(part.sharded).items():
                if name.startswith("_forward_") and "hooks" in name:
                    vars(module)[name].update(hooks)
            if hasattr(module, "pool_size"):
                module.lookup, module.update = module.__call__, lambda *args, **kwargs: None
            calls = itertools.count()
            module.forward = lambda *a, path=path, calls=calls, **k: replay(
                path, next(calls), *a, **k
            )
            for holder in [*self._root.modules()]:
                holder._modules.update(
                    {k: module for k, v in holder._modules.items() if v is part.sharded}
                )
        noise.shake(self._root)
        args, kwargs = self._arguments
        if has_chance:
            return _copies(self._root(*args, **kwargs)) | inputs, []
        for name, each in self._root.named_modules():
            each.register_forward_hook(
                lambda _, __, output, name=name: steps.append((name, _copies(output)))
            )
        with _WithoutChance():
            self._root(*args, **kwargs)
        return steps[-1][1] | inputs, steps

    def _compare(self, calls: Any, actual: Leaves, gaps: list[str], orders: Any) -> tuple[str, int]:
        """In the fork. Gives the problem if there is one, and how many numbers were compared."""
        self._calls, self._actual, self._orders = calls, actual, orders
        for path, part in self._model.parts.items():
            try:
                part.load(self._states[path], part.changed_settings())
            except (KeyError, NotComparable):
                part.forget_state()

        def run(is_unsharded: bool, sign: int = 0, has_chance: bool = False) -> Any:
            return Fork(self._run).start(is_unsharded, sign, has_chance).result()

        def count(expected: Expectation) -> int:
            own = {k: v for k, v in expected.values.items() if k in actual and k[:1] != " "}
            return Expectation(own, expected.moved).count()

        expected = Expectation(run(True, has_chance=True)[0], [])
        if not expected.difference(actual, gaps):
            return "", count(expected)
        again, twice, *moved = (run(False, sign, has_chance=True)[0] for sign in (0, 0, 1, -1))
        if not are_equal(again, twice) or Expectation(again, moved).difference(actual, gaps):
            raise NotComparable("the model does not repeat itself")
        sharded, unsharded = run(False), [run(True, sign) for sign in (0, 1, -1)]
        expected = Expectation(unsharded[0][0], [each[0] for each in unsharded[1:]])
        if not (text := expected.difference(sharded[0], [])):
            return "", count(expected)
        return self._blame(text, sharded[1], [each[1] for each in unsharded]), count(expected)

    def _blame(self, text: str, steps: Any, references: list[Any]) -> str:
        """`text` is about the model's own result. The first module to depart says more."""
        title = f"the model ({type(self._root).__name__})"
        for own, (name, values), *others in zip(steps, *references, strict=False):
            expected = Expectation(values, [each for _, each in others])
            if name and own[0] == name and (first := expected.difference(own[1], [])):
                kind = type(self._root.get_submodule(name)).__name__
                title, text = f'module "{name}" ({kind})', first
                break
        is_reordered = any(
            nests.is_reordered([output for output, _ in self._calls[path]], orders)
            for path, orders in self._orders.items()
        )
        problem = f"got another result from {title} in forward pass {self._number}: {text}."
        return problem + _ORDER_REMEDY * is_reordered

    def start(self, is_last_chance: bool) -> None:
        """As soon as all is known, so that the fork works while the script goes on."""
        if self._gaps is None and self._output is not None:
            with self._model.coverage.attempt("outputs"):
                outputs = [self._output[0], [x for each in self._calls.values() for x, _ in each]]
                if is_last_chance or not (self._model.customs or nests.gaps_in(outputs)):
                    actual, gaps = nests.leaves(self._output[0]), nests.gaps_in(self._output[0])
                    self._fork.start(self._calls, actual | self._inputs, gaps, self._model.orders())
                    self._gaps = gaps

    def finish(self) -> None:
        self._model.finish_custom_calls()  # They tell a custom module's order of keys.
        self.start(is_last_chance=True)
        with self._model.coverage.attempt("outputs"):
            if (gaps := self._gaps) is None:
                return self._fork.close()
            (problem, count), orders = self._fork.result(), self._model.orders()
            if problem:
                link.find("unsharded-parity", problem, place=self._place)
            if count:
                link.process.counts["unsharded-parity"] += count
                self._model.coverage.verified.add("outputs")
            if any(nests.is_reordered(self._output, each) for each in orders.values()):
                self._model.coverage.gaps[coverage.KEY_ORDER] = ""
            if gaps:
                raise NotComparable(f"no tensor was found in its output{gaps[0]}")


def _orders_of(module: Any) -> list[list[str]]:
    """Those in which TorchRec's unsharded collections in it give their keys."""
    return [
        [name for names in each._embedding_names_by_table for name in names]
        if hasattr(each, "_embedding_names_by_table")
        else list(each._embedding_names)
        for each in module.modules()
        if hasattr(each, "_embedding_names_by_table") or hasattr(each, "_embedding_names")
    ]


class Model:
    def __init__(self, wrapper: Any, parts: dict[str, Unsharded]) -> None:
        self.wrapper, self.parts, self.group = wrapper, parts, wrapper._env.process_group
        self.name = exchange.next_name(self.group)
        self.customs = {
            path: custom.Watch(part, self.group)
            for path, part in parts.items()
            if custom.is_custom(part.module, part.sharded)
        }
        self.coverage = coverage.of(wrapper.module)
        if "" not in parts:
            self.coverage.kind = f"{type(wrapper.module).__name__}, around its sharded modules"
            self.coverage.is_watched = True
            for part in parts.values():
                part.sharded.register_forward_pre_hook(_note_call)
        link.process.at_end += [_finish_pending, self.finish_custom_calls]

    def orders(self) -> dict[str, list[list[str]]]:
        return {
            path: self.customs[path].orders
            if path in self.customs and not type(part.module).__module__.startswith("torchrec.")
            else _orders_of(part.module)
            for path, part in self.parts.items()
        }

    def forward(self, run: Original, args: Any, kwargs: Json) -> Any:
        if "" in self.parts or not (
            number := self.coverage.choose("passes", _EARLY_PASSES, _LATER_BASE)
        ):
            return run()
        _finish_pending()
        if not self.wrapper._ddp_wrapped and torch.is_grad_enabled():
            self._claim_replicas(number)
        _pending.append(current := _Pass(self, number, args, kwargs))
        handles = current.hooks()
        try:
            return run()
        finally:
            for each in handles:
                each.remove()
            current.start(is_last_chance=False)

    def _claim_replicas(self, number: int) -> None:
        """Without DDP, the script itself must keep the dense parameters alike, or shard them."""
        root = self.wrapper.module
        if any(
            "FullySharded" in type(each).__name__
            for each in self.wrapper._dmp_wrapped_module.modules()
        ):
            return
        sharded = tuple(f"{path}." for path in self.parts)
        named = {
            f'"{name}" before forward pass {number}': each
            for name, each in root.named_parameters()
            if buffers.has_values(each) and not name.startswith(sharded)
        }
        remedy = "With init_data_parallel=False nothing averages its gradient. Call that method."
        replicas.claim_replicas(f"{self.name} {number}", named, self.group, remedy)

    def finish_custom_calls(self) -> None:
        for each in self.customs.values():
            each.finish()


def _note_call(module: Any, args: Any) -> None:
    """Activation checkpoints call a module again as they go backward."""
    if not _forwards and not link.process.is_fork and torch._C._current_graph_task_id() == -1:
        gap = "what uses its outputs outside DistributedModelParallel's forward"
        if covered := coverage.by_module.get(id(module)):
            covered.gaps[gap] = ""


def _finish_pending() -> None:
    """Late, since a pass's outputs may be lazy. But only one fork is kept."""
    while _pending:
        _pending.pop().finish()


def _shard(
    original: Original, wrapper: Any, /, module: Any, path: str = "", *args: Any, **kwargs: Any
) -> Any:
    if (
        not _being_sharded
        or not wrapper._plan.get_plan_for_module(path)
        or id(module) in coverage.by_module
    ):
        return original(wrapper, module, path, *args, **kwargs)
    parts, part, declared = _being_sharded[-1], None, embeddings.declared_tables(module)
    with coverage.if_possible():
        part = Unsharded(module)
    sharded = original(wrapper, module, path, *args, **kwargs)
    covered = coverage.of(sharded)
    if covered.path is None:  # A module may be in the model twice.
        covered.path = path
        if all(type(each).__module__.startswith("torchrec.") for each in (module, sharded)):
            embeddings.hold_to(declared, sharded)
        if part:
            part.pair_with(sharded)
            parts[path] = part
            if custom.is_custom(part.module, sharded):
                with coverage.if_possible():
                    part.locate_shards()
    return sharded


def _wrap(original: Original, wrapper: Any, /, *args: Any, **kwargs: Any) -> None:
    _being_sharded.append({})
    try:
        original(wrapper, *args, **kwargs)
    finally:
        parts = _being_sharded.pop()
    group = wrapper._env.process_group
    if type(wrapper._env).__name__ == "ShardingEnv" and hasattr(group, "identity"):
        with coverage.if_possible():
            state = {f'"{key}"': value for key, value in wrapper.state_dict(keep_vars=True).items()}
            replicas.claim_sizes("shard", state, group, checks_replicas=False)
        if parts:
            with buffers.unobserved():
                _models[id(wrapper)] = Model(wrapper, parts)


def _forward(original: Original, wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
    run = functools.partial(original, wrapper, *args, **kwargs)
    model = _models.get(id(wrapper))
    _forwards.append(wrapper)
    try:
        return model.forward(run, args, kwargs) if model and link.process.rank >= 0 else run()
    finally:
        _forwards.pop()


def install() -> None:
    def watch(module: Any) -> None:
        around(module.DistributedModelParallel, "__init__", _wrap)
        around(module.DistributedModelParallel, "_shard_modules_impl", _shard)
        around(module.DistributedModelParallel, "forward", _forward)

    custom.install()
    when_imported("torchrec.distributed.model_parallel", watch)
    # A pool's lookup calls its forward directly, which goes round the hooks.
    when_imported(
        "torchrec.distributed.object_pool",
        lambda module: around(module.ShardedObjectPool, "lookup", lambda _, pool, ids: pool(ids)),
    )
