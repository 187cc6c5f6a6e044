"""`--target torchrec` as a user meets it: factories, scripts, skips, and its processes."""

import os
import signal
import subprocess
import sys
import tempfile
import time
import unittest
from pathlib import Path

from peer_support import (
    FRESH_PYTHON,
    PROGRAM,
    ROOT,
    findings,
    imported_packages,
    run_script,
    shardsim,
    shardsim_on_torchrec,
)

FACTORIES = ROOT / "fixtures/factories"
MODEL = FACTORIES / "model.toml"


class TargetTest(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))

    def run_model(self, *arguments, cwd=FACTORIES, **environment):
        return shardsim_on_torchrec("run", MODEL, *arguments, cwd=cwd, **environment)

    def with_factory(self, body, *arguments, **environment):
        (self.folder / "mine.py").write_text(
            "import os, time\n"
            "from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder\n"
            f"def make(model, device):\n    {body}\n"
        )
        return self.run_model("--factory", "mine:make", *arguments, cwd=self.folder, **environment)


class Factories(TargetTest):
    def test_a_right_one_passes_under_its_own_plan(self):
        status, result = self.run_model(
            *("--factory", "my_sharding:planned", "--world", "1..3"),
            *("--require", "reference-forward,reference-update,exact-cover"),
            **FRESH_PYTHON,
        )
        self.assertEqual(status, 0, result)
        for run in result["runs"]:
            self.assertEqual(run["tables"][0]["sharding_type"], "column_wise")

    def test_a_faulty_sharder_is_caught_where_its_fault_shows(self):
        status, result = self.run_model("--factory", "my_sharding:faulty", "--world", "2,3")
        self.assertEqual(status, 1)
        self.assertEqual([run["ok"] for run in result["runs"]], [True, False])
        self.assertEqual(findings(result)[0]["check"], "reference-forward")

    def test_fuzz_shrinks_it_to_a_script_that_fails_until_it_is_fixed(self):
        status, result = shardsim(
            *("fuzz", "--around", MODEL, "--target", "torchrec", "--world", "3", "--cases", "4"),
            *("--factory", "my_sharding:faulty", "--fail-fast", "--out", self.folder),
            cwd=FACTORIES,
        )
        self.assertEqual(status, 1)
        script = Path(result["failures"][0]["script"])
        self.assertEqual(imported_packages(script), {"torch", "torchrec", "my_sharding"})
        done = subprocess.run(
            [sys.executable, script],
            env=os.environ | {"PYTHONPATH": str(FACTORIES)},
            capture_output=True,
            text=True,
            check=False,
        )
        self.assertEqual(done.returncode, 1)
        self.assertRegex(done.stderr, r"AssertionError: expected \S+, actual \S+")

        fixed = "faulty = lambda model, device: []"
        script.write_text(script.read_text().replace("from my_sharding import faulty", fixed))
        status, output = run_script(script)
        self.assertEqual(status, 0, output)

    def test_the_sharders_own_optimizer_settings_are_what_is_checked(self):
        script = self.folder / "repro.py"
        body = 'return [EmbeddingBagCollectionSharder(fused_params={"learning_rate": 0.25})]'
        status, result = self.with_factory(body, "--script", script)
        self.assertEqual((status, findings(result)[0]["check"]), (1, "reference-update"))
        for rate, expected in (("0.25", 1), ("0.5", 0)):
            inline = (self.folder / "mine.py").read_text().replace("0.25", rate)
            variant = self.folder / "variant.py"
            variant.write_text(script.read_text().replace("from mine import make", inline))
            self.assertEqual(run_script(variant)[0], expected)

    def test_a_plan_with_the_other_kernel_is_not_passed_as_fused(self):
        status, result = self.with_factory(
            "from torchrec.distributed import sharding_plan as p; "
            'part = {"item": p.table_wise(rank=0, compute_kernel="dense")}; '
            'part = p.construct_module_sharding_plan(model["pooled"], part, device_type="cpu"); '
            'return [], __import__("torchrec").distributed.types.ShardingPlan({"sparse.ebc": part})'
        )
        self.assertEqual(status, 1)
        self.assertIn('compute_kernel = "fused"', findings(result)[0]["message"])

    def test_a_sharder_that_is_never_called_is_a_finding(self):
        status, result = self.with_factory(
            'Mine = type("Mine", (EmbeddingBagCollectionSharder,), {"module_type": dict}); '
            "return [EmbeddingBagCollectionSharder(), Mine()]"
        )
        self.assertEqual(status, 1)
        self.assertIn("Mine is never called", findings(result)[0]["message"])

    def test_a_sequence_sharders_optimizer_type_is_what_is_checked(self):
        status, result = self.with_factory(
            "from fbgemm_gpu.split_embedding_configs import EmbOptimType as T; "
            "from torchrec.distributed.embedding import EmbeddingCollectionSharder as S; "
            'return [S(fused_params={"optimizer": T.EXACT_ADAGRAD})]',
            *("--set", "tables.item.pooling=none"),
        )
        self.assertEqual(status, 1)
        self.assertIn("publishes 2 tensors", findings(result)[0]["message"])

    def test_a_plan_that_cuts_a_table_off_from_its_fused_params_is_a_finding(self):
        status, result = self.with_factory(
            "from torchrec.distributed import sharding_plan as p, types; "
            'part = {"item": p.data_parallel()}; '
            'part = p.construct_module_sharding_plan(model["pooled"], part); '
            'sharder = EmbeddingBagCollectionSharder(fused_params={"learning_rate": 0.5}); '
            'return [sharder], types.ShardingPlan({"ebc": part})'
        )
        self.assertEqual(status, 1)
        self.assertIn("fused_params never train it", findings(result)[0]["message"])

    def test_one_that_cannot_be_called_is_bad_input(self):
        status, result = self.run_model("--factory", "my_sharding:absent")
        self.assertEqual(status, 2)
        self.assertIn("absent(model, device)", str(result["error"]))


