"""cmake/CarryLibraries.cmake on its own. `ci/packages` checks the packages that it goes into."""

import json
import os
import subprocess
from pathlib import Path

from command_case import PROGRAM, CommandCase

SCRIPT = Path(__file__).resolve().parents[3] / "cmake/CarryLibraries.cmake"


class Licenses(CommandCase):
    def carry(self, compiled_in="", **environment):
        self.licenses = self.folder / "package/share/shardsim/licenses"
        settings = [f"program={PROGRAM}", f"compiled_in={compiled_in}"]
        settings.append(f"CMAKE_INSTALL_PREFIX={self.folder / 'package'}")
        command = ["cmake", *(f"-D{each}" for each in settings), "-P", SCRIPT]
        return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)

    def put(self, name, text=""):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        return self.folder / self.write(name, text)

    def test_every_carried_library_has_its_licence(self):
        done = self.carry()
        self.assertEqual(done.returncode, 0, done.stderr)
        libraries = [path.name for path in self.folder.glob("package/lib/shardsim/*")]
        self.assertTrue(libraries)
        for name in libraries:
            files = self.licenses.glob(name.removeprefix("lib").partition(".so")[0] + "/*")
            self.assertRegex(b"".join(map(Path.read_bytes, files)), b"(?i)copyright|licen[cs]e")

    def test_a_header_from_conda_has_the_licence_of_its_package(self):
        header = self.put("env/include/thing.h")
        self.put("cache/info/licenses/COPYING", "terms")
        record = {"files": ["include/thing.h"], "extracted_package_dir": f"{self.folder}/cache"}
        self.put("env/conda-meta/thing-1.json", json.dumps(record))
        self.assertEqual(self.carry(f"thing={header}").returncode, 0)
        self.assertEqual((self.licenses / "thing/COPYING").read_text(), "terms")

    def test_a_library_from_a_wheel_has_its_licence_and_notice(self):
        library = self.put("site/thing/libthing.so.1")
        self.put("site/thing-1.dist-info/RECORD", "thing/libthing.so.1,,\n")
        for name in ["LICENSE.txt", "NOTICE.txt"]:
            self.put(f"site/thing-1.dist-info/licenses/{name}", name)
        self.assertEqual(self.carry(f"thing={library}").returncode, 0)
        for name in ["LICENSE.txt", "NOTICE.txt"]:
            self.assertEqual((self.licenses / "thing" / name).read_text(), name)

    def test_no_package_is_made_until_a_missing_licence_is_given(self):
        part = f"thing={self.put('include/thing.h')}"
        done = self.carry(part)
        self.assertNotEqual(done.returncode, 0)
        self.assertIn("SHARDSIM_LICENSES", done.stderr)
        self.put("given/thing/LICENSE", "terms")
        self.assertEqual(self.carry(part, SHARDSIM_LICENSES=f"{self.folder}/given").returncode, 0)
        self.assertEqual((self.licenses / "thing/LICENSE").read_text(), "terms")
