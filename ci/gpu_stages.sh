# shellcheck shell=bash
# shellcheck disable=SC2034,SC2154  # ci/gpu sets device, machine, out, stage, log and deadline, and reads the verdict.
# The stages of ci/gpu. Each leaves its verdict in status (pass, fail or skipped) and detail.

# The most telling come first, since time on a GPU is often short.
all_stages=(kernels scenarios memcheck step fuzz nccl racecheck synccheck bandwidth)
# With the time that it takes to kill a hung program, a stage ends within eight minutes.
stage_seconds=${SHARDSIM_STAGE_SECONDS:-465}

rehearsing() { [[ $device != cuda ]]; }
fail() { status=fail detail=$*; }
skip() { status=skipped detail=$*; }

has_time() { ((SECONDS < deadline)); }

# A hung kernel must not hang the rest.
in_time() {
  has_time || return 124
  timeout --kill-after 10 "$((deadline - SECONDS))" "$@" </dev/null
}

timed_program() { LD_LIBRARY_PATH=$library_path in_time "${wrapper[@]}" "$programs/$1" "${@:2}"; }

# Runs one of the programs with its output in the stage's log.
logged() {
  echo "\$ $*" >>"$log"
  timed_program "$@" >>"$log" 2>&1
}
wrapper=()

# A test that was skipped, or that the filter missed, has checked nothing. The argument is a
# pattern of tests to leave out.
run_device_tests() {
  local program passed first_line
  test_count=0
  for program in "${device_test_programs[@]}"; do
    first_line=$(($(wc -l <"$log") + 1))
    logged "$program" --gtest_filter="*/${device/-/_}${1:+-$1}" --gtest_color=no ||
      { fail "$program failed" && return 1; }
    passed=$(tail -n "+$first_line" -- "$log" | sed -nE 's/^\[  PASSED  \] ([0-9]+) tests?\.$/\1/p')
    if ((${passed:-0} == 0)) || grep -q '^\[  SKIPPED \]' -- "$log"; then
      fail "$program skipped tests, or ran none"
      return 1
    fi
    test_count=$((test_count + passed))
  done
}

stage_kernels() {
  if run_device_tests ''; then detail="$test_count tests"; fi
}

stage_fuzz() {
  local length=(--seconds "$((stage_seconds * 2 / 3))")
  if rehearsing; then length=(--cases 5); fi
  detail="generated cases against the oracle (${length[*]})"
  logged shardsim fuzz --device "$device" "${length[@]}" --world 1..8 --out "$out/fuzz-failures" ||
    fail "exit status $?"
}

# Prints those of the given world sizes that a scenario is legal on, with commas between.
legal_worlds() {
  local world outcome worlds=()
  for world in "${@:2}"; do
    outcome=0
    timed_program shardsim run "$1" --world "$world" --metadata-only &>/dev/null || outcome=$?
    if ((outcome == 2)); then
      echo "$1 is not legal on $world ranks" >>"$log"
    else
      worlds+=("$world")
    fi
  done
  (IFS=, && echo "${worlds[*]}")
}

# run_scenarios BACKEND WORLD...
run_scenarios() {
  local scenario worlds commas runs=0 failed=() scenarios=(fixtures/scenarios/*.toml)
  if rehearsing; then scenarios=(fixtures/scenarios/{literal-batches,sequence}.toml); fi
  for scenario in "${scenarios[@]}"; do
    worlds=$(legal_worlds "$scenario" "${@:2}")
    [[ -n $worlds ]] || continue
    echo "   $scenario on $worlds"
    commas=${worlds//[^,]/}
    runs=$((runs + ${#commas} + 1))
    logged shardsim run "$scenario" --backend "$1" --device "$device" --world "$worlds" ||
      failed+=("${scenario##*/}")
  done
  detail="$runs runs; $((${#scenarios[@]} * ($# - 1) - runs)) left out as not legal on their world"
  ((runs > 0)) || fail "no scenario ran"
  ((${#failed[@]} == 0)) || fail "${failed[*]}"
}

stage_scenarios() { run_scenarios sim {1..8}; }

stage_nccl() {
  local worlds outcome=0 gpu_count=${machine%% *}
  if rehearsing; then skip "NCCL needs a GPU" && return; fi
  if [[ -L $borrowed/libmpi.so.40 ]]; then skip "Open MPI is not installed" && return; fi
  logged shardsim run fixtures/scenarios/sequence.toml --backend nccl --device cuda --world 1 ||
    outcome=$?
  # An error inside NCCL or CUDA exits 3 as well, and must fail the stage.
  local absence='has no (NCCL|MPI)|NCCL cannot be opened|NCCL library has no|mpirun could not be started'
  if ((outcome == 3)) && grep -qE -- "$absence" "$log"; then
    skip "NCCL or MPI is missing; see nccl.log" && return
  fi
  if ((outcome != 0)); then fail "exit status $outcome on one rank" && return; fi
  if ((gpu_count == 1)); then
    SHARDSIM_SHARE_GPUS=1 NCCL_NET=Socket run_scenarios nccl 1 2 3
    detail+="; the ranks shared the one GPU, and sent over loopback sockets"
  else
    mapfile -t worlds < <(seq "$((gpu_count < 8 ? gpu_count : 8))")
    run_scenarios nccl "${worlds[@]}"
  fi
}

sanitize() {
  local outcome=0 wrapper=(compute-sanitizer --tool "$1" --error-exitcode 1)
  if rehearsing; then skip "compute-sanitizer needs a GPU" && return; fi
  if ! has_command compute-sanitizer; then skip "compute-sanitizer is not installed" && return; fi
  logged shardsim run fixtures/scenarios/sharding-types.toml --device cuda || outcome=$?
  # In some sandboxes it cannot attach, which says nothing about the kernels.
  if grep -q '^========= Error: Device not supported' -- "$log"; then
    skip "compute-sanitizer does not support this device" && return
  fi
  if ((outcome != 0)); then fail "sharding-types.toml" && return; fi
  if run_device_tests "${2:-}"; then detail="$test_count tests and a scenario"; fi
}

stage_memcheck() { sanitize memcheck; }
# It makes each launch a hundred times slower, so the sweeps of scenarios would take ten minutes.
stage_racecheck() { sanitize racecheck 'GpuScenarios.*'; }
stage_synccheck() { sanitize synccheck; }

# Times what gpu_bench's arguments choose, and then PyTorch on the same shapes.
measure() {
  local outcome=0 results=$out/$stage.json
  rm -f -- "$results"
  if ! { timed_program gpu_bench --device "$device" --json "$@" >"$results.partial"; } 2>&1 | tee -- "$log"; then
    fail "gpu_bench failed" && return
  fi
  mv -- "$results.partial" "$results"
  detail="every result is the CPU's"
  if ! has_command python3; then detail+="; not compared: Python is not installed" && return; fi
  in_time python3 bench/embedding_bag.py "$results" 2>&1 | tee -a -- "$log" || outcome=$?
  case $outcome in
    0) detail+="; timed beside PyTorch" ;;
    3) detail+="; not compared: $(tail -n 1 -- "$log")" ;;
    *) fail "embedding_bag.py failed" ;;
  esac
}

stage_step() { measure --only 'whole step|published'; }
stage_bandwidth() { measure --only '^(?!whole step|published)'; }
