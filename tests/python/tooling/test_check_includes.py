"""Each rule of ci/check_includes.py, on a small tree that breaks it."""

import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

SCRIPT = Path(__file__).resolve().parents[3] / "ci" / "check_includes.py"
STEP_INPUTS = "sim/scenario/batches/step_inputs.h"


def complaints_about(*chain):
    """Each file of the chain includes the next. "src/core/a.h" is src/shardsim/core/a.h."""
    with tempfile.TemporaryDirectory() as root:
        paths = [name.replace("src/", "src/shardsim/", 1) for name in chain]
        paths = [
            name.replace("sim/", "sim/shardsim/", 1) if name[:3] == "sim" else name
            for name in paths
        ]
        for path, included in zip(paths, [*paths[1:], None][: len(paths)], strict=True):
            spelled = included and included.removeprefix("src/").removeprefix("sim/")
            Path(root, path).parent.mkdir(parents=True, exist_ok=True)
            Path(root, path).write_text(f'#include <vector>\n#include "{spelled}"\n')
        return run_on(root)


def run_on(root):
    result = subprocess.run([sys.executable, SCRIPT, root], capture_output=True, text=True)
    assert result.returncode == bool(result.stderr), result.stderr
    return result.stderr


class CheckIncludesTest(unittest.TestCase):
    def assert_refused(self, reason, *chain):
        """The first file must be blamed for the last."""
        first, last = (name.split("/", 1)[1] for name in (chain[0], chain[-1]))
        self.assertRegex(complaints_about(*chain), f"{first}:2: brings in .*{last}, but .*{reason}")

    def test_includes_that_go_the_right_way_pass(self):
        for chain in [
            ("sim/verify/b.h", "sim/bugs/c.h", "src/train/d.h", "src/core/e.h"),
            ("sim/oracle/a.cpp", STEP_INPUTS, "src/core/b.h"),
            ("tools/run/a.cpp", "tools/cli/b.h", "sim/report/c.h"),
            ("src/train/a.cpp", "src/public.h", "src/embedding/b.h"),
        ]:
            self.assertEqual(complaints_about(*chain), "")

    def test_a_later_layer_is_refused(self):
        self.assert_refused("a later layer", "src/plan/a.cpp", "src/checkpoint/b.h")
        self.assert_refused("a later layer", "src/kernels/cuda/a.cu", "src/embedding/cuda/b.cuh")
        self.assert_refused("a later layer", "sim/checks/a.cpp", "sim/verify/b.h")
        self.assert_refused("a later layer", "sim/verify/a.cpp", "sim/report/page.h")
        self.assert_refused("a later layer", "tools/cli/a.cpp", "tools/run/b.h")

    def test_a_public_header_is_no_way_past_the_order(self):
        self.assert_refused("a later layer", "src/plan/a.cpp", "src/public.h", "src/train/b.h")

    def test_the_simulator_does_not_know_the_tools(self):
        self.assert_refused("the tools", "sim/report/a.cpp", "tools/cli/b.h")
        self.assert_refused("the tools", "sim/public.h", "tools/cli/b.h")

    def test_the_library_does_not_know_the_simulator(self):
        self.assert_refused("the simulator", "src/train/a.cpp", "sim/runtime/b.h")
        self.assert_refused("the simulator", "src/public.h", "sim/runtime/b.h")
        self.assert_refused("the simulator", "src/train/a.cpp", "src/core/b.h", "sim/public.h")

    def test_the_oracle_sees_only_what_is_listed(self):
        for layer in "os plan device comm kernels collision embedding checkpoint data".split():
            self.assert_refused("independent", "sim/oracle/a.cpp", f"src/{layer}/b.h")
        self.assert_refused("independent", "sim/oracle/a.h", STEP_INPUTS, "src/plan/b.h")
        self.assert_refused("independent", "sim/oracle/a.cpp", "src/core/traits.h")
        self.assert_refused("independent", "tools/analyze/analysis_model.cpp", "src/data/b.h")

    def test_nothing_that_judges_or_searches_knows_the_bugs(self):
        for layer in "scenario checks verify/targets fuzz report".split():
            self.assert_refused("may know them", f"sim/{layer}/a.cpp", "sim/bugs/b.h")
        self.assert_refused("may know them", "sim/fuzz/a.cpp", "sim/verify/b.h", "sim/bugs/c.h")
        analyzer = "tools/analyze/analysis_"
        self.assert_refused("may know them", f"{analyzer}checks.cpp", f"{analyzer}bugs.h")

    def test_the_product_includes_nothing_from_the_tests(self):
        self.assert_refused("outside", "src/core/a.cpp", "tests/core/b.h")

    def test_a_relative_path_is_followed(self):
        root = Path(self.enterContext(tempfile.TemporaryDirectory()))
        for name, text in [("core/a.h", "  #  include <../os/b.h>"), ("os/b.h", "")]:
            (root / "src/shardsim" / name).parent.mkdir(parents=True)
            (root / "src/shardsim" / name).write_text(text)
        self.assertIn("os/ is a later layer than src/shardsim/core/", run_on(root))

    def test_a_new_folder_needs_a_place_among_the_layers(self):
        self.assertIn("src/shardsim/new: not one of", complaints_about("src/new/a.h"))
        self.assertIn("sim/shardsim/new: not one of", complaints_about("sim/new/a.h"))

    def test_an_empty_tree_does_not_pass(self):
        self.assertIn("no sources found", complaints_about())
