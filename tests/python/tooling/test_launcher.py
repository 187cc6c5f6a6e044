"""How ./shardsim chooses among apt, conda and pip, where those and the build are mocks."""

import json
import re
import shutil
import subprocess
import tempfile
import unittest
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]
COPIED = """shardsim environment.yml pyproject.toml cmake/Arrow.cmake
ci/arrow.sh ci/conda.sh ci/dependencies.sh ci/setup.sh ci/test""".split()
REAL = "awk bash cp cut dirname env grep ln mkdir mv nproc paste readlink rm sed sha256sum touch tr"
HEADERS = re.findall(r":(\S+\.h(?:pp)?)\b", (ROOT / "ci/dependencies.sh").read_text())
PIN = re.search(r"pyarrow==([\d.]+)", (ROOT / "pyproject.toml").read_text())[1]

DPKG = 'shift 3; printf "%s installed\\n" "$@"'
CMAKE = """folder=$2/build/$4; mkdir -p "$folder"; touch "$folder/build.ninja"
echo "CMAKE_HOME_DIRECTORY:INTERNAL=$2" >"$folder/CMakeCache.txt"; shift 4
printf '%s\\n' "$@" | sed -E 's/^-D//; s/^([A-Z_]+)=/\\1:BOOL=/' >>"$folder/CMakeCache.txt\""""
NINJA = 'mkdir -p "$2/bin"; cp "$HOME/program" "$2/bin/shardsim"'
PIP = f"""while [ "$1" != --target ]; do shift; done; mkdir -p "$2/pyarrow-{PIN}.dist-info\""""
PROGRAM = 'echo "ran $* with $(command -v mpirun) and ${CXX:-no CXX}"'


class Launcher(unittest.TestCase):
    def setUp(self):
        self.home = Path(self.enterContext(tempfile.TemporaryDirectory(" home"))).resolve()
        self.checkout = self.home / "checkout"
        for name in COPIED:
            (self.checkout / name).parent.mkdir(parents=True, exist_ok=True)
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
        self.wheel = self.home / f".cache/shardsim/pyarrow-{PIN}"
        (self.wheel / f"pyarrow-{PIN}.dist-info").mkdir(parents=True)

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

    def give_python(self, pip=PIP, modules="pip", name="bin/python3"):
        body = f"""[ "$1" != -c ] || {{ [ "$2" = "import {modules}" ]; exit; }}
echo "$2 $*" >>"$HOME/calls"
[ "$2" != venv ] || {{ mkdir -p "$3/bin"; cp "$0" "$3/bin/python"; exit; }}
{pip}"""
        self.mock(name, body, logs=False)

    def give_all_but_arrow(self):
        if any(Path(p, "include/parquet").exists() for p in ["/usr", "/usr/local"]):
            self.skipTest("this machine has Arrow installed")
        shutil.copytree(self.home / "tools/bin", self.home / "bin", dirs_exist_ok=True)
        self.mock("bin/ccache", "")
        shutil.rmtree(self.wheel)

    def give_installed_arrow(self, major):
        header = self.home / "tools/include/parquet/parquet_version.h"
        header.parent.mkdir(exist_ok=True)
        header.write_text(f"#define PARQUET_VERSION_MAJOR {major}\n")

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

    def test_arrow_is_fetched_once_with_no_root_and_again_if_the_cache_is_cleared(self):
        self.give_all_but_arrow()
        self.give_python()
        self.give_apt()
        self.give_conda()
        self.launch("run")
        (call,) = self.calls("pip")
        self.assertTrue(call.endswith(f" pyarrow=={PIN}"), call)
        self.assertEqual(self.calls("apt-get") + self.calls("micromamba"), [])
        self.assertEqual(list(self.wheel.parent.iterdir()), [self.wheel])
        self.assertEqual(self.launch("run").stderr, "")
        self.assertEqual(self.calls("pip"), [])
        shutil.rmtree(self.home / ".cache")
        self.launch("run", XDG_CACHE_HOME=str(self.home / "other"))
        self.assertTrue((self.home / "other/shardsim" / self.wheel.name).is_dir())

    def test_no_install_names_arrow_alone_or_with_the_rest(self):
        self.give_all_but_arrow()
        self.give_python()
        command = rf"pip install --no-deps --target .*/pyarrow-{PIN} pyarrow=={PIN}\n"
        for words in [[], ["run"]]:
            done = self.launch("--no-install", "--json", *words, status=3)
            self.assertRegex(done.stderr, command)
            self.assertIn("Apache Arrow", json.loads(done.stdout)["error"]["message"])
            self.assertEqual((self.home / "calls").read_text(), "")
        (self.home / "bin/cmake").unlink()
        done = self.launch("--no-install", status=3, script="ci/test")
        self.assertRegex(done.stderr, command + ".*apt-get install cmake")
        self.assertFalse(self.wheel.exists())

    def test_a_half_fetched_arrow_is_fetched_again(self):
        self.give_all_but_arrow()
        self.give_python(PIP + "; exit 1")
        self.assertIn("could not install Apache Arrow", self.launch("run", status=3).stderr)
        self.assertEqual(self.calls("cmake"), [])
        self.give_python()
        self.launch("run")
        self.assertEqual(len(self.calls("pip")), 1)

    def test_an_installed_arrow_is_used_unless_it_is_too_old(self):
        self.give_all_but_arrow()
        self.give_python()
        for major, fetches in [(25, 0), (24, 1)]:
            self.give_installed_arrow(major)
            self.launch("run", CMAKE_PREFIX_PATH=f"/none:{self.home}/tools")
            self.assertEqual(len(self.calls("pip")), fetches)

    def test_a_python_with_only_venv_fetches_arrow(self):
        self.give_all_but_arrow()
        self.give_python(modules="ensurepip")
        self.launch("run")
        self.assertEqual((len(self.calls("venv")), len(self.calls("pip"))), (1, 1))

    def test_without_pip_apt_installs_it(self):
        self.give_all_but_arrow()
        self.give_python(name="tools/bin/python3")
        self.give_apt()
        self.launch("run")
        self.assertRegex(self.calls("apt-get")[-1], "python3-pip$")
        self.assertTrue(self.wheel.is_dir())

    def test_without_pip_or_apt_arrow_comes_with_a_conda_environment(self):
        self.give_all_but_arrow()
        self.assertRegex(self.launch("run", status=3).stderr, "Arrow.*python3-pip.*micromamba")
        self.give_installed_arrow(25)
        self.give_conda()
        self.launch("run", status=3, SHARDSIM_PACKAGES="system")
        self.launch("run")
        self.assertIn(" libparquet>=25 ", self.calls("micromamba")[0])
        self.assertIn("/shardsim/conda-", self.calls("cmake")[0])

    def test_the_tests_write_files_with_the_arrow_that_reads_them(self):
        self.assertIn(f"pyarrow=={PIN}", (ROOT / "ci/python-tests.txt").read_text().split())
