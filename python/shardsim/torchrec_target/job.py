"""The target's ranks under `shardsim launch`, which explains a hang or a mismatch at once.

Requests and answers are files. Rank 0 waits for a request on a pipe, and the others for rank 0 in a
barrier, where the simulator sees them. Run as a module, this file is a rank.
"""

import json
import os
import pickle
import select
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from shardsim.protocol import Json
from shardsim.ranks import RankFailure, describe

_KINDS = {"no-deadlock": "hang", "collective-match": "mismatch"}


class Job:
    """It answers requests until it is closed or fails, as Ranks does."""

    def __init__(self, command: list[str], world_size: int, local_world_size: int) -> None:
        """`command` is `launch`, with flags."""
        self._folder, self._world_size = Path(tempfile.mkdtemp(prefix="shardsim-")), world_size
        for name in ("asked", "answered"):
            os.mkfifo(self._folder / name)
        self._asked, self._answered = (
            os.open(self._folder / name, os.O_RDWR) for name in ("asked", "answered")
        )
        sizes = [f"--world={world_size}", f"--ranks-per-host={local_world_size}"]
        self._process = subprocess.Popen(
            [*command, "--json", *sizes, "-m", __name__, self._folder],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
        )
        self.document: Json = {}  # The result of `launch`, once it has ended.

    def ask(self, request: object) -> list[Any]:
        self._send(request)
        ends: list[Any] = [self._answered, self._process.stdout]
        if self._answered not in select.select(ends, [], [])[0]:
            self._wait()
            raise self._failure()
        os.read(self._answered, 1)
        return [_load(self._folder / f"answer-{rank}") for rank in range(self._world_size)]

    def close(self) -> None:
        self._send(None)
        self._wait()
        os.close(self._asked)
        os.close(self._answered)
        shutil.rmtree(self._folder)

    def _send(self, request: object) -> None:
        (self._folder / "request").write_bytes(pickle.dumps(request))
        os.write(self._asked, b".")

    def _wait(self) -> None:
        if self._process.returncode is None:
            self.document = json.loads(self._process.communicate()[0] or "{}")
            for run in self.document.get("runs", ()):
                print(*(each["stdout"] + each["stderr"] for each in run["outputs"]), sep="", end="")

    def _failure(self) -> RankFailure:
        paths = (self._folder / f"error-{rank}" for rank in range(self._world_size))
        raised = {rank: _load(path) for rank, path in enumerate(paths) if path.exists()}
        for first in raised.values():
            alike = [rank for rank, each in raised.items() if each.kind == first.kind]
            return RankFailure(first.message, first.kind, alike)
        for run in self.document.get("runs", ()):
            for finding in run["findings"]:
                kind = _KINDS.get(finding["check"], finding["check"])
                return RankFailure(finding["message"], kind, finding["ranks"])
            for note in run["unchecked"]:
                return RankFailure(note["message"], note["kind"], [])
        cause = self.document.get("error", {}).get("message", "it gave no result")
        return RankFailure(f"launch could not run the ranks: {cause}", "launch", [])


def _load(path: Path) -> Any:
    return pickle.loads(path.read_bytes())


def serve(folder: Path) -> None:
    import torch
    import torch.distributed as dist

    from shardsim.torchrec_target.rank import RankProgram

    dist.init_process_group("gloo")
    # A rank that is done early must not meet TorchRec's calls on the default group.
    rank, between_requests = dist.get_rank(), dist.new_group()
    asked, answered = (os.open(folder / name, os.O_RDWR) for name in ("asked", "answered"))
    answer = RankProgram(torch.device("cpu"))
    while True:
        if rank == 0:
            os.read(asked, 1)
        dist.barrier(between_requests)
        if (request := _load(folder / "request")) is None:
            return
        try:
            (folder / f"answer-{rank}").write_bytes(pickle.dumps(answer(request)))
        except Exception as error:
            (folder / f"error-{rank}").write_bytes(pickle.dumps(describe(error)))
            raise
        dist.barrier(between_requests)
        if rank == 0:
            os.write(answered, b".")


if __name__ == "__main__":
    serve(Path(sys.argv[1]))
