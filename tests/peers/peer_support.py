"""What the tests against real TorchRec share. `ci/peers` sets SHARDSIM and SHARDSIM_PYTHON."""

import ast
import json
import os
import runpy
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

ROOT = Path(__file__).parents[2]
PROGRAM = Path(os.environ["SHARDSIM"]).absolute()
# For the tests of how the target starts and ends, in the place of forked_python.
FRESH_PYTHON = {"SHARDSIM_PYTHON": sys.executable}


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


def shardsim_on_torchrec(*arguments, **keys):
    return shardsim(*arguments, "--target", "torchrec", **keys)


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
