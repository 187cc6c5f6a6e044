"""Writes a failed case as a program that needs only TorchRec, for a bug report."""

import ast
import sys
import textwrap
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from shardsim import protocol
from shardsim.calls import LINE_LENGTH, Name, names_in, source
from shardsim.protocol import Json
from shardsim.torchrec_model import HARNESS, TORCH
from shardsim.torchrec_target.recipe import Recipe, Step

_HERE = Path(__file__).parent
_COPIED_FROM = (_HERE.parent / "harness.py", _HERE / "factory.py")

_START = """\
def run(rank: int, store: str) -> None:
    os.environ.update(LOCAL_WORLD_SIZE="{local}", {transport}_SOCKET_IFNAME="lo")
    torch.distributed.init_process_group("{backend}", store, rank=rank, world_size={world})
"""
_END = """\
if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        arguments = (f"file://{{folder}}/store",)
        torch.multiprocessing.start_processes(run, arguments, {world}, start_method="{method}")
"""


def write_script(recipe: Recipe, requests: list[Json], finding: Json, version: str) -> str:
    element = finding.get("element")
    if element is None and finding["check"] not in ("rank-error", "no-deadlock"):
        raise protocol.error(
            f"this {finding['check']} finding names no number that a script could compare", "script"
        )
    body = _Body()
    _build(body, recipe)
    steps = [recipe.next_step(request) for request in requests]
    _load(body, recipe, requests, steps, element)
    # A wrong output is there before the last step trains.
    forward_only = element is not None and element["tensor"] in ("output", "remapped")
    trains = [step.training and not (forward_only and step is steps[-1]) for step in steps]
    if any(trains) and (dense := recipe.definitions()["dense"]):
        body.add("optimizers = ", Name(HARNESS, "make_optimizers")(_variable("model"), dense))
    for number, step in enumerate(steps):
        _step(body, recipe, number, step, steps[number - 1] if number else None, trains[number])
    body.add("torch.distributed.barrier()")
    if element:
        _compare(body, recipe, finding, element)

    cpu = recipe.device_type == "cpu"
    backend = "gloo" if cpu else "nccl"
    start = _START.format(
        local=recipe.local_world_size,
        world=recipe.world_size,
        backend=backend,
        transport=backend.upper(),
    )
    copies, imports = _copies({name.path for name in body.names if name.module == HARNESS})
    for name in body.names:
        if name.module not in (None, HARNESS):
            imports[name.module].add(name.path.partition(".")[0])
    parts = [
        _heading(finding, version) + "\n" + _imports(imports),
        *copies,
        start + textwrap.indent("\n".join(body.lines), "    "),
        _END.format(world=recipe.world_size, method="fork" if cpu else "spawn"),
    ]
    return "\n\n\n".join(parts)


