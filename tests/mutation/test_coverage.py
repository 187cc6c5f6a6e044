"""What the coverage report counts."""

import tempfile
import unittest
from pathlib import Path

from mutation.coverage import read_report, summarise

SOURCE = """int f(int x) {
  if (x < 0) {
    const int y = -x;
    throw Error(y);
  }
  if (x > 9) {
    return 9;
  }
  return x;
}
"""


class Summary(unittest.TestCase):
    def test_refusals_are_left_aside_and_other_misses_are_listed(self):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "src/shardsim/plan/f.cpp")
            path.parent.mkdir(parents=True)
            path.write_text(SOURCE)
            lines = [f"DA:{n},{int(n in (1, 2, 6, 9, 10))}" for n in range(1, 11)]
            branches = ["BRDA:2,0,0,0", "BRDA:2,0,1,5", "BRDA:6,0,0,0", "BRDA:6,0,1,5"]
            # Another instance of the same template, which never ran.
            branches += ["BRDA:6,0,0,-", "BRDA:6,0,1,-"]
            table, missed = summarise(read_report([f"SF:{path}", *lines, *branches]))
        self.assertRegex(table, r"planning +66.7% of +6 +50.0% of +2\n")
        self.assertRegex(table, r"with their refusals +50.0% of +10 +50.0% of +4\n")
        self.assertEqual([line.split(":")[1] for line in missed.splitlines()], ["6", "7", "8"])
