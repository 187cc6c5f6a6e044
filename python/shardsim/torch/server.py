"""The interpreter that imports torch once, forks the ranks of each run, and ends them.

It answers each line of JSON on its standard input with one on its standard output.
tools/launch/fork_server.cpp is the other side.
"""

import atexit
import contextlib
import ctypes
import fcntl
import gc
import importlib
import json
import multiprocessing
import os
import shlex
import shutil
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from shardsim import libraries
from shardsim.protocol import Declined, Json
from shardsim.torch import frames, link, preload

_PR_SET_CHILD_SUBREAPER = 36
# They remove the shared memory of processes that were killed, and then end by themselves.
_CLEANERS = (b"multiprocessing.resource_tracker", b"torch_shm_manager")
_CLEANING_SECONDS = 2.5
_PATCHES = ["gpu.cuda", "distributed", "files", "races", "rank", "work"]
_VALUE_CHECKS = [
    f"values.{name}" for name in ("embeddings", "parity", "pools", "replicas", "untrained")
]
# The oracle judges the target's values, so these checks run on it only to be tested against that.
_TARGET, _TARGET_CHECKS = "shardsim.torchrec_target.job", "SHARDSIM_CHECK_TARGET_VALUES"
_MOST_OUTPUT_BYTES = 1 << 20
_MOST_OTHER_OUTPUT_BYTES = 1 << 16


def _declined(kind: str, cause: str, remedy: str) -> Declined:
    return Declined({"type": "error", "kind": kind, "cause": cause, "remedy": remedy})


def _read(path: str | Path) -> bytes:
    try:
        return Path(path).read_bytes()
    except (FileNotFoundError, ProcessLookupError):
        return b""


def _children_of(pid: int) -> list[int]:
    parents = ((path, _status_of(int(path.name))) for path in Path("/proc").glob("[0-9]*"))
    return [int(path.name) for path, fields in parents if fields[1:2] == [b"%d" % pid]]


def _status_of(pid: int) -> list[bytes]:
    """The fields of /proc/PID/stat from the state on, or none."""
    return _read(f"/proc/{pid}/stat").rpartition(b")")[2].split()


def _is_cleaner(pid: int) -> bool:
    return any(name in _read(f"/proc/{pid}/cmdline") for name in _CLEANERS)


def _own_bytes(pid: int) -> int:
    """Resident memory that is not a file's."""
    resident, shared = map(int, _read(f"/proc/{pid}/statm").split()[1:3] or (0, 0))
    return (resident - shared) * os.sysconf("SC_PAGESIZE")


def _soon(get: Callable[[], Any]) -> Any:
    """What `get` gives once that is true, or after a second."""
    deadline = time.monotonic() + 1
    while not (value := get()) and time.monotonic() < deadline:
        time.sleep(0.005)
    return value


def _end_descendants() -> None:
    """This process is a subreaper, so whatever loses its parent becomes its child."""
    deadline = time.monotonic() + _CLEANING_SECONDS
    while children := _children_of(os.getpid()):
        doomed = [pid for pid in children if time.monotonic() > deadline or not _is_cleaner(pid)]
        for pid in doomed:
            os.kill(pid, signal.SIGKILL)
        for pid in doomed:
            os.waitpid(pid, 0)
        if not doomed:
            time.sleep(0.005)


def _import_torch() -> Any:
    install = f"`{shlex.quote(sys.executable)} -m pip install --upgrade torch`"
    remedy = f"Install it with {install}, or set SHARDSIM_PYTHON to the Python that you train with."
    try:
        import torch
    except ImportError as error:
        raise _declined("environment", f"launch needs PyTorch: {error}", remedy) from None
    if cause := libraries.too_old("torch"):
        raise _declined("environment", cause, remedy)
    return torch


