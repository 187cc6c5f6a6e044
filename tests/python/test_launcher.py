"""How ./shardsim chooses between apt and conda, on a PATH where those and the build are mocks."""

import json
import re
import shutil
import subprocess
import tempfile
import unittest
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
COPIED = "shardsim environment.yml ci/setup.sh ci/dependencies.sh ci/conda.sh ci/test".split()
REAL = "awk bash cp cut dirname env grep ln mkdir nproc paste readlink rm sed sha256sum touch tr"
HEADERS = re.findall(r":(\S+\.h(?:pp)?)\b", (ROOT / "ci/dependencies.sh").read_text())

DPKG = 'shift 3; printf "%s installed\\n" "$@"'
CMAKE = """folder=$2/build/$4; mkdir -p "$folder"; touch "$folder/build.ninja"
echo "CMAKE_HOME_DIRECTORY:INTERNAL=$2" >"$folder/CMakeCache.txt"; shift 4
printf '%s\\n' "$@" | sed -E 's/^-D//; s/^([A-Z_]+)=/\\1:BOOL=/' >>"$folder/CMakeCache.txt\""""
NINJA = 'mkdir -p "$2/bin"; cp "$HOME/program" "$2/bin/shardsim"'
PROGRAM = 'echo "ran $* with $(command -v mpirun) and ${CXX:-no CXX}"'