class _Body:
    """The statements that each rank runs, and the names that they need."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.names: set[Name] = set()

    def add(self, before: str, value: object = None, after: str = "") -> None:
        self.names.update(names_in(value))
        text = "" if value is None else source(value, 4, len(before + after))
        self.lines.append(before + text.replace("\n    ", "\n") + after)


def _variable(name: str) -> Name:
    return Name(None, name)


def _build(body: _Body, recipe: Recipe) -> None:
    model, device = _variable("model"), _variable("device")
    if recipe.device_type == "cpu":
        body.add("device = ", TORCH.dot("device")("cpu"))
    else:
        body.add("device = ", TORCH.dot("device")(recipe.device_type, _variable("rank")))
        body.add("torch.cuda.set_device(device)")
    definitions = recipe.definitions()
    for name in ("model", "sharders", "plan"):
        body.add(f"{name} = ", definitions[name])
    fused = definitions["fused"]
    if recipe.factory:
        body.add("fused = ", fused)
        fused = _variable("fused")
    if fused:
        body.add("", Name(HARNESS, "fuse_optimizers")(model, fused))
    if recipe.factory:
        others = (model, _variable("sharders"), _variable("plan"), fused, device)
        body.add("", Name(HARNESS, "apply_factory")(recipe.factory(model, device), *others))
    sharded = Name("torchrec.distributed", "DistributedModelParallel")
    keys = {name: _variable(name) for name in ("device", "plan", "sharders")}
    body.add("model = ", sharded(model, **keys))


def _load(
    body: _Body, recipe: Recipe, requests: list[Json], steps: list[Step], element: Json | None
) -> None:
    """Writes the rows that the steps can read. An error does not depend on their values."""
    if element is None:
        return
    for table in dict.fromkeys(table for table, _ in recipe.lookups):
        key = recipe.weight_key(table)
        rows: dict[int, list[float]] = {}
        for load in [recipe.load, *(step.load for step in steps)]:
            rows |= load.get(key, {})
        if not recipe.collection(table).managed:
            used = {element["row"]} | {
                row
                for request in requests
                for rank in request["ranks"]
                for feature in rank["features"]
                if (table, feature["name"]) in recipe.lookups
                for bag in feature["ids"]
                for row in bag
            }
            rows = {row: values for row, values in rows.items() if row in used}
        body.add("", Name(HARNESS, "write_rows")(_variable(_state(key)), rows))


def _step(
    body: _Body, recipe: Recipe, number: int, step: Step, before: Step | None, trains: bool
) -> None:
    body.add(f"\n# Step {number}. Each list has an entry for each rank.")
    if step.training != (before is None or before.training):
        body.add(f"model.train({step.training})")
        body.add(f"torch.set_grad_enabled({step.training})")
    body.add("batches = ", step.batches)
    moved = "{name: batch.to(device) for name, batch in batches[rank].items()}"
    mine = _variable("batches[rank]" if recipe.device_type == "cpu" else moved)
    uneven = {"uneven": step.synchronous} if step.synchronous else {}
    body.add("results = ", _variable("model")(mine, **uneven))
    if trains:
        body.add("gradients = ", step.gradients)
        optimizers: object = _variable("optimizers") if recipe.definitions()["dense"] else {}
        arguments = (_variable("results"), _variable("gradients[rank]"), optimizers)
        body.add("", Name(HARNESS, "train")(*arguments))


def _compare(body: _Body, recipe: Recipe, finding: Json, element: Json) -> None:
    tensor, row, column = element["tensor"], element["row"], element.get("column") or 0
    table, feature = finding["table"], finding.get("feature") or ""
    key = recipe.weight_key(table)
    weights = _variable(_state(key))
    actual: object
    if tensor in ("output", "remapped"):
        index = f"{row}, {column}" if tensor == "output" else row
        actual = _variable(f"results[{source((tensor, *recipe.output_key(table, feature)))[1:-1]}]")
        actual = _variable(f"{actual.path}[{index}]")
    elif tensor == "position_weights":
        positions = recipe.collection(table).position_weights_key(feature)
        actual = _variable(f"{_state(positions)}[{row}]")
    else:
        shards = Name(HARNESS, "local_shards")(weights)
        if tensor != "weight" and recipe.is_dense(table):
            optimizer = _variable(f"optimizers[{source(key)}]")
            shards = Name(HARNESS, "dense_state")(weights, optimizer)
        elif tensor != "weight":
            body.add('state = model.fused_optimizer.state_dict()["state"]')
            state = _variable(f"state[{source(key)}][{source(f'{table}.{tensor}')}]")
            shards = Name(HARNESS, "fused_state")(weights, state)
        actual = Name(HARNESS, "element")(shards, row, column)
    low, high = element["low"], element["high"]
    expected = str(low) if low == high else f"{low:.9g} to {high:.9g}"
    body.add(f"if rank == {element['rank']}:")
    inner = source(_variable("float")(actual), 8, len("actual = "))
    body.names.update(names_in(actual))
    body.add("    actual = " + inner.replace("\n    ", "\n"))
    holds = (
        f"actual == {source(low)}" if low == high else f"{source(low)} <= actual <= {source(high)}"
    )
    body.add(f"    if not {holds}:")
    body.add(f'        raise AssertionError(f"expected {expected}, actual {{actual}}")')


def _state(key: str) -> str:
    return f"model.state_dict()[{source(key)}]"


def _heading(finding: Json, version: str) -> str:
    expected = "" if finding.get("element") else " This is expected to run to its end."
    paragraphs = [
        f"Seen on TorchRec {version}.{expected}",
        f"{finding['check']}: {finding['message']}",
    ]
    # Names are the user's, and must not end a comment.
    printable = ["".join(c if c.isprintable() else " " for c in text) for text in paragraphs]
    comments = [
        textwrap.fill(text, LINE_LENGTH, initial_indent="# ", subsequent_indent="# ")
        for text in printable
    ]
    return "\n#\n".join(comments) + "\n"


def _copies(wanted: set[str]) -> tuple[list[str], defaultdict[Any, set[str]]]:
    """The source of these definitions and those that they use, and what all of them import."""
    definitions: dict[str, tuple[str, set[str]]] = {}
    imported: dict[str, str | None] = {}
    for path in _COPIED_FROM:
        text = path.read_text(encoding="utf-8")
        for node in ast.parse(text).body:
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                used = {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}
                definitions[node.name] = (ast.get_source_segment(text, node) or "", used)
            elif isinstance(node, ast.ImportFrom):
                imported |= {alias.name: node.module for alias in node.names}
    needed = set(wanted)
    for name in reversed(definitions):  # A definition uses only those before it.
        if name in needed:
            needed |= definitions[name][1]
    imports = defaultdict(set)
    for name in needed & imported.keys():
        imports[imported[name]].add(name)
    return [text for name, (text, _) in definitions.items() if name in needed], imports


def _imports(names: dict[str, set[str]]) -> str:
    def line(module: str) -> str:
        start, listed = f"from {module} import ", ", ".join(sorted(names[module]))
        if len(start + listed) <= LINE_LENGTH:
            return start + listed
        return f"{start}(\n{textwrap.indent(textwrap.fill(listed, LINE_LENGTH - 4), '    ')}\n)"

    def lines(modules: Iterable[str]) -> list[str]:
        return [line(module) for module in sorted(modules)]

    standard = names.keys() & sys.stdlib_module_names
    others = lines(names.keys() - standard)
    return "\n".join(
        ["import os", "import tempfile", *lines(standard), "", "import torch", *others]
    )
