"""Forks that share one import of TorchRec, which takes seconds."""

import contextlib
import gc
import os
import sys
import traceback

from shardsim import warm


def fork(function, *arguments):
    """Returns the id of a child that exits with what `function` returns, or with 1 if it raises."""
    sys.stdout.flush()
    sys.stderr.flush()
    if pid := os.fork():
        return pid
    status = 1
    try:
        status = function(*arguments) or 0
    except Exception:
        traceback.print_exc()
    finally:
        with contextlib.suppress(OSError, ValueError):
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(status)


@contextlib.contextmanager
def serving():
    """Sets SHARDSIM_PYTHON for the block. Enter it before torch computes, and so starts threads."""
    os.environ["OMP_NUM_THREADS"] = "1"  # As launch and torchrun set it.
    import torchrec  # noqa: F401

    # Gloo's threads wake at every message, and with this policy do not preempt a working rank.
    with contextlib.suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    gc.freeze()  # A garbage collection in a child would otherwise copy every shared page.
    with warm.forked() as command:
        os.environ["SHARDSIM_PYTHON"] = command
        try:
            yield
        finally:
            os.environ["SHARDSIM_PYTHON"] = sys.executable
