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
    if own and not any(type(module) in by_type for module in model.values()):
        raise TypeError("none of the factory's sharders is for a module of this model")
    sharders[:] = [by_type.get(sharder.module_type, sharder) for sharder in sharders]
    for key, (_, settings) in fused.items():
        given = getattr(by_type.get(type(model[key.split(".")[0]])), "fused_params", None) or {}
        settings.update({"lr" if k == "learning_rate" else k: v for k, v in given.items()})


def use_plan(own: Any, plan: Any, device: Any) -> None:
    """Takes tables from `own` by name, whatever their module, and moves them to this machine."""
    shardings = {name: each for part in own.plan.values() for name, each in part.items()}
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
    if own_plan is not None:
        use_plan(own_plan, plan, device)
