"""Finds the shardsim program, and runs it."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

from shardsim.errors import InputError, ShardsimError, UnavailableError
from shardsim.protocol import Json

_ERRORS = {2: InputError, 3: UnavailableError}


def _own_program() -> str:
    package = Path(__file__).resolve().parent
    # In a wheel, in share/shardsim/python of an installation, and in a checkout.
    for prefix in ("_native", "../../../..", "../../build/release"):
        program = (package / prefix / "bin/shardsim").resolve()
        if program.is_file() and (program.parents[1] / "share/shardsim").is_dir():
            return str(program)
    raise UnavailableError(
        f"the package in {package} has no shardsim program",
        "Install it with pip, build it with ./shardsim --version, or set SHARDSIM to its path.",
    )


def fixtures() -> Path:
    """The folder of the example scenarios, in `scenarios`, and of the known bugs, in `bugs`."""
    package = Path(__file__).resolve().parent
    # In a wheel, and in an installation or a checkout.
    for folder in (package / "_native/share/shardsim/fixtures", package.parents[1] / "fixtures"):
        if (folder / "scenarios").is_dir():
            return folder
    raise UnavailableError(f"the package in {package} has no fixtures", "Install it with pip.")


def version() -> str:
    """The version of the program that runs, such as "0.2.0"."""
    return str(call("--version", [])["version"])


def _environment(python: str | None = None) -> dict[str, str]:
    # `--target torchrec` should judge the TorchRec that is installed beside this package.
    return dict(
        os.environ, SHARDSIM_PYTHON=python or os.environ.get("SHARDSIM_PYTHON") or sys.executable
    )


def _complete(command: list[str], python: str | None) -> tuple[int, bytes, str]:
    pipe = subprocess.PIPE
    # Unless it is the data, the caller's input is left for the caller.
    source = None if "--data=-" in command else subprocess.DEVNULL
    try:
        process = subprocess.Popen(
            command, stdin=source, stdout=pipe, stderr=pipe, env=_environment(python)
        )
    except OSError as error:
        raise UnavailableError(f"{command[0]} cannot be started: {error.strerror}") from None
    with process:
        try:
            output, log = process.communicate()
        except BaseException:
            # Asked to stop, it ends its workers and leaves no half-written file. Killed, it cannot.
            process.terminate()
            process.communicate()
            raise
    return process.returncode, output, log.decode(errors="replace")


def call(command: str, words: list[str], python: str | None = None) -> Json:
    """The JSON result of a command that came to a verdict, good or bad."""
    program = os.environ.get("SHARDSIM") or _own_program()
    status, output, log = _complete([program, command, "--json", *words], python)
    try:
        document: Json = json.loads(output)
    except ValueError:
        ending = f"was ended by signal {-status}" if status < 0 else f"exited with status {status}"
        # 127 is the loader's status for a missing shared library.
        kind = UnavailableError if status == 127 else ShardsimError
        raise kind(f"{program} {ending}, and gave no result", log.strip() or None) from None
    if error := document.get("error"):
        cause = error.get("cause") or error["message"]
        details = (error.get(key) for key in ("remedy", "file", "line"))
        raise _ERRORS.get(status, ShardsimError)(cause, *details)
    print(log, end="", file=sys.stderr)
    return document


def main() -> int:
    """The `shardsim` command. It ignores $SHARDSIM, which may name this very command."""
    try:
        program = _own_program()
    except UnavailableError as error:
        print(f"error: {error}", file=sys.stderr)
        return 3
    # Python ignores these, and the program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    # The name goes into the replay commands that the program prints.
    os.execve(program, sys.argv, _environment())
