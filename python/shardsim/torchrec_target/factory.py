"""`--factory module:function`: the user's own sharders and plan.

The function is called on every rank as `function(model, device)`. It returns a list of sharders,
or that and a ShardingPlan. As in harness.py, a stand-alone script gets a copy of `apply_factory`.
"""

import importlib
import inspect
from copy import deepcopy
from typing import Any

from shardsim.calls import Name, evaluate
from shardsim.protocol import error


def find_factory(text: str) -> Name:
    """Refuses a factory that cannot be called, before any rank starts."""
    module, _, function = text.partition(":")
    if not all(word.isidentifier() for word in [*module.split("."), function]):
        raise error(f"--factory {text!r} is not of the form module:function", "factory")
    factory = Name(module, function)
    try:
        importlib.import_module(module)
    except Exception as cause:
        raise error(
            f"--factory {text}: importing {module} raised {cause!r}. Modules are sought in the "
            "current folder and on PYTHONPATH",
            "factory",
        ) from cause
    try:
        inspect.signature(evaluate(factory)).bind("model", "device")
    except (AttributeError, TypeError) as cause:
        raise error(
            f"--factory {text}: {cause}. Define {function}(model, device), and return the "
            "sharders, or (sharders, plan)",
            "factory",
        ) from cause
    return factory


def use_sharders(own: Any, model: Any, sharders: list[Any], fused: dict[str, Any]) -> None:
    """Puts `own` in the place of TorchRec's sharders, and their settings over the scenario's."""
    if not isinstance(own, list) or not all(hasattr(each, "module_type") for each in own):
        raise TypeError(f"the factory must return [sharders] or ([sharders], plan), not {own!r}")
    by_type = {sharder.module_type: sharder for sharder in own}
    used = [by_type[type(module)] for module in model.values() if type(module) in by_type]
    if own and not used:
        raise TypeError("none of the factory's sharders is for a module of this model")
    inner = [getattr(each, name, None) for each in used for name in ("_e_sharder", "_ebc_sharder")]
    for sharder in own:
        # TorchRec's own may be spare, as in get_default_sharders(): they hold no code to check.
        is_stock = type(sharder).__module__.startswith("torchrec.")
        if not is_stock and not any(sharder is each for each in used + inner):
            raise TypeError(
                f"the factory's {type(sharder).__name__} is never called, and so not checked: the "
                f"scenario has no {sharder.module_type.__name__}, or a later sharder takes it. "
                "Leave it out, or give the scenario a table of that kind"
            )
    sharders[:] = ({each.module_type: each for each in sharders} | by_type).values()
    for key, (_, settings) in fused.items():
        given = getattr(by_type.get(type(model[key.split(".")[0]])), "fused_params", None) or {}
        settings.update({"lr" if k == "learning_rate" else k: v for k, v in given.items()})
        if "optimizer" in given:
            # In an EmbeddingCollection the scenario's class would win over this setting.
            model.get_parameter(key)._optimizer_classes = [None]


def use_plan(own: Any, plan: Any, device: Any) -> None:
    """Takes tables from `own` by name, whatever their module, and moves them to this machine."""
    wanted = {name for part in plan.plan.values() for name in part}
    shardings: dict[str, Any] = {}
    for path, part in own.plan.items():
        for name in part if isinstance(part, dict) else [path]:
            if name not in wanted:
                raise ValueError(
                    f"the factory's plan has {name!r}, which is no table of the scenario and so "
                    "is not checked. Add it to the scenario, or leave it out of the plan"
                )
            if shardings.setdefault(name, part[name]) != part[name]:
                raise ValueError(
                    f"the factory's plan shards two tables called {name!r} differently. Keep one"
                )
    for part in plan.plan.values():
        for name in part:
            if name not in shardings:
                raise ValueError(f"the factory's plan has no table {name!r}")
            part[name] = sharding = deepcopy(shardings[name])
            if device.type == "cpu" and sharding.compute_kernel.startswith("fused_uvm"):
                sharding.compute_kernel = "fused"
            for shard in sharding.sharding_spec.shards if sharding.sharding_spec else []:
                rank = shard.placement.rank()
                place = "cpu" if device.type == "cpu" else f"{device.type}:{rank}"
                shard.placement = type(shard.placement)(f"rank:{rank}/{place}")


def apply_factory(made: Any, model: Any, sharders: Any, plan: Any, fused: Any, device: Any) -> None:
    own_sharders, own_plan = made if isinstance(made, tuple) else (made, None)
    use_sharders(own_sharders, model, sharders, fused)
    if own_plan is None:
        return
    ours = {name: each.sharding_type for part in plan.plan.values() for name, each in part.items()}
    use_plan(own_plan, plan, device)
    by_type = {sharder.module_type: sharder for sharder in own_sharders}
    for path, part in plan.plan.items():
        given = getattr(by_type.get(type(model[path])), "fused_params", None) or {}
        for name in part if given.keys() & {"optimizer", "learning_rate"} else ():
            if part[name].sharding_type == "data_parallel" != ours[name]:
                raise ValueError(
                    f"the factory's plan makes table {name!r} data_parallel, where its sharder's "
                    "fused_params never train it. If an optimizer of your own does, set "
                    'sharding_type = "data_parallel" in the scenario'
                )
