"""The verdicts of ci/gpu, given scripts in place of the programs. No kernel runs here."""

import json
import os
import subprocess
import tempfile
import unittest
from pathlib import Path
from unittest.mock import patch

SCRIPT = Path(__file__).resolve().parents[3] / "ci" / "gpu"
PASSING = "echo '[  PASSED  ] 3 tests.'"
DESCRIBING = 'if [ "$1" = --describe ]; then echo "2 x mock"; exit; fi'


class CiGpuTest(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory(prefix="ci gpu $x ")))
        self.mock(shardsim="", gpu_bench=DESCRIBING, gpu_tests=PASSING)

    def mock(self, **bodies):
        for name, body in bodies.items():
            (self.folder / name).write_text(f"#!/bin/sh\n{body}\n")
            (self.folder / name).chmod(0o755)

    def run_script(self, *words):
        done = subprocess.run(
            [SCRIPT, "--json", "--programs", self.folder, "--out", self.folder / "out", *words],
            env={**os.environ, "PATH": f"{self.folder}:{os.environ['PATH']}"},
            capture_output=True,
            text=True,
        )
        return done.returncode, json.loads(done.stdout)

    def expect(self, stage, status, detail=""):
        code, report = self.run_script(stage)
        self.assertEqual(report["stages"][0]["status"], status)
        self.assertIn(detail, report["stages"][0]["detail"])
        self.assertEqual((code, report["ok"]), (1, False) if status == "fail" else (0, True))

    def test_without_a_gpu_it_exits_3_and_points_to_the_rehearsal(self):
        self.mock(gpu_bench="exit 3")
        code, report = self.run_script()
        self.assertEqual(code, 3)
        self.assertIn("--rehearse", report["error"]["message"])

    def test_a_rehearsal_says_that_it_is_not_a_gpu(self):
        _, report = self.run_script("--rehearse", "nccl", "memcheck")
        self.assertIn("NOT a GPU", report["machine"])
        self.assertEqual([stage["status"] for stage in report["stages"]], ["skipped"] * 2)

    def test_an_unknown_stage_is_bad_input(self):
        self.assertEqual(self.run_script("kernel")[0], 2)

    def test_tests_that_fail_skip_or_do_not_run_fail_the_stage(self):
        self.expect("kernels", "pass", "3 tests")
        skipping = f"{PASSING}; echo '[  SKIPPED ] 1 test.'"
        for body in (f"{PASSING}; exit 1", skipping, "echo '[  PASSED  ] 0 tests.'", "true"):
            with self.subTest(body):
                self.mock(gpu_tests=body)
                self.expect("kernels", "fail", "gpu_tests")

    def test_a_failing_fuzz_scenario_or_benchmark_fails_its_stage(self):
        self.mock(
            shardsim='case "$*" in fuzz*|*pools.toml*--device*) exit 1;; esac',
            gpu_bench=f"{DESCRIBING}; exit 1",
        )
        self.expect("fuzz", "fail", "exit status 1")
        self.expect("scenarios", "fail", "pools.toml")
        self.expect("nccl", "fail", "pools.toml")
        self.expect("step", "fail", "gpu_bench")
        self.expect("bandwidth", "fail", "gpu_bench")

    def test_scenarios_run_only_on_their_legal_worlds_and_some_must(self):
        self.mock(shardsim='case "$*" in *"--world "[1-6]" --metadata-only") exit 2;; esac')
        self.expect("scenarios", "pass")
        log = (self.folder / "out" / "scenarios.log").read_text()
        self.assertIn("pools.toml --backend sim --device cuda --world 7,8\n", log)
        self.mock(shardsim='case "$*" in *--metadata-only) exit 2;; esac')
        self.expect("scenarios", "fail", "no scenario ran")

    def test_nccl_is_skipped_where_the_machine_lacks_it(self):
        for words in ("NCCL cannot be opened: no such file", "mpirun could not be started"):
            self.mock(shardsim=f'case "$*" in *nccl*) echo {words}; exit 3;; esac')
            self.expect("nccl", "skipped")

    def test_ranks_share_a_gpu_over_nccl_only_where_there_is_one(self):
        self.mock(shardsim='echo "shares=$SHARDSIM_SHARE_GPUS $*"')
        for count, shares, worlds in (1, "1", "1,2,3"), (2, "", "1,2"):
            self.mock(gpu_bench=f"echo {count} x mock")
            self.expect("nccl", "pass")
            log = (self.folder / "out" / "nccl.log").read_text()
            self.assertRegex(log, f"shares={shares} run .*pools.toml .* --world {worlds}\n")

    def test_an_error_inside_nccl_fails_the_stage_though_it_too_exits_3(self):
        self.mock(shardsim='case "$*" in *nccl*) echo ncclGroupEnd failed; exit 3;; esac')
        self.expect("nccl", "fail", "exit status 3")

    def test_a_finding_of_any_sanitizer_tool_fails_the_stage(self):
        self.mock(**{"compute-sanitizer": 'shift 4; exec "$@"'})
        self.expect("racecheck", "pass")
        self.mock(**{"compute-sanitizer": '[ "$2" != racecheck ] || exit 1; shift 4; exec "$@"'})
        self.expect("memcheck", "pass")
        self.expect("racecheck", "fail")

    def test_a_sanitizer_that_refuses_the_device_has_checked_nothing(self):
        self.mock(**{"compute-sanitizer": "echo '========= Error: Device not supported'; exit 1"})
        self.expect("memcheck", "skipped", "does not support")

    def test_a_hung_program_fails_its_stage_at_the_deadline(self):
        self.enterContext(patch.dict(os.environ, SHARDSIM_STAGE_SECONDS="1"))
        self.mock(gpu_tests="exec sleep 600", shardsim='[ "$1" = --version ] || exec sleep 600')
        for stage in "kernels", "scenarios":
            self.expect(stage, "fail", "did not end within 1 s")

    def test_cublas_is_found_among_pythons_packages(self):
        packaged = self.folder / "site" / "nvidia" / "cu13" / "lib"
        packaged.mkdir(parents=True)
        self.enterContext(patch.dict(os.environ, PYTHONPATH=str(self.folder / "site")))
        self.mock(gpu_tests=f'echo "$LD_LIBRARY_PATH"; {PASSING}')
        self.expect("kernels", "pass")
        self.assertIn(str(packaged), (self.folder / "out" / "kernels.log").read_text())

    def test_programs_without_cuda_kernels_are_not_packed(self):
        code, report = self.run_script("--pack")
        self.assertEqual(code, 3)
        self.assertIn("without nvcc", report["error"]["message"])
