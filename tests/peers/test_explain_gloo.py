"""explain on the dumps and logs of real gloo jobs, beside PyTorch's own analyzer.

EXPLAIN_SEED and EXPLAIN_PROGRAMS choose other and more programs, and `python -m unittest` shows the
scores. With EXPLAIN_WAITS=1, every hung job is left to time out before it dumps.
"""

import contextlib
import io
import json
import logging
import os
import pickle
import re
import subprocess
from collections import Counter

import gloo_dumps
import random_collectives
from launch_case import PROGRAM, ROOT, LaunchCase
from torch.distributed.flight_recorder import fr_trace

SEED = int(os.environ.get("EXPLAIN_SEED", 0))
COUNT = int(os.environ.get("EXPLAIN_PROGRAMS", 20))
WAITS = os.environ.get("EXPLAIN_WAITS") == "1"
TIMEOUT = 3
FALSELY_CLEARED = "cleared, though it failed"
MISTAKES = "skip repeat operation dtype shape operator root split group raise".split()
# It leaves files that name the rank in which the mistake is planted, and the call.
PLANTING = """
import pathlib, sys
import random_collectives as program
plant = program.plant
def noting(mistake, step, is_culprit, *rest):
    if is_culprit:
        pathlib.Path("culprit").write_text(str(program.dist.get_rank()))
    pathlib.Path(step.call).touch()
    times = plant(mistake, step, is_culprit, *rest)
    pathlib.Path(step.call).touch()
    return times
program.plant = noting
program.main(*sys.argv[1:])
"""
RECEIVING = """
dist.all_reduce(torch.ones(2))
if sys.argv[1] == "hangs":
    dist.recv(torch.ones(2), 1 - rank)
"""


def timeless(path):
    dump = pickle.loads(path.read_bytes())
    for entry in dump["entries"]:
        del entry["time_created_ns"], entry["thread_id"]
    return dump


def explained(*paths):
    done = subprocess.run([PROGRAM, "explain", "--json", *paths], capture_output=True, text=True)
    return json.loads(done.stdout)


def outcome_of(result, culprits):
    if "error" in result:
        return "no evidence"
    if result["verdict"] != "fail":
        return {"pass": "cleared", "unchecked": "unchecked"}[result["verdict"]]
    finding = result["findings"][0]
    ranks = set(finding["ranks"])
    if finding["tie"]:
        waiting = {rank for wait in result["waits"] for rank in wait["waiting"]}
        return "tie" if culprits & (ranks | waiting) else "wrong"
    return "fault without a rank" if not ranks else "blamed" if ranks == culprits else "wrong"


def pytorchs_outcome(dumps, culprits):
    output = io.StringIO()
    handler = logging.StreamHandler(output)
    logger = logging.getLogger("Flight Recorder")
    logger.handlers = [handler]
    try:
        with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
            fr_trace.main([str(dumps), "--allow-incomplete-ranks"])
    except Exception as error:
        return f"raised {type(error).__name__}"
    named = re.search(r"(?:missing ranks: {|Culprit rank )([\d, ]+)", output.getvalue())
    if not named:
        return "named nobody"
    return "blamed" if set(map(int, re.findall(r"\d+", named[1]))) == culprits else "wrong"