def _find_imports(script: str, is_module: bool) -> preload.Imports:
    imports = preload.Imports()
    if not is_module:
        sys.path[0] = os.path.dirname(os.path.realpath(script))
        frames.count_as_users(os.path.abspath(script))
        imports.scan(script)
        return imports
    file = preload.file_of_module(f"{script}.__main__") or preload.file_of_module(script)
    if file is None:
        remedy = "Run it from the folder that holds the package, or set PYTHONPATH."
        raise _declined("input", f"there is no module named {script!r}", remedy)
    top = script.partition(".")[0]
    if script == _TARGET:
        frames.count_as_users(os.path.dirname(file))
        return imports
    if top != "torch":
        home = preload.file_of_module(top) or file
        frames.count_as_users(file if top == "torchrec" else home.removesuffix("__init__.py"))
    imports.scan(file, script if file.endswith("__main__.py") else script.rpartition(".")[0])
    return imports


class Server:
    """Each public method is a request."""

    def __init__(self, requests: Any, answers: Any) -> None:
        self._requests, self._answers = requests, answers
        self._settings: Json = {}
        self._pids: list[int] = []

    @contextlib.contextmanager
    def _ending_with_the_simulator(self) -> Iterator[None]:
        """Nothing is sent meanwhile, so SIGIO, which ends a process, means that it has gone."""
        flags = fcntl.fcntl(self._requests, fcntl.F_GETFL)
        fcntl.fcntl(self._requests, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(self._requests, fcntl.F_SETFL, flags | os.O_ASYNC)
        try:
            yield
        finally:
            fcntl.fcntl(self._requests, fcntl.F_SETFL, flags)

    def load(self, request: Json) -> Json:
        with self._ending_with_the_simulator():
            gc.disable()  # Imports make little garbage, and looking for it takes a tenth longer.
            torch = _import_torch()
            is_judged = request["script"] != _TARGET or _TARGET_CHECKS in os.environ
            for part in _PATCHES + _VALUE_CHECKS * is_judged:
                importlib.import_module(f"shardsim.torch.{part}").install()
            frames.name_files_from(os.getcwd())
            imports = _find_imports(request["script"], request["is_module"])
            names = ["numpy.random", *imports.installed]
            if name := preload.import_installed(names, request["left_out"]):
                return {"type": "restart", "left_out": name}
        self._settings = link.process.settings = request
        gc.freeze()  # A collection in a rank would otherwise copy every shared page.
        gc.enable()
        return {
            "torch": torch.__version__.partition("+")[0],
            "reads_a_clock": imports.reads_a_clock,
        }

    def start(self, request: Json) -> Json:
        from shardsim.torch import rank

        self._settings |= request | {"folder": tempfile.mkdtemp(prefix="shardsim-launch-")}
        # multiprocessing leaves its folder behind when it is killed.
        multiprocessing.current_process()._config["tempdir"] = self._settings["folder"]  # type: ignore[attr-defined]
        size, local_size = request["world_size"], request["device_count"]
        self._pids = []
        for number in range(size) or [-1]:
            if pid := os.fork():
                self._pids.append(pid)
                continue
            try:
                self._requests.close()
                self._answers.close()
                os.environ |= _variables_of(number, size, local_size) if size else {}
                rank.run(number, size)
            except BaseException:
                traceback.print_exc()
            finally:
                link.exit_at_once(70)
        return {"pids": self._pids}

    def death(self, request: Json) -> Json:
        """Of a process that has hung up without a word."""
        from shardsim.torch import rank

        pid = request["pid"]

        def wait_status() -> bytes:
            fields = _status_of(pid)
            return fields[-1] if fields[:1] == [b"Z"] else _read(link.file_of(pid, "status"))

        status = _soon(wait_status)
        code = os.waitstatus_to_exitcode(int(status)) if status else None
        if code is None:
            message = "closed its connection to the simulator, or replaced its program"
            return {"unchecked": "unsupported-call", "message": message}
        message = f"exited with status {code}"
        if code < 0:
            message = f"died of signal {-code} ({signal.strsignal(-code)})"
        dump = _read(link.file_of(pid, "stack")).decode().rpartition("Fatal Python error")[2]
        return {
            "check": "rank-error",
            "message": message + rank.last_errors_of(pid),
            "place": frames.place_in_dump(dump),
            "is_clean": code == 0,
        }

    def _dump(self, pid: int) -> str:
        from shardsim.torch import rank

        path = link.file_of(pid, "stack")
        with contextlib.suppress(OSError):
            os.truncate(path, 0)
            os.kill(pid, rank.DUMP_SIGNAL)
        _soon(lambda: b"rank.py" in _read(path))
        time.sleep(0.02)
        return _read(path).decode()

    def place(self, request: Json) -> Json:
        """Where a process is now."""
        return frames.place_in_dump(self._dump(request["pid"]))

    def has_started_all(self, request: Json) -> Json:
        """Whether the script only waits for its children, all of which are among these."""
        (script,) = self._pids

        def are_all_known() -> bool:
            children = [pid for pid in _children_of(script) if _status_of(pid)[:1] != [b"Z"]]
            return all(pid in request["pids"] or _is_cleaner(pid) for pid in children)

        dump = self._dump(script).splitlines() if are_all_known() else []
        is_joining = any("multiprocessing" in x and x.endswith(" in join") for x in dump)
        # It may have started another on its way to that join.
        return {"has": is_joining and are_all_known()}

    def usage(self, request: Json) -> Json:
        shared = _own_bytes(os.getpid())
        files = Path(self._settings["folder"]).glob("[0-9]*")
        return {
            "memory_bytes": shared + sum(max(_own_bytes(p) - shared, 0) for p in request["pids"]),
            "output_bytes": sum(path.stat().st_size for path in files),
        }

    def stop(self, request: Json) -> Json:
        """Ends every process. `pids` has, for each rank, those whose output is the rank's."""
        from shardsim.torch import rank

        _end_descendants()

        def output(pids: list[int], kind: str, most_bytes: int) -> str:
            return "".join(rank.tail_of(link.file_of(pid, kind), most_bytes) for pid in pids)

        outputs = [
            {
                "stdout": output(
                    pids, "out", _MOST_OTHER_OUTPUT_BYTES if i else _MOST_OUTPUT_BYTES
                ),
                "stderr": output(pids, "err", _MOST_OTHER_OUTPUT_BYTES),
            }
            for i, pids in enumerate(request["pids"])
        ]
        self.clean_up()
        return {"outputs": outputs}

    def clean_up(self) -> None:
        _end_descendants()
        if folder := self._settings.pop("folder", None):
            shutil.rmtree(folder, ignore_errors=True)


def _variables_of(rank: int, size: int, local_size: int) -> dict[str, str]:
    """Those that torchrun sets."""
    variables = {
        "RANK": rank,
        "ROLE_RANK": rank,
        "LOCAL_RANK": rank % local_size,
        "GROUP_RANK": rank // local_size,
        "WORLD_SIZE": size,
        "ROLE_WORLD_SIZE": size,
        "LOCAL_WORLD_SIZE": local_size,
        "GROUP_WORLD_SIZE": size // local_size,
        "ROLE_NAME": "default",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": 29500,
        "TORCHELASTIC_RUN_ID": "none",
        "TORCHELASTIC_RESTART_COUNT": 0,
        "TORCHELASTIC_MAX_RESTARTS": 0,
    }
    return {name: str(value) for name, value in variables.items()}


def serve() -> None:
    requests, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    server = Server(requests, answers)
    try:
        for line in requests:
            request = json.loads(line)
            try:
                answer = getattr(server, request.pop("type"))(request)
            except Declined as declined:
                answer = declined.answer
            # A file's name may hold a lone surrogate, which is not JSON.
            text = json.dumps(answer, ensure_ascii=False).encode(errors="replace")
            answers.buffer.write(text + b"\n")
            answers.flush()
    finally:
        server.clean_up()
    atexit._run_exitfuncs()
    os._exit(0)  # Tearing down torch takes most of a second.
