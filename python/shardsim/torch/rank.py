"""Runs the script in a forked process, as `python` would, and reports how it ends."""

import atexit
import contextlib
import faulthandler
import gc
import importlib.machinery
import io
import multiprocessing.context
import multiprocessing.spawn
import multiprocessing.util
import os
import random
import runpy
import signal
import sys
import threading
import time
import traceback
import types
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

import torch

from shardsim.protocol import Json
from shardsim.torch import frames, link, races, work
from shardsim.torch.gpu import devices, places, visible
from shardsim.torch.link import file_of, process
from shardsim.torch.patches import Original, around
from shardsim.torch.values import coverage, replicas

DUMP_SIGNAL = signal.SIGRTMIN + 7
_WATCHER = races.Watcher()  # torch 2.10 frees a popped mode too early if nothing else holds it.
_spawn_count = _join_count = 0


def tail_of(path: Path, most_bytes: int) -> str:
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - most_bytes))
        return file.read().decode(errors="replace")
    return ""


def last_errors_of(pid: int) -> str:
    lines = tail_of(file_of(pid, "err"), 2000).strip().splitlines()[-4:]
    return "".join(f"\n  | {line}" for line in lines)


def _open(pid: int, kind: str) -> int:
    return os.open(file_of(pid, kind), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)


def _write_output_to(pid: int) -> None:
    for number, kind in ((1, "out"), (2, "err")):
        os.dup2(descriptor := _open(pid, kind), number)
        os.close(descriptor)


def _keep_own_files() -> None:
    _write_output_to(os.getpid())
    stack = _open(os.getpid(), "stack")
    faulthandler.enable(stack)
    faulthandler.register(DUMP_SIGNAL, stack)


def _reseed(number: int) -> None:
    """Forks share their random state, which would hide an initialisation that has no seed."""
    random.seed(f"{process.settings['seed']} {number}")
    seed = random.getrandbits(32)
    torch.default_generator.manual_seed(seed)
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed(seed)


def refuse_child() -> NoReturn:
    message = "started ranks of its own. Add --spawns, to run it once and let it."
    link.stop({"unchecked": "--spawns", "message": message})


def join(rank: int, world_size: int) -> int:
    """The script has called init_process_group. Returns a number that no earlier world has had."""
    global _join_count
    if process.role == "rank":
        claim = f"called init_process_group as rank {rank} of {world_size}"
        if world_size != process.world_size:
            message = f"{claim}, in a world of {process.world_size}. Let it read WORLD_SIZE."
            link.stop({"unchecked": "--world", "message": message})
        if rank != process.rank:
            link.fail("collective-match", f"{claim}, which is another process's rank")
        _join_count += 1
        return _join_count
    if rank == 0 and process.role == "spawned":
        # What the script prints after its ranks have ended belongs with rank 0's.
        link.flush_output()
        earlier = [file_of(os.getpid(), kind).read_bytes() for kind in ("out", "err")]
        _write_output_to(process.settings["script_pid"])
        for number, kind in ((1, "out"), (2, "err")):
            os.write(number, earlier[number - 1])
            os.truncate(file_of(os.getpid(), kind), 0)
    process.role, process.rank, process.world_size = "spawned", rank, world_size
    process.thread = threading.get_ident()
    return int(link.ask("join", {"world_size": world_size})[0]["world"])


def leave(place: Json | None) -> None:
    """The rank will make no more calls."""
    link.flush_output()
    while process.at_end:
        process.at_end.pop(0)()
    replicas.claim_saves()
    # Sends, receives and stores order ranks too, in ways that the positions do not show.
    accesses = [] if process.counts["pairwise_calls"] else process.file_accesses
    summary = {"counts": process.counts, "records": process.records} | coverage.summary()
    summary |= {"unwaited": work.unwaited_calls(), "file_accesses": accesses}
    link.ask("end", summary | {"place": place})
    process.rank, process.thread = -1, 0
    for each in (process.counts, process.positions, process.records, process.file_accesses):
        each.clear()
    work.forget_all()


def _failure_of(error: BaseException) -> Json | None:
    if not isinstance(error, SystemExit):
        traceback.print_exception(error)
        return frames.stop_for(error)
    if error.code in (None, 0):
        return None
    if (
        error.__context__
        and "/torch/multiprocessing/" in traceback.format_tb(error.__traceback__)[-1]
    ):
        return _failure_of(error.__context__)  # mp.spawn turns an error into an exit.
    said = last_errors_of(os.getpid()) if isinstance(error.code, int) else f"\n  | {error.code}"
    message = f"exited with status {error.code if isinstance(error.code, int) else 1}{said}"
    return {"check": "rank-error", "message": message, "place": frames.place_of_error(error)}


def _report_end(error: BaseException | None) -> None:
    if error is not None and (failure := _failure_of(error)):
        link.stop(failure)


def _flush_open_files() -> None:
    """A fork leaves without the teardown in which Python would close them."""
    for each in gc.get_objects():
        if issubclass(type(each), io.TextIOWrapper | io.BufferedWriter | io.BufferedRandom):
            with contextlib.suppress(OSError, ValueError):
                each.flush()


@contextlib.contextmanager
def _observed() -> Iterator[None]:
    # Pushed directly, the watcher sets none of the flags by which PyTorch tells that it is traced.
    torch._C._push_on_torch_dispatch_stack(_WATCHER)
    try:
        with places.Mapper():
            yield
    finally:
        torch._C._pop_torch_dispatch_stack(None)


