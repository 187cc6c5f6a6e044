"""One verified case on 8 ranks, against TorchRec spawned as its tests do, and kept alive."""

import itertools
import os
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from comparison.measure import (
    DisagreementError,
    Options,
    Result,
    Shape,
    Worker,
    interleave,
    progress,
)

MODELS = ["torchrec-test", "fuzzer-size"]  # In bench/cases.
SHARDING_TYPES = ["table_wise", "row_wise", "column_wise", "table_row_wise", "data_parallel"]
# A spawn takes much the same long time whatever the case, so only the first types are spawned.
SPAWNED_TYPES = SHARDING_TYPES[:3]
# Multiples of the scheduler's six strategies, which consecutive seeds take in turn.
RUNS_PER_ROUND = 24
RUNS_PER_SPAWN = 240


@dataclass
class Contest:
    ours: Worker
    torchrec: Worker
    record: Path

    def shape(self, model: str, sharding_type: str, spawn: bool, rounds: int) -> Shape:
        name = f"{model}, {sharding_type}"
        progress(f"verified-case: {name}, {'spawned' if spawn else 'alive'}")
        scenario = {
            "scenario": Path(__file__).parents[1] / "cases" / f"{model}.toml",
            "overrides": [f"tables.*.sharding_type={sharding_type}", "tables.*.min_partition=4"],
        }
        case = self.ours.ask(**scenario, record=self.record)

        def time_ours() -> float:
            reply = self.ours.ask(**scenario, runs=RUNS_PER_SPAWN if spawn else RUNS_PER_ROUND)
            if reply["digest"] != case["digest"]:
                raise DisagreementError(f"{name}: a timed run differs from the recorded one")
            return float(reply["seconds"])

        def time_torchrec() -> float:
            reply = self.torchrec.ask(case=case, record=self.record, spawn=spawn)
            if "failure" in reply:
                raise DisagreementError(f"{name}: {reply['failure']}")
            return float(reply["seconds"])

        if not spawn:
            time_torchrec()  # Its first case of a kind makes process groups and imports modules.
        seconds = interleave({"ours": time_ours, "torchrec": time_torchrec}, rounds)
        return Shape(name, seconds["ours"], seconds["torchrec"])


def run(options: Options) -> list[Result]:
    # Eight ranks already outnumber the cores, so more threads would only slow them.
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    types = SHARDING_TYPES[:2] if options.quick else SHARDING_TYPES
    with (
        tempfile.TemporaryDirectory() as folder,
        Worker(options.programs / "verified_case_worker") as ours,
        Worker(sys.executable, "-m", "comparison.torchrec_cases", env=environment) as torchrec,
    ):
        contest = Contest(ours, torchrec, Path(folder) / "record.json")
        rounds = 2 if options.quick else 5
        alive = {
            model: [contest.shape(model, each, spawn=False, rounds=rounds) for each in types]
            for model in MODELS
        }
        to_spawn = list(itertools.product(MODELS, SPAWNED_TYPES))[: 1 if options.quick else None]
        spawned = [contest.shape(model, each, spawn=True, rounds=1) for model, each in to_spawn]
    living_peer = "TorchRec with its workers kept alive"
    all_alive = [shape for shapes in alive.values() for shape in shapes]
    return [
        Result("verified-case", "TorchRec spawned by MultiProcessTestBase", spawned, 5000),
        Result("verified-case-workers-alive", living_peer, all_alive, 100),
        *(Result(f"verified-case-workers-alive-{m}", living_peer, alive[m]) for m in MODELS),
    ]