class Differences(TargetTest):
    def test_a_shared_bags_gradients_may_be_divided_before_they_cancel(self):
        scenario = ROOT / "fixtures/peers/late-mean-variable-batch.toml"
        status, result = shardsim_on_torchrec("run", scenario)
        self.assertEqual(status, 0, result)


class Collections(TargetTest):
    def test_a_row_wise_mean_harms_only_its_own_collection(self):
        scenario, script = self.folder / "model.toml", self.folder / "repro.py"
        table = '[[tables]]\nname = "{}"\nnum_embeddings = 9\nembedding_dim = 4\n{}\n'
        scenario.write_text(
            table.format("mean", 'pooling = "mean"\nsharding_type = "row_wise"\ncollection = "a.b"')
            + table.format("sum", 'sharding_type = "table_wise"')
        )
        self.assertEqual(shardsim_on_torchrec("run", scenario)[0], 0)
        together = ("--set", "tables.sum.collection=a.b", "--script", script)
        self.assertEqual(shardsim_on_torchrec("run", scenario, *together)[0], 1)
        self.assertIn("AssertionError: expected", run_script(script)[1])


class TeamCi(TargetTest):
    def test_the_script_passes_a_healthy_table(self):
        done = subprocess.run(
            [ROOT / "examples/ci/check-sharding.sh", FACTORIES, "--target", "torchrec"],
            cwd=self.folder,
            env=os.environ | {"WORLDS": "2", "FUZZ_CASES": "2"},
            capture_output=True,
            text=True,
            check=False,
        )
        self.assertEqual(done.returncode, 0, done.stdout + done.stderr)


class Skips(TargetTest):
    def test_what_needs_cuda_is_skipped_and_not_passed(self):
        status, result = self.run_model(
            *("--set", "optimizer.type=rowwise_adagrad"),
            *("--set", "tables.item.managed_collision.kind=mch"),
            CUDA_VISIBLE_DEVICES="",
        )
        self.assertEqual(status, 3)
        self.assertIn("needs CUDA", result["runs"][0]["skipped"])


class Processes(TargetTest):
    def test_a_rank_that_dies_is_named_and_the_next_world_runs(self):
        status, result = self.with_factory(
            'return os.abort() if os.environ["RANK"] == "2" else []', "--world", "3,2"
        )
        self.assertEqual(status, 1)
        by_world = {run["world_size"]: run for run in result["runs"]}
        self.assertTrue(by_world[2]["ok"])
        self.assertEqual(by_world[3]["findings"][0]["ranks"], [2])
        self.assertIn("signal 6", by_world[3]["findings"][0]["message"])

    def test_a_hang_and_a_mismatch_are_explained_by_the_factorys_line(self):
        for check, call in [("no-deadlock", "recv(x, 0)"), ("collective-match", "all_reduce(x)")]:
            status, result = self.with_factory(
                "import torch, torch.distributed as d; x = torch.ones(1); "
                f"d.get_rank() and d.{call}; return []"
            )
            (finding,) = findings(result)
            self.assertEqual((status, finding["check"]), (1, check))
            self.assertRegex(finding["message"], "rank 1 .*mine.py:4 in make")

    def test_ranks_open_no_port_and_end_with_a_killed_shardsim(self):
        (self.folder / "mine.py").write_text(
            "import os, time\ndef make(model, device):\n"
            '    open(f"{os.getpid()}.rank", "w").close()\n    time.sleep(600)\n'
        )
        command = [PROGRAM, "run", MODEL, "--target", "torchrec", "--factory", "mine:make"]
        with subprocess.Popen(
            command, cwd=self.folder, env=os.environ | FRESH_PYTHON, stdout=subprocess.DEVNULL
        ) as program:
            try:
                wait_until(lambda: len(list(self.folder.glob("*.rank"))) == 2)
                pids = [int(path.stem) for path in self.folder.glob("*.rank")]
                self.assertEqual({a for pid in pids for a in listening(pid)}, set())
            finally:
                program.send_signal(signal.SIGKILL)
        wait_until(lambda: not any(is_running(pid) for pid in pids))


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError
        time.sleep(0.1)


def is_running(pid):
    try:
        return "State:\tZ" not in Path(f"/proc/{pid}/status").read_text()
    except (FileNotFoundError, ProcessLookupError):
        return False


def listening(pid):
    """The addresses, in the kernel's notation, on which this process accepts connections."""
    sockets = {os.readlink(path) for path in Path(f"/proc/{pid}/fd").iterdir()}
    rows = [
        line.split()
        for table in Path(f"/proc/{pid}/net").glob("tcp*")
        for line in table.read_text().splitlines()[1:]
    ]
    return [r[1].partition(":")[0] for r in rows if r[3] == "0A" and f"socket:[{r[9]}]" in sockets]