def _run_script() -> None:
    script, main = process.settings["script"], types.ModuleType("__main__")
    sys.modules["__main__"], sys.argv = main, [script, *process.settings["arguments"]]
    if process.settings["is_module"]:
        runpy._run_module_as_main(script)  # type: ignore[attr-defined]
        return
    main.__file__ = path = os.path.abspath(script)
    main.__loader__ = importlib.machinery.SourceFileLoader("__main__", path)
    exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), vars(main))


def run(rank: int, world_size: int) -> NoReturn:
    """A negative rank is the script that starts its own."""
    process.role, process.rank = "script" if rank < 0 else "rank", rank
    process.world_size, process.thread = world_size, threading.get_ident()
    process.settings["script_pid"] = os.getpid()
    _keep_own_files()
    # What was made before the fork, such as a package's temporary folder, is all ranks'.
    for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
        finalizer.atexit = False
    _reseed(rank)
    visible.hide_empty_list()
    link.ask("join", {"world_size": world_size})
    ending, pid = None, os.getpid()
    with _observed():
        try:
            _run_script()
        except BaseException as error:
            ending = error
        if os.getpid() != pid:  # A child of os.fork has come to the script's end.
            link.flush_output()
            link.exit_at_once(int(bool(ending and _failure_of(ending))))
        _report_end(ending)
        threading._shutdown()  # type: ignore[attr-defined]
        atexit._run_exitfuncs()
    _flush_open_files()
    leave(None if ending is None else frames.place_of_error(ending))
    link.exit_at_once(0)


def _after_fork() -> None:
    if process.role == "helper":
        return
    link.forget_sockets()
    process.claims, process.pending_stop, process.may_be_ahead = [], None, False
    work.forget_all()
    is_scripts = process.settings["spawns"] and os.getppid() == process.settings["script_pid"]
    process.role = "spawned" if is_scripts else "helper"
    process.rank, process.thread = -1, 0
    if process.role == "spawned":
        _keep_own_files()
    else:
        faulthandler.disable()


def _bootstrap(original: Original, child: Any, /, *args: Any, **kwargs: Any) -> int:
    """The body of a multiprocessing.Process."""
    if process.role != "spawned":
        return int(original(child, *args, **kwargs))

    def run_child(run: Original) -> None:
        try:
            run()
        except BaseException as error:
            _report_end(error)
            raise

    around(child, "run", run_child)
    status = int(original(child, *args, **kwargs))
    if process.rank >= 0:
        leave(None)
    return status


def _spawn(original: Original, path: str, words: Sequence[str], descriptors: Any) -> int:
    """The start method "spawn", without a new interpreter, which would not be observed.

    The child still imports the user's modules afresh, and gets its work by pickle.
    """
    global _spawn_count
    if "--multiprocessing-fork" not in words:
        return int(original(path, words, descriptors))
    _spawn_count += 1
    if pid := os.fork():
        return pid
    status = 1
    try:
        # Replaces a pool of threads that the fork lost, before two threads can race to.
        torch.set_num_threads(torch.get_num_threads())
        _reseed(_spawn_count + (1 << 20))
        devices.start_afresh()
        for name, module in list(sys.modules.items()):
            if frames.is_users(vars(module).get("__file__") or "<") and name != "__main__":
                del sys.modules[name]
        sys.modules["__main__"] = types.ModuleType("__main__")
        sys.argv = ["-c", "--multiprocessing-fork"]
        exec(words[words.index("-c") + 1], {})
    except SystemExit as ending:
        status = ending.code if isinstance(ending.code, int) else 1
    except BaseException as error:
        if process.role == "spawned":
            _report_end(error)
        traceback.print_exception(error)
    finally:
        _flush_open_files()
        link.exit_at_once(status)


def _exit(original: Original, status: int) -> None:
    if process.thread != 0 and process.thread == threading.get_ident():
        if status != 0:
            link.fail("rank-error", f"exited with status {status}{last_errors_of(os.getpid())}")
        leave(frames.here())
    original(status)


def _waitpid(original: Original, *args: Any) -> Any:
    """Only the script can learn how one of its own ranks has ended."""
    pid, status = original(*args)
    if pid > 0 and process.role == "script":
        file_of(pid, "status").write_text(str(status))
    return pid, status


def _sleep(original: Original, seconds: float) -> None:
    """A rank that sleeps is usually waiting for another, which must then be let run."""
    caller = sys._getframe(2).f_code.co_filename
    is_scheduled = process.rank >= 0 and process.thread == threading.get_ident()
    if is_scheduled and seconds >= 0 and not frames.is_standard(caller):
        deadline = time.monotonic() + seconds
        work.pause(seconds)
        seconds = max(0.0, deadline - time.monotonic())
    original(seconds)


def _run_thread(original: Original, thread: threading.Thread) -> None:
    with _observed():
        original(thread)


def install() -> None:
    os.register_at_fork(after_in_child=_after_fork)
    around(multiprocessing.process.BaseProcess, "_bootstrap", _bootstrap)
    around(multiprocessing.util, "spawnv_passfds", _spawn)
    context: Any = multiprocessing.context
    context.ForkServerProcess._Popen = staticmethod(context.SpawnProcess._Popen)
    around(os, "_exit", _exit)
    around(os, "waitpid", _waitpid)
    around(time, "sleep", _sleep)
    around(threading.Thread, "_bootstrap_inner", _run_thread)
