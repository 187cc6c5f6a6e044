"""Tables as other programs print them, and the several names of one column."""

import subprocess

from command_case import PROGRAM, CommandCase

HEADER = ["userId", "movieId", "rating", "timestamp"]
ROWS = [[str(1 + i // 3), str(7 * i * i), "3.5", str(900 + i)] for i in range(12)]
NUMBERED = [[f'"{i}"', *row] for i, row in enumerate(ROWS, 1)]


def table(rows, separator=",", width=0):
    return "".join(separator.join(cell.rjust(width) for cell in row) + "\n" for row in rows)


class SavedFilesTest(CommandCase):
    def analyze(self, text, *words, status=0):
        flags = ["--metric", "seqlen,id_frequency", "--out", "out"]
        return self.result("analyze", self.write("data", text), *flags, *words, status=status)

    def written(self):
        return {path.name: path.read_bytes() for path in self.folder.glob("out/*/*")}

    def test_each_gives_the_clean_files_result(self):
        self.assertEqual(self.analyze(table([HEADER, *ROWS]))["samples"], 4)
        clean = self.written()
        psql = table([HEADER], " | ") + "---+---+---+---\n" + table(ROWS, " | ") + "(12 rows)\n"
        for text, warning in [
            (table([HEADER, *ROWS], " ", 10), None),
            (table(ROWS, " ", 6), None),
            (table([HEADER, *ROWS], "\x01"), None),
            ("# " + table([HEADER, *ROWS]), None),
            ("My ratings\n" + table([HEADER, *ROWS], " "), "text above the table"),
            ("0,1,2,3\n" + table(ROWS), "text above the table"),
            (table([HEADER, *NUMBERED], " "), "row numbers"),
            (table([HEADER, *NUMBERED], "\t"), "row numbers"),
            (psql, "a rule or a count of rows (2 rows)"),
        ]:
            with self.subTest(text):
                warnings = self.analyze(text)["warnings"]
                self.assertEqual(self.written(), clean)
                self.assertEqual([warning in str(w) for w in warnings], [True] if warning else [])

    def test_a_short_row_among_spaces_is_refused(self):
        error = self.analyze(table([HEADER, *ROWS, ["5", "6"]], " "), status=2)["error"]
        self.assertEqual(error["line"], 14)

    def test_one_column_may_hold_spaces(self):
        for text in ["home town\nNew York\nRome\n", "my items\n[1 2 3 4 5]\n[3 4 5 6 7]\n"]:
            features = self.analyze(text)["features"]
            self.assertEqual([feature["name"] for feature in features], text.splitlines()[:1])

    def test_what_is_not_understood_is_said(self):
        quoted = self.analyze("'a','b'\n'1','2'\n")["data"]["features"]
        self.assertEqual([(f["name"], f["kind"]) for f in quoted], [(n, "integers") for n in "ab"])
        error = self.analyze('{"rows": [{"a": 1}, {"a": 2}]}', status=2)["error"]
        self.assertIn('a list of objects under "rows"', error["cause"])

    def test_a_column_counts_once_under_any_name(self):
        ratings = table([HEADER, *ROWS])
        self.assertEqual(
            self.analyze(ratings, "--group-by", "userId")["values"]["seqlen"]["max"], 3
        )
        for twin in ["movie", "movieId"]:
            refusal = self.analyze(ratings, "--feature", "movie", "--feature", twin, status=2)
            self.assertIn("count twice", refusal["error"]["cause"])

    def test_criteo_without_a_header_answers_to_its_usual_names(self):
        rows = [
            ["1"] * 14 + ["0000aaaa"] * 2 + [f"0000bbb{i}"] + ["0000aaaa"] * 23 for i in range(3)
        ]
        (feature,) = self.analyze(table(rows, "\t"), "--feature", "C3")["features"]
        self.assertEqual(feature["distinct_ids"], 3)

    def test_a_wrong_time_column_is_answered_with_the_columns(self):
        data = self.write("data", table([HEADER, *ROWS]))
        error = self.result("tune-zch", data, "--sort-by", "time", status=2)["error"]
        self.assertIn('"timestamp"', error["remedy"])

    def test_tuning_says_when_train_cannot_take_its_scenario(self):
        piped = subprocess.check_output(
            [PROGRAM, "tune-zch", "/dev/stdin"], input=table([HEADER, *ROWS]), text=True
        )
        self.assertIn("a pipe cannot be read again", piped)
