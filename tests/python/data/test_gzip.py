"""A gzip file is read whole, or refused."""

import gzip

from small_model import SmallModelCase, ratings

ANALYZE = "analyze data.gz --metric seqlen --by-row --out out"


class GzipTest(SmallModelCase):
    def members(self, count):
        text = ratings(count).encode()
        middle = text.index(b"\n", len(text) // 2) + 1
        return gzip.compress(text[:middle]), gzip.compress(text[middle:])

    def test_every_member_is_read(self):
        # The larger one takes several blocks of packed bytes too.
        for count in [300, 40_000]:
            first, second = self.members(count)
            (self.folder / "data.gz").write_bytes(first + gzip.compress(b"") + second)
            self.assertEqual(self.result(*ANALYZE.split())["samples"], count)

    def test_a_damaged_second_member_is_an_error(self):
        first, second = self.members(300)
        for rest in [
            b"\x1e" + second[1:],
            b"\x1f\x8a" + second[2:],
            second[:1],
            bytes(len(second)),
        ]:
            (self.folder / "data.gz").write_bytes(first + rest)
            for line in ["train model.toml --data data.gz", ANALYZE, "tune-zch data.gz"]:
                with self.subTest(line, rest=rest[:2]):
                    errors = self.line(line, status=2).stderr
                    self.assertRegex(errors, "data.gz.*the gzip data is cut short or damaged")
