"""launch against what real NCCL did with each case of nccl_cases.py."""

import json
from pathlib import Path

import nccl_cases
from launch_case import LaunchCase

LINES = Path(__file__).with_name("nccl_outcomes.txt").read_text().splitlines()[1:]
OUTCOMES = dict(line.rsplit(" ", 1) for line in LINES)


def runs_alone(case):
    """Whether it spoils later cases: by a finding, or by an error after a part has been sent."""
    call, _, outward, *_ = case.split()
    if OUTCOMES[case] == "raises":
        return call in ("gather", "scatter", "ring") and outward != "plain"
    return OUTCOMES[case] == "wrong" or outward in nccl_cases.CHANGES


class Nccl(LaunchCase):
    def outcomes_of(self, *cases):
        """The first finding's check in place of all, if there is one."""
        done = self.command("--json", "--world", 2, nccl_cases.__file__, *cases)
        (run,) = json.loads(done.stdout)["runs"]
        if run["verdict"] != "pass":
            return [run["findings"][0]["check"]]
        answers = zip(*(each["stdout"].splitlines() for each in run["outputs"]), strict=True)
        return ["raises" if "raises" in pair else nccl_cases.checksum(pair) for pair in answers]

    def test_the_record_has_every_case(self):
        self.assertEqual(list(OUTCOMES), [" ".join(case) for case in nccl_cases.cases()])

    def test_calls_give_nccls_values_and_raise_where_it_does(self):
        expected = {case: each for case, each in OUTCOMES.items() if not runs_alone(case)}
        self.assertEqual(dict(zip(expected, self.outcomes_of(*expected), strict=True)), expected)

    def test_a_call_that_nccl_gets_wrong_or_refuses_on_the_root_never_passes(self):
        for case in filter(runs_alone, OUTCOMES):
            # NCCL also moves elements between buffers of different shapes, which launch may refuse.
            allowed = {"shape-invariants", "collective-match", OUTCOMES[case]}
            if OUTCOMES[case] == "raises":
                allowed = {"raises", "no-deadlock"}
            with self.subTest(case):
                self.assertIn(*self.outcomes_of(case), allowed)
