#!/bin/sh
# Verifies a team's scenarios with shardsim, in any CI system.
#
# Usage: check-sharding.sh FOLDER [FLAG...]
#   FOLDER/*.toml              your models: each runs on every size of WORLDS, and is fuzzed
#   FOLDER/regressions/*.toml  shrunk scenarios that you have kept: each runs as it is
#   FLAG...                    go to every command, such as --target torchrec
#
# It leaves JUnit files in OUT/junit, and shrunk scenarios in OUT/shrunk. It goes on after a failure,
# and exits with the highest status: 1 a check failed, 2 bad input, 3 the machine lacks something.
set -u

: "${SHARDSIM:=shardsim}"
: "${WORLDS:=1..8}"
# A check that compares nothing is skipped, which without this would pass.
: "${REQUIRE:=exact-cover,id-routing,reference-forward,reference-update}"
: "${FUZZ_CASES:=200}"
: "${FUZZ_SEED:=1}"
: "${OUT:=shardsim-results}"

folder=${1:?usage: check-sharding.sh FOLDER [FLAG...]}
shift
command -v "$SHARDSIM" >/dev/null || { echo "$SHARDSIM is not installed" >&2 && exit 3; }
mkdir -p -- "$OUT/junit" || exit 3
# An earlier run's reports must not stand in for this one's.
rm -f -- "$OUT"/junit/run-*.xml "$OUT"/junit/fuzz-*.xml "$OUT"/junit/regression-*.xml

worst=0
# check REPORT WORD... runs shardsim with these words.
check() {
  report=$1
  shift
  echo "== $report"
  "$SHARDSIM" "$@" --junit "$OUT/junit/$report.xml"
  status=$?
  [ "$status" -le "$worst" ] || worst=$status
}

for file in "$folder"/*.toml; do
  [ -f "$file" ] || { echo "there is no scenario (*.toml) in $folder" >&2 && exit 2; }
  name=$(basename -- "$file" .toml)
  check "run-$name" run "$file" --world "$WORLDS" --require "$REQUIRE" "$@"
  check "fuzz-$name" fuzz --around "$file" --world "$WORLDS" --cases "$FUZZ_CASES" \
    --seed "$FUZZ_SEED" --out "$OUT/shrunk/$name" "$@"
done
for file in "$folder"/regressions/*.toml; do
  [ ! -f "$file" ] || check "regression-$(basename -- "$file" .toml)" run "$file" "$@"
done
exit "$worst"
