"""ci/mutate from end to end, on a tiny project that is laid out like this one."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import unittest.mock
from pathlib import Path

from mutation.mutants import all_mutants
from mutation.process import run

ROOT = Path(__file__).resolve().parents[2]
LIBRARY = "src/shardsim/plan/sum.cpp"
PROJECT = {
    "CMakeLists.txt": f"""cmake_minimum_required(VERSION 3.22)
project(tiny CXX)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_UNITY_BUILD OFF)
add_library(library STATIC {LIBRARY})
add_executable(shardsim_program tools/program/main.cpp)
set_target_properties(shardsim_program PROPERTIES OUTPUT_NAME shardsim RUNTIME_OUTPUT_DIRECTORY bin)
target_link_libraries(shardsim_program library)
""",
    "cmake/empty": "",
    "sim/empty": "",
    "pyproject.toml": "",
    LIBRARY: """int sum(int a, int b, const char* text) {
  if (a > 100) a = b;
  if (text == nullptr) return a * 2 + (text - text);
  return a + b;
}
""",
    "tools/program/main.cpp": r"""#include <cstdio>
int sum(int, int, const char*);
int main() {
  if (sum(2, 3, "text") == 5) return 0;
  std::puts(R"({"failures": [{"check": "adds", "case": 7}],
                "runs": [{"findings": [{"check": "adds", "message": "not five"}]}]})");
  return 1;
}
""",
    "ci/mutation/equivalent.toml": f"""[[mutant]]
file = "{LIBRARY}"
function = "sum"
before = "if (a > 100) a = b;"
after = ";"
reason = "a is small"
""",
}


def patch(before, after):
    return f"--- a/{LIBRARY}\n+++ b/{LIBRARY}\n@@ -4,2 +4,2 @@\n-  {before}\n+  {after}\n }}\n"


class Command(unittest.TestCase):
    def setUp(self):
        folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.checkout, self.temporary = folder / "checkout", folder / "tmp"
        self.report = folder / "report.json"
        self.temporary.mkdir()
        shutil.copytree(ROOT / "ci/mutation", self.checkout / "ci/mutation")
        shutil.copy(ROOT / "CMakePresets.json", self.checkout)
        (self.checkout / "fixtures").mkdir()
        self.write(PROJECT)

    def write(self, files):
        for name, text in files.items():
            (self.checkout / name).parent.mkdir(parents=True, exist_ok=True)
            (self.checkout / name).write_text(text)

    def start(self, *arguments):
        return subprocess.Popen(
            [sys.executable, "-BP", "-m", "mutation", "--json", self.report, *arguments],
            env=os.environ | {"PYTHONPATH": f"{self.checkout}/ci", "TMPDIR": str(self.temporary)},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )

    def contents(self):
        return {path: path.read_bytes() for path in self.checkout.rglob("*") if path.is_file()}

    def mutate(self, *arguments):
        before = self.contents()
        process = self.start(*arguments)
        output = process.communicate()[0]
        self.assertEqual(self.contents(), before)
        self.assertEqual(list(self.temporary.iterdir()), [])
        return process.returncode, output

    def test_each_outcome_is_told_apart(self):
        expected = {
            "return a - b;": "killed",
            "if (a >= 100) a = b;": "survived",
            "if (text == nullptr) return a * 3 + (text - text);": "survived",
            ";": "equivalent",
            "if (text == nullptr) return a * 2 + (text + text);": "did not compile",
        }
        ids = {m.after.strip(): m.id for m in reversed(all_mutants(self.checkout))}
        status, output = self.mutate("--only", ",".join(ids[edit] for edit in expected))
        self.assertEqual(status, 1, output)
        results = json.loads(self.report.read_text())["mutants"]
        self.assertEqual({result["after"]: result["outcome"] for result in results}, expected)
        self.assertIn(f"{LIBRARY}:4: killed (adds, case 7)", output)
        self.assertIn("killed 1 of 3: 33.3%", output)

    def test_nothing_is_measured_if_the_original_fails(self):
        self.write({LIBRARY: PROJECT[LIBRARY].replace("a + b;", "a - b;")})
        status, output = self.mutate()
        self.assertEqual(status, 3)
        self.assertIn("fails without any mutation", output)
        self.assertFalse(self.report.exists())

    def test_bad_arguments_are_refused(self):
        for arguments in (["--only", "nothing"], ["--count", "0"], ["--json", "absent/a.json"]):
            self.assertEqual(self.mutate(*arguments)[0], 2, arguments)

    def test_a_patch_must_give_its_own_finding(self):
        fixtures = {
            "caught": (patch("return a + b;", "return a - b;"), "five"),
            "harmless": (patch("return a + b;", "return b + a;"), "five"),
            "other-words": (patch("return a + b;", "return a - b;"), "six"),
            "stale": (patch("return b;", "return a;"), "five"),
        }
        for name, (fault, word) in fixtures.items():
            finding = f'[finding]\ncheck = "adds"\nwords = ["{word}"]\n'
            folder = f"fixtures/bugs/{name}"
            self.write({f"{folder}/fault.patch": fault, f"{folder}/bug.toml": finding})
        status, output = self.mutate("--patches")
        self.assertEqual(status, 1, output)
        patches = json.loads(self.report.read_text())["patches"]
        self.assertEqual([entry["id"] for entry in patches if entry["caught"]], ["caught"])
        self.assertIn("stale: the patch does not apply", output)

    def test_an_interrupt_removes_the_copy(self):
        process = self.start()
        self.assertIn("building", process.stdout.readline())
        process.send_signal(signal.SIGINT)
        output, _ = process.communicate()
        self.assertEqual(process.returncode, 130, output)
        self.assertEqual(list(self.temporary.glob("shardsim-*")), [])


class Bounds(unittest.TestCase):
    def test_running_out_of_time_ends_the_children_too(self):
        with tempfile.TemporaryDirectory() as folder:
            script = "(sleep 1; touch late) & sleep 60"
            self.assertIsNone(run(["sh", "-c", script], Path(folder), seconds=0.1).status)
            time.sleep(1.2)
            self.assertEqual(os.listdir(folder), [])

    def test_an_interrupt_as_a_child_starts_ends_the_child(self):
        real, children = subprocess.Popen, []

        def start(*args, **kwargs):
            children.append(real(*args, **kwargs))
            signal.raise_signal(signal.SIGINT)
            return children[0]

        usual = signal.signal(signal.SIGINT, signal.default_int_handler)
        self.addCleanup(signal.signal, signal.SIGINT, usual)
        with unittest.mock.patch("subprocess.Popen", start), self.assertRaises(KeyboardInterrupt):
            run(["sleep", "60"], ROOT)
        self.assertEqual(children[0].poll(), -signal.SIGTERM)

    def test_memory_is_bounded(self):
        ending = run([sys.executable, "-c", "bytearray(1 << 30)"], ROOT, memory_bytes=1 << 29)
        self.assertIn("MemoryError", ending.errors)
