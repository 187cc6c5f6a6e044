"""A table's position weights, as the keys of a scenario's `feature_processor`."""

from typing import Any

from shardsim.bridge.errors import quoted
from shardsim.bridge.model_tables import ModelTable, Notes, has_gradient_hooks, stock_name
from shardsim.bridge.optimizer_import import holders, ordinary_keys
from shardsim.protocol import Json


def check_unshared(tables: list[ModelTable]) -> None:
    owners: dict[int, str] = {}
    for table in tables:
        for feature in table.features if table.processors is not None else []:
            reader = f"{quoted(feature)} of table {quoted(table.name)}"
            if (first := owners.setdefault(id(_weights_of(table, feature)), reader)) != reader:
                raise table.refusal(
                    f"its feature {quoted(feature)} shares position weights with {first}, and in "
                    "a scenario each has its own",
                    "Give each table features of its own, and each feature its own weights.",
                )


def processor_keys(table: ModelTable, own: Any, notes: Notes) -> Json:
    """`own` is the user's ordinary optimizer, or None."""
    weights = {feature: _weights_of(table, feature) for feature in table.features}
    lengths = {feature: len(each) for feature, each in weights.items()}
    if len(set(lengths.values())) > 1:
        raise table.refusal(
            f"its features take bags of up to {lengths} ids, and a scenario has one max_length "
            "for a table",
            "Import the model with one length for them all: the shortest to check it, or the "
            "longest to convert its checkpoint.",
        )
    rates = {feature: _rate_of(table, each, own, notes) for feature, each in weights.items()}
    if len(set(rates.values())) > 1:
        raise table.refusal(
            f"its position weights learn at the rates {rates}, and a scenario has one for a table",
            "Train them all alike, and give that optimizer as `optimizer`.",
        )
    first = table.features[0]
    keys: Json = {"max_length": lengths[first]}
    return keys | ({} if rates[first] is None else {"learning_rate": rates[first]})


def _weights_of(table: ModelTable, feature: str) -> Any:
    processor = table.processors
    if stock_name(type(processor)) == "PositionWeightedModuleCollection":
        if feature in processor.position_weights:
            return processor.position_weights[feature]
    else:
        by_feature = getattr(processor, "_feature_processors", processor)
        processor = by_feature._modules.get(feature, processor)
        if stock_name(type(processor)) == "PositionWeightedModule":
            return processor.position_weight
    raise table.refusal(
        f"a scenario cannot represent what {type(processor).__name__} does to {quoted(feature)}",
        "Use TorchRec's position weights on every feature, or import the weighted "
        "EmbeddingBagCollection alone.",
    )


def _rate_of(table: ModelTable, weights: Any, own: Any, notes: Notes) -> float | None:
    if not weights.requires_grad:
        return 0.0
    if has_gradient_hooks(weights):
        raise table.refusal(
            "a scenario cannot represent the gradient hooks on its position weights",
            "Remove them to check the rest of the model.",
        )
    if getattr(weights, "_in_backward_optimizers", None):
        raise table.refusal(
            "its position weights have an optimizer in backward, which sharding drops from the "
            "meta device, and which a scenario cannot represent",
            "Give apply_optimizer_in_backward only the tables' weights, and train these with "
            "`optimizer`.",
        )
    found = holders(own, weights)
    if not found and own is None:
        notes.assume("position weights", "trained by sgd at the default rate; give `optimizer`")
        return None
    if not found:
        raise table.refusal(
            "no `optimizer` that was given holds its position weights",
            "Give the optimizer that trains them, or freeze them with requires_grad=False.",
        )
    remedy = "Import the model with plain SGD on them to check the rest of it."
    keys = ordinary_keys(table, found, "its position weights", ("SGD",), remedy, notes)
    return float(keys["learning_rate"])
