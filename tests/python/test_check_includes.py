"""Each rule of ci/check_includes.py, on a small tree that breaks it."""

import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

SCRIPT = Path(__file__).resolve().parents[2] / "ci" / "check_includes.py"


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
            ("sim/cli/a.cpp", "sim/runner/b.h", "sim/bugs/c.h", "src/train/d.h", "src/core/e.h"),
            ("sim/oracle/a.cpp", "sim/scenario/dealt_step.h", "src/core/b.h"),
            ("sim/targets/a.cpp", "sim/report/text.h"),
            ("src/train/a.cpp", "src/public.h", "src/sharded/b.h"),
        ]:
            self.assertEqual(complaints_about(*chain), "")

    def test_a_later_layer_is_refused(self):
        self.assert_refused("a later layer", "src/plan/a.cpp", "src/io/b.h")
        self.assert_refused("a later layer", "src/kernels/cuda/a.cu", "src/modules/cuda/b.cuh")
        self.assert_refused("a later layer", "sim/checks/a.cpp", "sim/runner/b.h")
        self.assert_refused("a later layer", "sim/runner/a.cpp", "sim/report/page.h")

    def test_a_header_that_is_open_to_all_is_no_way_round(self):
        self.assert_refused("a later layer", "src/plan/a.cpp", "src/public.h", "src/io/b.h")
        self.assert_refused("a later layer", "sim/fuzz/a.h", "sim/report/text.h", "sim/report/b.h")

    def test_the_library_does_not_know_the_simulator(self):
        self.assert_refused("the simulator", "src/train/a.cpp", "sim/runtime/b.h")
        self.assert_refused("the simulator", "src/public.h", "sim/runtime/b.h")
        self.assert_refused("the simulator", "src/train/a.cpp", "src/core/b.h", "sim/public.h")

    def test_the_oracle_sees_only_what_is_listed(self):
        for layer in "plan device tensor comm kernels modules sharded io data train".split():
            self.assert_refused("independent", "sim/oracle/a.cpp", f"src/{layer}/b.h")
        self.assert_refused(
            "independent", "sim/oracle/a.h", "sim/scenario/dealt_step.h", "src/plan/b.h"
        )

    def test_nothing_that_judges_or_searches_knows_the_bugs(self):
        for layer in "scenario checks targets fuzz report".split():
            self.assert_refused("know the bugs", f"sim/{layer}/a.cpp", "sim/bugs/b.h")
        self.assert_refused("know the bugs", "sim/fuzz/a.cpp", "sim/runner/b.h", "sim/bugs/c.h")

    def test_the_product_includes_nothing_from_the_tests(self):
        self.assert_refused("outside", "src/core/a.cpp", "tests/core/b.h")

    def test_a_relative_path_is_followed(self):
        root = Path(self.enterContext(tempfile.TemporaryDirectory()))
        for name, text in [("core/a.h", "  #  include <../io/b.h>"), ("io/b.h", "")]:
            (root / "src/shardsim" / name).parent.mkdir(parents=True)
            (root / "src/shardsim" / name).write_text(text)
        self.assertIn("io/ is a later layer than core/", run_on(root))

    def test_a_new_folder_needs_a_place_among_the_layers(self):
        self.assertIn("src/shardsim/new: not one of", complaints_about("src/new/a.h"))
        self.assertIn("sim/shardsim/new: not one of", complaints_about("sim/new/a.h"))

    def test_an_empty_tree_does_not_pass(self):
        self.assertIn("no sources found", complaints_about())
