# shellcheck shell=bash
# shellcheck disable=SC2034,SC2154  # ci/gpu sets device, machine, out and log, and reads the verdict.
# The stages of ci/gpu. Each leaves its verdict in status (pass, fail or skipped) and detail.

all_stages=(kernels fuzz scenarios nccl sanitizer bandwidth pytorch)

rehearsing() { [[ $device != cuda ]]; }
fail() { status=fail detail=$*; }
skip() { status=skipped detail=$*; }

# Runs one of the programs with its output in the stage's log. A hung kernel must not hang the rest.
logged() {
  echo "\$ $*" >>"$log"
  LD_LIBRARY_PATH=$library_path timeout --kill-after 10 3600 "${wrapper[@]}" "$programs/$1" "${@:2}" \
    </dev/null >>"$log" 2>&1
}
wrapper=()

# A test that was skipped, or that the filter missed, has checked nothing.
run_device_tests() {
  local program passed first_line
  test_count=0
  for program in "${device_test_programs[@]}"; do
    first_line=$(($(wc -l <"$log") + 1))
    logged "$program" --gtest_filter="*/${device/-/_}" --gtest_color=no --gtest_brief=1 ||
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
  if run_device_tests; then detail="$test_count tests"; fi
}

stage_fuzz() {
  local cases=2000
  if rehearsing; then cases=5; fi
  detail="$cases cases against the oracle"
  logged shardsim fuzz --device "$device" --cases "$cases" --world 1..8 --jobs 2 \
    --out "$out/fuzz-failures" || fail "exit status $?"
}

# Prints those of the given world sizes that a scenario is legal on, with commas between.
legal_worlds() {
  local world outcome worlds=()
  for world in "${@:2}"; do
    outcome=0
    run_program shardsim run "$1" --world "$world" --metadata-only &>/dev/null || outcome=$?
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
  mapfile -t worlds < <(seq "$((gpu_count < 8 ? gpu_count : 8))")
  run_scenarios nccl "${worlds[@]}"
  if [[ $status == pass ]] && ((gpu_count == 1)); then
    detail+="; with one GPU, nothing was sent between ranks"
  fi
}

stage_sanitizer() {
  local tool wrapper
  if rehearsing; then skip "compute-sanitizer needs a GPU" && return; fi
  if ! has_command compute-sanitizer; then skip "compute-sanitizer is not installed" && return; fi
  for tool in memcheck racecheck synccheck; do
    echo "   $tool"
    wrapper=(compute-sanitizer --tool "$tool" --error-exitcode 1)
    if ! run_device_tests; then fail "$tool: $detail" && return; fi
    if ! logged shardsim run fixtures/scenarios/sharding-types.toml --device cuda; then
      fail "$tool: sharding-types.toml" && return
    fi
  done
  detail="memcheck, racecheck and synccheck on $test_count tests and a scenario"
}

stage_bandwidth() {
  local results=$out/bandwidth.json
  rm -f -- "$results"
  if { run_program gpu_bench --device "$device" --json >"$results.partial"; } 2>&1 | tee -- "$log"; then
    mv -- "$results.partial" "$results"
    detail="every result is the CPU's"
  else
    fail "gpu_bench failed"
  fi
}

stage_pytorch() {
  local outcome=0 results=$out/bandwidth.json
  if ! has_command python3; then skip "Python is not installed" && return; fi
  if ! grep -qs "\"device\":\"$device\"" -- "$results"; then
    skip "the bandwidth stage has left nothing to compare with" && return
  fi
  python3 bench/embedding_bag.py "$results" 2>&1 | tee -- "$log" || outcome=$?
  case $outcome in
    0) detail="timed beside embedding_bag" ;;
    3) skip "$(tail -n 1 -- "$log")" ;;
    *) fail "embedding_bag.py failed" ;;
  esac
}
