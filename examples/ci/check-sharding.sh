#!/bin/sh
# Verifies a team's scenarios with shardsim, in any CI system.
#
# Usage: check-sharding.sh FOLDER [FLAG...]
#   FOLDER              your models (*.toml, *.json): each runs on every size of WORLDS, and is fuzzed
#   FOLDER/regressions  shrunk scenarios that you have kept, here or one folder down: each runs as it is
#   FLAG...             go to every command, such as --target torchrec
#
# It leaves JUnit files in OUT/junit, and shrunk scenarios in OUT/shrunk. It goes on after a failure,
# and exits 0 only if every step passed: 1 a check failed, 2 bad input, 3 something is UNCHECKED or
# the machine lacks something. Status 3 never hides one of the others.
set -u

: "${SHARDSIM:=shardsim}"
: "${WORLDS:=1..8}"
# A check that compares nothing is skipped, which without this would pass. A target shows its routing
# only under managed collision, and a wrong route shows in its outputs.
routing=id-routing,
for word; do
  case $word in --target | --target=*) routing='' ;; esac
done
: "${REQUIRE:=exact-cover,${routing}reference-forward,reference-update}"
: "${FUZZ_CASES:=200}"
: "${FUZZ_SEED:=1}"
: "${OUT:=shardsim-results}"

folder=${1:?usage: check-sharding.sh FOLDER [FLAG...]}
shift
command -v "$SHARDSIM" >/dev/null || { echo "$SHARDSIM is not installed" >&2 && exit 3; }
mkdir -p -- "$OUT/junit" || exit 3
# An earlier run's reports must not stand in for this one's.
rm -f -- "$OUT"/junit/run-*.xml "$OUT"/junit/fuzz-*.xml "$OUT"/junit/regression-*.xml

# Bad input gives no report, and a CI system that lists only reports would not show it.
report_error() {
  suite=$(printf '%s' "$report" | LC_ALL=C tr -c 'A-Za-z0-9._-' _)
  cat >"$OUT/junit/$report.xml" <<XML
<testsuites name="shardsim"><testsuite name="$suite" tests="1" failures="0" errors="1">
<testcase classname="$suite" name="start"><error message="exit status $status; the log says why"/></testcase>
</testsuite></testsuites>
XML
}

worst=0
# check REPORT WORD... runs shardsim with these words.
check() {
  report=$1
  shift
  printf '== %s\n' "$report"
  "$SHARDSIM" "$@" --junit "$OUT/junit/$report.xml"
  status=$?
  [ "$status" -eq 0 ] || [ -f "$OUT/junit/$report.xml" ] || report_error
  case $status,$worst in
    0,* | 3,[!0]*) ;;
    *,3) worst=$status ;;
    *) [ "$status" -le "$worst" ] || worst=$status ;;
  esac
}

has_model=false
for file in "$folder"/*.toml "$folder"/*.json; do
  [ -f "$file" ] || continue
  has_model=true
  name=$(basename -- "$file" .toml)
  check "run-$name" run "$file" --world "$WORLDS" --require "$REQUIRE" "$@"
  check "fuzz-$name" fuzz --around "$file" --world "$WORLDS" --cases "$FUZZ_CASES" \
    --seed "$FUZZ_SEED" --out "$OUT/shrunk/$name" "$@"
done
$has_model || { echo "there is no scenario (*.toml, *.json) in $folder" >&2 && exit 2; }
kept=$folder/regressions
for file in "$kept"/*.toml "$kept"/*.json "$kept"/*/*.toml "$kept"/*/*.json; do
  [ -f "$file" ] || continue
  name=$(printf '%s' "${file#"$kept"/}" | tr / -)
  check "regression-${name%.toml}" run "$file" "$@"
done
exit "$worst"
