"""Usage: watched_target PROGRAM LOG

The TorchRec target, with launch's checks of values on. It logs what they make of each launch.
"""

import contextlib
import json
import os
import sys

from shardsim import protocol
from shardsim.torchrec_target import target
from shardsim.torchrec_target.job import Job


class LoggedJob(Job):
    def close(self):
        super().close()
        (run,) = self.document["runs"]
        parts = [part for line in run["verified"] for part in line.split(": ")[-1].split(", ")]
        gaps = [each["message"].split(": ", 1)[-1] for each in run["not_covered"][1:]]
        with open(sys.argv[2], "a") as log:
            log.write(
                json.dumps({"findings": run["findings"], "parts": parts, "gaps": gaps}) + "\n"
            )


if __name__ == "__main__":
    os.environ["SHARDSIM_CHECK_TARGET_VALUES"] = "1"
    target.Job = LoggedJob
    with contextlib.closing(target.Target(sys.argv[1])) as watched:
        protocol.serve(watched.answer)