class RealGloo(LaunchCase):
    def outcomes_of(self, seed, timeout=None):
        """From the dumps, from the dumps and the log, and PyTorch's."""
        self.write(PLANTING, backend=None)
        folder, mistake = self.folder / f"{seed}-{timeout}", MISTAKES[seed % len(MISTAKES)]
        words = [self.folder / "train.py", seed, 1, mistake]
        has_ended = gloo_dumps.run(folder, 3 + seed % 3, words, seed // 10 % 2 == 1, timeout)
        culprits = {int((folder / "culprit").read_text())}
        dumps, log = folder / "dumps", folder / "job.log"
        ours = [outcome_of(explained(*paths), culprits) for paths in ([dumps], [dumps, log])]
        ours = [FALSELY_CLEARED if each == "cleared" and not has_ended else each for each in ours]
        return *ours, pytorchs_outcome(dumps, culprits)

    def assert_right_after_timeouts(self, seed):
        from_dumps, with_log, _ = self.outcomes_of(seed, TIMEOUT)
        self.assertNotEqual(from_dumps, "wrong")
        self.assertNotIn(with_log, ["wrong", FALSELY_CLEARED])

    def test_a_planted_mistake_never_leads_to_another_rank(self):
        scores = {name: Counter() for name in ("dumps", "dumps and log", "PyTorch")}
        for seed in range(SEED, SEED + COUNT):
            outcomes = self.outcomes_of(seed, TIMEOUT if WAITS else None)
            for score, outcome in zip(scores.values(), outcomes, strict=True):
                score[outcome] += 1
            if {"wrong", FALSELY_CLEARED}.isdisjoint(outcomes[:2]):
                continue
            with self.subTest(seed=seed, outcomes=outcomes):
                # Only a send or a receive leaves no trace until it times out.
                self.assertTrue(list(self.folder.glob(f"{seed}-*/ring")))
                self.assert_right_after_timeouts(seed)
        print(*(f"{name}: {dict(score)}" for name, score in scores.items()), sep="\n")
        self.assertGreaterEqual(scores["dumps and log"]["blamed"], COUNT // 5)

    def test_a_rank_that_timed_out_unseen_is_not_taken_for_idle(self):
        for seed in 16, 70:  # A wrong root, and a skipped send.
            with self.subTest(seed=seed):
                self.assert_right_after_timeouts(seed)

    def test_a_hang_in_a_receive_has_a_healthy_jobs_dumps_until_it_times_out(self):
        self.write(RECEIVING)
        records = []
        for word, timeout in ("ends", None), ("hangs", None), ("hangs", TIMEOUT):
            folder = self.folder / f"{word}-{timeout}"
            has_ended = gloo_dumps.run(folder, 2, [self.folder / "train.py", word], True, timeout)
            self.assertEqual(has_ended, word == "ends")
            records.append([timeless(path) for path in sorted(folder.glob("dumps/*"))])
        self.assertEqual(records[0], records[1])
        for paths in [folder / "dumps"], [folder / "dumps", folder / "job.log"]:
            self.assertEqual(explained(*paths)["verdict"], "unchecked")

    def test_healthy_jobs_are_cleared(self):
        theirs = Counter()
        for seed in range(SEED, SEED + COUNT // 2):
            folder = self.folder / str(seed)
            words = [random_collectives.__file__, seed, 1]
            self.assertTrue(gloo_dumps.run(folder, 2 + seed % 4, words, stays=True))
            result = explained(folder / "dumps", folder / "job.log")
            self.assertEqual(result["verdict"], "pass", (seed, result))
            theirs[pytorchs_outcome(folder / "dumps", set())] += 1
        print("PyTorch:", dict(theirs))

    def run_known(self, name, form, world):
        folder = self.folder / f"{name}-{form}"
        program = ROOT / "fixtures/programs" / name / "program.py"
        has_ended = gloo_dumps.run(folder, world, [program, form], stays=True)
        result = explained(folder / "dumps", folder / "job.log")
        print(name, form, result["verdict"], [each["message"] for each in result["findings"]])
        print("PyTorch:", pytorchs_outcome(folder / "dumps", set()))
        return has_ended, result

    def test_known_faults_lead_to_the_ranks_that_launch_names(self):
        for name, world in [
            ("all-to-all-receive-sizes-assumed", 3),
            ("torchrec-dlrm-one-batch-more", 3),
            ("torchrec-scoring-files-uneven", 4),
        ]:
            with self.subTest(name):
                self.assertEqual(self.run_known(name, "fixed", world)[1]["verdict"], "pass")
                has_ended, result = self.run_known(name, "faulty", world)
                self.assertEqual((has_ended, result["verdict"]), (False, "fail"))
                program = ROOT / "fixtures/programs" / name / "program.py"
                done = self.command("--json", "--world", world, program, "faulty")
                launched = json.loads(done.stdout)["runs"][0]["findings"][0]
                finding = result["findings"][0]
                self.assertEqual(finding["check"], launched["check"])
                self.assertLessEqual(set(finding["ranks"]), set(launched["ranks"]))
                lines = {(place["rank"], place["line"]) for place in launched["where"]}
                for place in finding["where"]:
                    self.assertIn((place["rank"], place["line"]), lines)
