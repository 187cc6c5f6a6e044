"""`launch`, for a script or a function, and `record`, by which its ranks mark values."""

import atexit
import dataclasses
import functools
import marshal
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import types
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from shardsim import libraries, warm
from shardsim.commands import FilePath, WorldSizes, listed, options, words_of
from shardsim.errors import InputError
from shardsim.program import call
from shardsim.results import RunResult, read_run_result
from shardsim.torch import frames, link

_MOST_RECORDED_NUMBERS = 1 << 20
_MOST_SEPARATE_ITEMS = 256
# How far a value may move, as a share of its largest number: 256 roundings of fp32, or 4 of fewer
# bits. A Python float usually comes from an fp32 tensor, and so has no more precision than that.
_TOLERANCES = {"float16": 2.0**-9, "bfloat16": 2.0**-6}
_USUAL_TOLERANCE = 2.0**-16


def record(name: str, value: Any, *, atol: float = 0.0) -> None:
    """Marks a number, a tensor or a nest of them as one that must not depend on the world size.

    Outside `launch` it does nothing. `atol` is for a value that is small by cancellation.
    """
    if link.process.rank < 0:
        return
    # A short list, such as [tokens, loss], holds numbers of unlike sizes.
    if isinstance(value, list | tuple) and len(value) <= _MOST_SEPARATE_ITEMS:
        value = dict(enumerate(value))
    if isinstance(value, dict):
        for key, each in value.items():
            record(f"{name}[{key!r}]", each, atol=atol)
        return
    numbers: list[Any] = []
    shares = [0.0]

    def add(item: Any) -> None:
        if hasattr(item, "placements"):
            raise TypeError("record takes a DTensor's full_tensor(), which every rank must call")
        if hasattr(item, "tolist"):
            shares.append(_TOLERANCES.get(str(item.dtype).rpartition(".")[2], 0.0))
            add(item.tolist())
        elif isinstance(item, list | tuple):
            for each in item:
                add(each)
        elif isinstance(item, int | float):
            numbers.append(item)
        else:
            raise TypeError(f"record takes numbers and tensors, and not a {type(item).__name__}")

    add(value)
    if len(numbers) > _MOST_RECORDED_NUMBERS:
        raise TypeError(f"record takes at most {_MOST_RECORDED_NUMBERS:,} numbers at a time")
    floats = [abs(each) for each in numbers if isinstance(each, float) and abs(each) < float("inf")]
    tolerance = max(floats, default=0.0) * max(*shares, _USUAL_TOLERANCE) + atol
    texts = [repr(each + 0) for each in numbers]
    entry = {"name": name, "numbers": texts, "tolerance": tolerance, "place": frames.here()}
    link.process.records.append(entry)


def launch(
    program: FilePath | Callable[..., object],
    *,
    world: WorldSizes | None = None,
    args: Iterable[Any] = (),
    parity: bool = False,
    spawns: bool = False,
    ranks_per_host: int | None = None,
    plan_for: str | None = None,
    seed: int | None = None,
    schedules: int | None = None,
    schedule_seed: int | None = None,
    timeout: int | None = None,
    require: str | Iterable[str] | None = None,
    warnings_as_errors: bool = False,
    junit: FilePath | None = None,
    flags: Iterable[FilePath] = (),
) -> RunResult:
    """Runs a script or a function on each world size. A failed check does not raise.

    A function runs on every rank, in a gloo group. It gets `args`, after the rank and the world
    size if it has parameters to spare, and what it returns is in `runs[i].values`.
    """
    words = options(
        world=listed(world),
        parity=parity,
        spawns=spawns,
        ranks_per_host=ranks_per_host,
        plan_for=plan_for,
        seed=seed,
        schedules=schedules,
        schedule_seed=schedule_seed,
        timeout=timeout,
        require=listed(require) if require else None,
        warnings_as_errors=warnings_as_errors,
        junit=junit,
    ) + words_of(flags)
    if isinstance(args, str):
        raise InputError("`args` is one string", 'Give a list, such as ["--steps", "3"].')
    if not callable(program):
        return _launch([*words, os.path.abspath(program), *map(str, args)])
    folder = Path(tempfile.mkdtemp(prefix="shardsim-"))
    is_kept = False
    try:
        result = _launch([*words, _write_script(folder, program, tuple(args))])
        is_kept = not result.ok  # The replay command needs it.
        runs = [
            dataclasses.replace(run, values=_values_in(folder, run.world_size) if run.ok else ())
            for run in result.runs
        ]
        return dataclasses.replace(result, runs=tuple(runs))
    finally:
        if not is_kept:
            shutil.rmtree(folder)


def _launch(words: list[str]) -> RunResult:
    python = os.environ.get("SHARDSIM_PYTHON") or _warm_python("torchrec" in sys.modules)
    return read_run_result(call("launch", words, python))


def _write_script(folder: Path, function: object, arguments: tuple[Any, ...]) -> str:
    cloudpickle = libraries.require("cloudpickle", "launching a function")

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc,name-defined]
        def reducer_override(self, value: object) -> Any:
            # cloudpickle would drop the file's name, by which a finding points at a line.
            if isinstance(value, types.CodeType):
                return marshal.loads, (marshal.dumps(value),)
            return super().reducer_override(value)

    try:
        with (folder / "call.pickle").open("wb") as file:
            Pickler(file).dump((function, arguments))
    except (TypeError, pickle.PicklingError) as error:
        remedy = "Have the function make such objects itself."
        raise InputError(f"the function cannot be sent to the ranks: {error}", remedy) from None
    packages = ["torch.optim"] + ["torchrec"] * ("torchrec" in sys.modules)
    paths = [os.path.abspath(each) for each in sys.path]
    (folder / "launched.py").write_text(
        f"import sys, {', '.join(packages)}\nimport shardsim.torch.function\n"
        f"sys.path[:0] = {paths!a}\nshardsim.torch.function.run({str(folder)!a})\n"
    )
    return str(folder / "launched.py")


def _values_in(folder: Path, world_size: int) -> tuple[Any, ...]:
    paths = [folder / f"value-{world_size}-{rank}.pickle" for rank in range(world_size)]
    return tuple(pickle.loads(path.read_bytes()) if path.exists() else None for path in paths)


@functools.cache
def _warm_python(has_torchrec: bool) -> str:
    """It lasts as long as this process, and holds only installed packages, which do not change."""
    folder = tempfile.mkdtemp(prefix="shardsim-")
    command, listener = warm.listen(folder)
    packages = ["torch", "torch._dynamo"] + ["torchrec"] * has_torchrec
    code = (
        "import socket; from shardsim import warm; "
        f"warm.serve(socket.socket(fileno={listener.fileno()}), {packages}, {os.getpid()})"
    )
    path = os.pathsep.join([str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
    # The program sets these too, but they count only before torch is imported.
    variables = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    variables |= {"TORCHDYNAMO_DISABLE": "1", "PYTHONHASHSEED": "0", "PYTHONPATH": path.rstrip(":")}
    with listener:
        server = subprocess.Popen(
            [sys.executable, "-u", "-c", code],
            env=os.environ | variables,
            pass_fds=[listener.fileno()],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    @atexit.register
    def end(owner: int = os.getpid()) -> None:
        if os.getpid() == owner:
            server.kill()
            server.wait()
            shutil.rmtree(folder, ignore_errors=True)

    return command
