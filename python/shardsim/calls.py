"""Calls to torch and TorchRec as data, which can be carried out or written as source.

A stand-alone script is written from the very calls that the ranks carried out, so the two cannot
drift apart. Users' names are always string literals in it.
"""

import importlib
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any

LINE_LENGTH = 100


@dataclass(frozen=True)
class Name:
    """The dotted `path` within `module`. Without a module, it starts at a variable."""

    module: str | None
    path: str

    def __call__(self, *args: object, **kwargs: object) -> "Call":
        return Call(self, args, kwargs)

    def dot(self, attribute: str) -> "Name":
        return Name(self.module, f"{self.path}.{attribute}")


@dataclass(frozen=True)
class Call:
    """Arguments are names, calls, scalars, and lists, tuples and dicts of these."""

    function: Name
    args: tuple[object, ...]
    kwargs: dict[str, object]


def evaluate(value: object, **variables: object) -> Any:
    """Carries out the calls in `value`, importing what they name."""
    match value:
        case Name(module, path):
            first, *rest = path.split(".")
            root = getattr(importlib.import_module(module), first) if module else variables[first]
            return reduce(getattr, rest, root)
        case Call(function, args, kwargs):
            return evaluate(function, **variables)(
                *evaluate(args, **variables), **evaluate(kwargs, **variables)
            )
        case list() | tuple():
            return type(value)(evaluate(item, **variables) for item in value)
        case dict():
            return {key: evaluate(item, **variables) for key, item in value.items()}
    return value


def names_in(value: object) -> Iterator[Name]:
    match value:
        case Name():
            yield value
        case Call(function, args, kwargs):
            yield from names_in([function, args, kwargs])
        case list() | tuple():
            for item in value:
                yield from names_in(item)
        case Mapping():
            yield from names_in(list(value.values()))


def source(value: object, indent: int = 0, taken: int = 0) -> str:
    """Python for `value`, on a line indented by `indent` that has `taken` other characters."""
    line = _one_line(value)
    parts = _parts(value)
    if parts is None or indent + taken + len(line) <= LINE_LENGTH:
        return line
    opening, items, closing = parts
    margin = " " * (indent + 4)
    lines: list[str] = []
    for label, item in items:
        text = f"{label}{source(item, indent + 4, len(label) + 1)},"
        last = lines[-1] if lines else None
        if last and "\n" not in last + text and len(last) + len(text) < LINE_LENGTH:
            lines[-1] += f" {text}"
        else:
            lines.append(margin + text)
    return "\n".join([opening, *lines, " " * indent + closing])


def _parts(value: object) -> tuple[str, list[tuple[str, object]], str] | None:
    match value:
        case Call(function, args, kwargs):
            named = [(f"{key}=", item) for key, item in kwargs.items()]
            return f"{function.path}(", [("", item) for item in args] + named, ")"
        case list():
            return "[", [("", item) for item in value], "]"
        case tuple():
            return "(", [("", item) for item in value], ")"
        case dict():
            return "{", [(f"{_one_line(key)}: ", item) for key, item in value.items()], "}"
    return None


def _one_line(value: object) -> str:
    if parts := _parts(value):
        opening, items, closing = parts
        comma = "," if isinstance(value, tuple) and len(value) == 1 else ""
        inside = ", ".join(label + _one_line(item) for label, item in items)
        return opening + inside + comma + closing
    if isinstance(value, Name):
        return value.path
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    text = repr(value)
    return f'"{text[1:-1]}"' if isinstance(value, str) and '"' not in value else text
