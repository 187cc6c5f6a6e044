"""What the tests against real TorchRec share. `ci/peers` sets SHARDSIM and SHARDSIM_PYTHON."""

import ast
import json
import os
import runpy
import shlex
import signal
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

ROOT = Path(__file__).parents[2]
PROGRAM = Path(os.environ["SHARDSIM"]).absolute()


def shardsim(*arguments, cwd=None, **environment):
    """The exit status and the JSON result."""
    done = subprocess.run(
        [PROGRAM, *map(str, arguments), "--json"],
        stdout=subprocess.PIPE,
        cwd=cwd,
        env=os.environ | environment,
        check=False,
    )
    return done.returncode, json.loads(done.stdout)


def shardsim_on_forked_target(*arguments):
    """As `--target torchrec`, but the target is forked from here, to import torch just once."""
    import torchrec  # noqa: F401

    with tempfile.TemporaryDirectory() as folder:
        requests, answers = f"{folder}/requests", f"{folder}/answers"
        os.mkfifo(requests)
        os.mkfifo(answers)
        if (pid := os.fork()) == 0:
            try:
                os.dup2(os.open(requests, os.O_RDONLY), 0)
                os.dup2(os.open(answers, os.O_WRONLY), 1)
                os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
                runpy.run_module("shardsim.torchrec_target")
            finally:
                os._exit(0)
        try:
            relay = f"cat {shlex.quote(answers)} & cat >{shlex.quote(requests)}"
            return shardsim(*arguments, "--target", relay)
        finally:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


def findings(result):
    return [finding for run in result["runs"] for finding in run["findings"]]


def imported_packages(script):
    nodes = list(ast.walk(ast.parse(Path(script).read_text())))
    modules = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    modules += [alias.name for n in nodes if isinstance(n, ast.Import) for alias in n.names]
    return {module.partition(".")[0] for module in modules} - sys.stdlib_module_names


def run_script(script):
    """The exit status and all that it printed. It is forked, to import torch just once."""
    import torchrec  # noqa: F401

    with tempfile.TemporaryFile() as output:
        sys.stdout.flush()
        if (pid := os.fork()) == 0:
            status = 1
            try:
                os.dup2(output.fileno(), 1)
                os.dup2(output.fileno(), 2)
                runpy.run_path(str(script), run_name="__main__")
                status = 0
            except Exception as exception:
                # Without the traceback, whose source lines could pass for a message.
                traceback.print_exception(exception, limit=0)
            finally:
                sys.stderr.flush()
                os._exit(status)
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        output.seek(0)
        return status, output.read().decode(errors="replace")
