"""The steps of `shardsim reshard` that need torch. Its arguments are SOURCE and a scratch folder.

Each request is a line of JSON whose `type` names a step. The answer is `done`, `error`, or
`working`, after which the program asks to `wait`. That lets it show progress and handle signals.
"""

import os
import shutil
import sys
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path

from shardsim import protocol
from shardsim.errors import EXPECTED, failure_of
from shardsim.protocol import Json

_ANSWER_SECONDS = 0.2


class _Steps:
    """Each step removes its input, so the scratch folder holds two copies at most."""

    def __init__(self, source: Path, scratch: Path) -> None:
        self._source = source
        self._scenario = scratch / "scenario.toml"
        self._ours = scratch / "ours"
        self._theirs = scratch / "theirs"
        self._serving = scratch / "serving"
        self._worker = ThreadPoolExecutor(1)
        self._running: Future[Json] = Future()
        self._progress = ""
        self._weights: list[str] = []

    def answer(self, request: Json) -> Json:
        if request["type"] != "wait":
            step = {"import": self._import, "export": self._export, "serve": self._serve}
            self._progress = ""
            self._running = self._worker.submit(step[request["type"]])
        if not wait([self._running], _ANSWER_SECONDS).done:
            return {"type": "working", "progress": self._progress}
        try:
            return {"type": "done"} | self._running.result()
        except EXPECTED as error:
            remedy = "Set SHARDSIM_PYTHON to a Python that has it, such as the one you train with."
            return {"type": "error"} | failure_of(error, remedy)

    def _note_progress(self, done: int, total: int) -> None:
        self._progress = f": {done} of {total} shards"

    def _import(self) -> Json:
        from shardsim.bridge.checkpoint_import import import_checkpoint

        return import_checkpoint(
            self._source, self._scenario, self._ours, None, self._note_progress, for_training=False
        )

    def _export(self) -> Json:
        from shardsim.bridge.checkpoint_export import export_resharded

        result = export_resharded(self._ours, self._scenario, self._theirs, self._note_progress)
        self._weights = result.pop("weights")
        shutil.rmtree(self._ours)
        return result

    def _serve(self) -> Json:
        from shardsim.bridge.serving_file import write_serving_file

        result = write_serving_file(self._theirs, self._weights, self._serving)
        shutil.rmtree(self._theirs)
        return result


if __name__ == "__main__":
    protocol.serve(_Steps(*map(Path, sys.argv[1:])).answer)
    os._exit(0)  # The program has ended or given up, so a step that still runs is of no use.
