"""Runs a script on real gloo until it ends or hangs, and keeps each rank's dump and one log."""

import contextlib
import datetime
import functools
import os
import runpy
import signal
import sys
import threading
import time
from pathlib import Path

import forked_python
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

QUIET_POLLS = 15
MOST_SECONDS = 60


def write_dump(folder, rank):
    partial = folder / f".{rank}-{threading.get_ident()}"
    partial.write_bytes(c10d._dump_fr_trace(True, True, False))
    partial.rename(folder / "dumps" / f"trace_{rank}")


def run_rank(folder, rank, world, words, stays, timeout, alarm):
    """A rank that ends or raises dumps at once. One that is stuck dumps when the alarm rings."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    os.dup2(os.open(folder / "job.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    os.chdir(folder)
    os.environ.update(GLOO_SOCKET_IFNAME="lo", RANK=str(rank), WORLD_SIZE=str(world))
    os.environ.update(LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE=str(world))
    start, store = dist.init_process_group, dist.FileStore(str(folder / "store"), world)
    limit = {"timeout": datetime.timedelta(seconds=timeout)} if timeout else {}
    dist.init_process_group = lambda *_, **__: start(
        "gloo", store=store, rank=rank, world_size=world, **limit
    )
    dist.new_group = functools.partial(dist.new_group, **limit)
    threading.Thread(target=lambda: (os.read(alarm, 1), write_dump(folder, rank))).start()
    sys.argv = [str(word) for word in words]
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
        # Gloo retires a call a moment after it has returned.
        for _ in range(100):
            if b'"retired":false' not in c10d._dump_fr_trace_json(True, False):
                break
            time.sleep(0.01)
        (folder / f"ended_{rank}").touch()
    except Exception:
        sys.excepthook(*sys.exc_info())
    write_dump(folder, rank)
    if stays:
        signal.pause()


def activity_of(pid):
    """Equal from one moment to the next only if the process sleeps. None once it has ended."""
    with contextlib.suppress(OSError):
        tasks = Path(f"/proc/{pid}/task")
        states = [each.read_text().rpartition(") ")[2][0] for each in tasks.glob("*/stat")]
        if states == ["Z"]:
            return None
        return set(states) == {"S"} and (tasks / str(pid) / "schedstat").read_text()
    return False


def run(folder, world, words, stays=False, timeout=None):
    """Returns whether every rank got to its end. With `stays`, no rank closes its connections.

    With a `timeout` in seconds, stuck ranks are left to raise. Otherwise they dump while they wait.
    """
    (folder / "dumps").mkdir(parents=True)
    alarm, bell = os.pipe()
    pids = [
        forked_python.fork(run_rank, folder, rank, world, words, stays, timeout, alarm)
        for rank in range(world)
    ]
    deadline, quiet, before = time.monotonic() + MOST_SECONDS, 0, None
    while quiet < QUIET_POLLS and time.monotonic() < deadline:
        time.sleep(0.01)
        now = [activity_of(pid) for pid in pids]
        if all(each is None or (folder / f"ended_{r}").exists() for r, each in enumerate(now)):
            break
        if timeout:
            quiet = QUIET_POLLS * all(
                each is None or (folder / f"dumps/trace_{r}").exists() for r, each in enumerate(now)
            )
        # Gloo's own thread wakes now and then, so a poll that sees it awake only does not count.
        elif False not in now:
            quiet, before = (quiet + 1) * (now == before), now
    os.write(bell, b"x" * world)
    for rank, pid in enumerate(pids):
        while activity_of(pid) is not None and not (folder / f"dumps/trace_{rank}").exists():
            time.sleep(0.005)
    # All stop before any dies, or the others would log that it has.
    for number in signal.SIGSTOP, signal.SIGKILL:
        for pid in pids:
            os.kill(pid, number)
    for pid in pids:
        os.waitpid(pid, 0)
    os.close(alarm)
    os.close(bell)
    return len(list(folder.glob("ended_*"))) == world
