"""`--factory module:function`: the user's own sharders and plan.

The function is called on every rank as `function(model, device)`. It returns a list of sharders,
or that and a ShardingPlan. As in harness.py, a stand-alone script gets a copy of `apply_factory`.
"""

import importlib
import inspect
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


def apply_factory(made: Any, model: Any, sharders: list[Any], plan: Any, fused: Any) -> None:
    """Puts what a factory made in the place of `sharders`, `plan` and the optimizers' settings."""
    own, own_plan = made if isinstance(made, tuple) else (made, None)
    if not isinstance(own, list) or not all(hasattr(each, "module_type") for each in own):
        raise TypeError(f"the factory must return [sharders] or ([sharders], plan), not {made!r}")
    by_type = {sharder.module_type: sharder for sharder in own}
    if own and not any(type(module) in by_type for module in model.values()):
        raise TypeError("none of the factory's sharders is for a module of this model")
    sharders[:] = [by_type.get(sharder.module_type, sharder) for sharder in sharders]
    for key, (_, settings) in fused.items():
        sharder = by_type.get(type(model[key.split(".")[0]]))
        if given := getattr(sharder, "fused_params", None):
            settings.update({"lr" if k == "learning_rate" else k: v for k, v in given.items()})
    if own_plan is not None:
        # The user's modules have other paths than these, so tables are matched by name.
        shardings = {name: each for part in own_plan.plan.values() for name, each in part.items()}
        for part in plan.plan.values():
            if missing := [name for name in part if name not in shardings]:
                raise KeyError(f"the factory's plan lacks the tables {missing}")
            part.update({name: shardings[name] for name in part})