class Launcher(unittest.TestCase):
    def setUp(self):
        self.home = Path(self.enterContext(tempfile.TemporaryDirectory(" home"))).resolve()
        self.checkout = self.home / "checkout"
        (self.checkout / "ci").mkdir(parents=True)
        for name in COPIED:
            shutil.copy(ROOT / name, self.checkout / name)
        self.mock("program", PROGRAM)
        self.mock("bin/dpkg-query", DPKG, logs=False)
        for name in REAL.split():
            (self.home / "bin" / name).symlink_to(shutil.which(name))
        for name, body in {"c++": "", "cmake": CMAKE, "ninja": NINJA, "mpirun": ""}.items():
            self.mock(f"tools/bin/{name}", body)
        for header in HEADERS:
            (self.home / "tools/include" / header).parent.mkdir(parents=True, exist_ok=True)
            (self.home / "tools/include" / header).touch()

    def mock(self, name, body, logs=True):
        file = self.home / name
        file.parent.mkdir(parents=True, exist_ok=True)
        log = 'echo "${0##*/} $*" >>"$HOME/calls"' if logs else ""
        file.write_text(f"#!/bin/sh\n{log}\n{body}\n")
        file.chmod(0o755)

    def give_apt(self, body='cp "$HOME"/tools/bin/* "$HOME/bin"'):
        self.mock("bin/apt-get", body)
        self.mock("bin/sudo", 'exec "$@"', logs=False)
        self.mock("bin/true", "", logs=False)

    def give_conda(self, name="micromamba"):
        self.mock(f"bin/{name}", 'cp -R "$HOME/tools" "$5"')

    def launch(self, *words, status=0, script="shardsim", **variables):
        (self.home / "calls").write_text("")
        done = subprocess.run(
            [self.checkout / script, *words],
            env={"HOME": str(self.home), "PATH": str(self.home / "bin")} | variables,
            capture_output=True,
            text=True,
        )
        self.assertEqual(done.returncode, status, done.stdout + done.stderr)
        return done

    def calls(self, program):
        lines = (self.home / "calls").read_text().splitlines()
        return [line for line in lines if line.startswith(program + " ")]

    def test_no_install_lists_what_is_missing_and_changes_nothing(self):
        self.give_apt()
        self.give_conda()
        for script in ["shardsim", "ci/test"]:
            done = self.launch("--no-install", status=3, script=script)
            self.assertIn("apt-get install g++ cmake ninja-build", done.stderr)
            self.assertEqual((self.home / "calls").read_text(), "")
            self.assertFalse((self.checkout / "build").exists())
        done = self.launch("--no-install", "run", "--json", status=3)
        self.assertEqual(json.loads(done.stdout)["error"]["kind"], "environment")
        self.assertEqual((self.home / "calls").read_text(), "")

    def test_no_install_runs_a_command_when_nothing_is_missing(self):
        shutil.copytree(self.home / "tools/bin", self.home / "bin", dirs_exist_ok=True)
        self.assertTrue(json.loads(self.launch("--no-install", "--json").stdout)["ok"])
        self.assertEqual(self.calls("cmake"), [])
        self.assertRegex(self.launch("--no-install", "run", "x").stdout, "^ran run x with")

    def test_apt_comes_before_conda(self):
        self.give_apt()
        self.give_conda()
        self.launch("run")
        self.assertIn("g++ cmake ninja-build ccache", self.calls("apt-get")[-1])
        self.assertEqual(self.calls("micromamba"), [])

    def test_an_optional_package_that_apt_lacks_stops_nothing(self):
        self.give_apt("case $* in *ccache* | *update) exit 100;; esac; cp ~/tools/bin/* ~/bin")
        self.launch("run")
        self.assertRegex(self.calls("apt-get")[-1], r"g\+\+ cmake ninja-build$")

    def test_without_apt_an_environment_is_made_once_and_kept_from_the_program(self):
        self.give_conda("conda")
        done = self.launch("run")
        (call,) = self.calls("conda")
        self.assertIn(
            "--override-channels --channel conda-forge cxx-compiler binutils cmake>=3.22", call
        )
        self.assertRegex(done.stdout, "^ran run with .*/conda-programs/mpirun and no CXX\n$")
        self.assertEqual(self.launch("run").stderr, "")
        self.assertEqual(self.calls("conda") + self.calls("cmake"), [])

    def test_a_half_made_environment_is_made_again(self):
        self.mock("bin/micromamba", 'mkdir -p "$5/bin"; exit 1')
        self.launch("run", status=3)
        self.give_conda()
        self.launch("run")
        self.assertEqual(len(self.calls("micromamba")), 1)

    def test_an_active_environment_is_used_only_if_it_has_everything(self):
        self.give_conda()
        active = {"CONDA_PREFIX": str(self.home / "tools")}
        self.launch("run", **active)
        self.assertEqual(self.calls("micromamba"), [])
        self.assertEqual((self.checkout / "build/conda").readlink(), self.home / "tools")
        shutil.rmtree(self.checkout / "build")
        (self.home / "tools/include/zlib.h").unlink()
        self.assertIn("zlib1g-dev", self.launch("run", status=3, **active).stderr)
        self.assertEqual(len(self.calls("micromamba")), 1)

    def test_with_neither_it_says_both_ways(self):
        done = self.launch("run", status=3)
        self.assertRegex(done.stderr, "apt-get install g.. cmake ninja-build.*micromamba")

    def test_an_environment_that_lacks_something_is_not_sent_to_apt(self):
        self.give_apt()
        done = self.launch("--no-install", status=3, SHARDSIM_PACKAGES="conda")
        self.assertIn("environment.yml", done.stderr)
        self.assertNotIn("apt-get", done.stderr)

    def test_another_toolchain_configures_afresh(self):
        self.give_apt()
        self.give_conda()
        self.launch("run")
        self.launch("run", SHARDSIM_PACKAGES="conda")
        self.assertIn("/shardsim/conda-", self.calls("cmake")[0])
        self.launch("run", SHARDSIM_PACKAGES="system")
        self.assertNotIn("/shardsim/conda-", self.calls("cmake")[0])
        self.assertFalse((self.checkout / "build/conda").is_symlink())
        self.launch("run", status=2, SHARDSIM_PACKAGES="spack")

    def test_nvcc_waits_until_it_is_wanted_and_then_stays(self):
        if any(Path(p).exists() for p in ["/proc/driver/nvidia", "/dev/nvidiactl", "/dev/dxg"]):
            self.skipTest("this machine has a driver")
        self.give_apt()
        self.launch("run")
        self.assertIn("-DSHARDSIM_CUDA=OFF", self.calls("cmake")[0])
        self.launch("run", SHARDSIM_CUDA="ON")
        self.assertIn("-DSHARDSIM_CUDA=ON", self.calls("cmake")[0])
        self.launch("run")
        self.assertEqual(self.calls("cmake"), [])
