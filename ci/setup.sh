# shellcheck shell=bash
# Installing and building, for ./shardsim and the scripts in ci/. Nothing here changes directory.

root=$(dirname -- "$(dirname -- "$(readlink -f -- "${BASH_SOURCE[0]}")")")
fails_in_json=false

# shellcheck source=ci/arrow.sh
source "$root/ci/arrow.sh"
# shellcheck source=ci/conda.sh
source "$root/ci/conda.sh"
# shellcheck source=ci/dependencies.sh
source "$root/ci/dependencies.sh"

say() { printf 'shardsim: %s\n' "$*" >&2; }

# Exits with the status for "the environment lacks something". The launcher keeps its standard
# output on descriptor 3. Messages hold nothing that JSON would have to escape.
lacking() {
  say "$*"
  if $fails_in_json; then
    printf '{"format":1,"ok":false,"error":{"kind":"environment","message":"%s"}}\n' "$*" >&3
  fi
  exit 3
}

has_command() { command -v "$1" >/dev/null; }

# Keeps a second caller from installing or building at the same time.
lock_build() {
  if ! mkdir -p "$root/build" || [[ ! -w $root/build ]]; then
    lacking "the checkout's build folder cannot be written"
  fi
  exec 9<"$root/build"
  if has_command flock && ! flock --nonblock 9; then
    flock --wait 2 9 || { say "waiting for another build in this checkout" && flock 9; }
  fi
}

unlock_build() { exec 9<&-; }

# python_environment NAME prints the folder of a virtual environment with the pins of ci/NAME.txt.
# It is made on first use, outside the checkout, in a folder named by the pins.
python_environment() {
  local pins=$root/ci/$1.txt folder=${XDG_CACHE_HOME:-$HOME/.cache}/shardsim/$1
  folder+=-$({ python3 --version && cat "$pins"; } | sha256sum | cut -c 1-12)
  mkdir -p "$folder" || return
  (
    exec 8<"$folder"
    flock 8
    [[ ! -f $folder/installed ]] || exit 0
    say "installing ci/$1.txt in $folder"
    python3 -m venv "$folder" &&
      "$folder/bin/pip" install --quiet --disable-pip-version-check -r "$pins" &&
      touch "$folder/installed"
  ) >&2 || return
  echo "$folder"
}

# One job per core, but no more than leaves each compiler 1.5 GiB.
job_count() {
  local memory_mib limit jobs
  memory_mib=$(awk '/^MemAvailable:/ { print int($2 / 1024) }' /proc/meminfo)
  for limit in /sys/fs/cgroup/memory.max /sys/fs/cgroup/memory/memory.limit_in_bytes; do
    if [[ -r $limit ]] && read -r limit <"$limit" && [[ $limit =~ ^[0-9]+$ ]]; then
      memory_mib=$((limit >> 20 < memory_mib ? limit >> 20 : memory_mib))
    fi
  done
  jobs=$(nproc)
  jobs=$((memory_mib / 1536 < jobs ? memory_mib / 1536 : jobs))
  echo "${CMAKE_BUILD_PARALLEL_LEVEL:-$((jobs < 1 ? 1 : jobs))}"
}

has_nvidia_driver() { [[ -e /proc/driver/nvidia || -e /dev/nvidiactl || -e /dev/dxg ]]; }

# configure PRESET [with-tests]. Tests and nvcc, once on, stay on, so callers do not undo each other's
# work. nvcc takes a third of a release build, so it waits for the tests, a driver or SHARDSIM_CUDA=ON.
configure() {
  local preset=$1 tests=OFF nvcc=OFF log
  local folder=$root/build/$preset
  local cache=$folder/CMakeCache.txt
  [[ ${2:-} != with-tests ]] || tests=ON
  if [[ $tests == ON || ${SHARDSIM_CUDA:-} == ON ]] || has_nvidia_driver; then nvcc=ON; fi
  if [[ -f $folder/build.ninja && -f $cache &&
    $(sed -n 's/^CMAKE_HOME_DIRECTORY:INTERNAL=//p' "$cache") -ef $root &&
    $(sed -n 's/^SHARDSIM_TOOLCHAIN:INTERNAL=//p' "$cache") == "$conda_prefix" ]]; then
    if grep -qx 'SHARDSIM_BUILD_TESTS:BOOL=ON' "$cache"; then return; fi
    if [[ $tests == OFF ]] && { [[ $nvcc == OFF ]] || grep -qx 'SHARDSIM_CUDA:BOOL=ON' "$cache"; }; then
      return
    fi
  else
    # Left by a failed attempt, by another toolchain, or by a checkout that was moved or copied.
    rm -f "$cache"
  fi
  local options=("-DSHARDSIM_TOOLCHAIN:INTERNAL=$conda_prefix" "-DSHARDSIM_BUILD_TESTS=$tests")
  [[ $preset != release ]] || options+=("-DSHARDSIM_CUDA=$nvcc")
  say "configuring build/$preset"
  if ! log=$(cmake -S "$root" --preset "$preset" "${options[@]}" 2>&1); then
    printf '%s\n' "$log" >&2
    rm -f "$cache"
    lacking "CMake failed; its messages are on standard error"
  fi
}

# Passes Ninja's output on, with nothing for an up-to-date build, and on a terminal with its
# progress on a single line.
show_build() {
  local line erase='' started=false
  [[ ! -t 2 || ${TERM:-} == dumb ]] || erase=$'\r\033[K'
  while IFS= read -r line; do
    case $line in
      'ninja: no work to do.' | 'ninja: Entering '* | *'Re-checking globbed directories'*) continue ;;
    esac
    $started || say "building; the first time takes a few minutes"
    started=true
    if [[ -n $erase && $line =~ ^\[[0-9]+/[0-9]+\] ]]; then
      printf '%s%s %s' "$erase" "${BASH_REMATCH[0]}" "${line##*[ /]}"
    else
      printf '%s%s\n' "$erase" "$line"
    fi
  done >&2
  if $started; then printf '%s' "$erase" >&2; fi
}

# build PRESET [TARGET...]
build() {
  ninja -C "$root/build/$1" -j "$(job_count)" "${@:2}" 2>&1 | show_build ||
    lacking "the build failed, for the reason on standard error. It takes 1.5 GiB of memory for" \
      "each job, and room to write in the checkout's build folder"
}
