# shellcheck shell=bash
# shellcheck disable=SC2034  # The package lists are for the scripts that source this file.
# Installing and building, for ./shardsim, ci/test and ci/lint. Nothing here changes directory.

root=$(dirname -- "$(dirname -- "$(readlink -f -- "${BASH_SOURCE[0]}")")")
fails_in_json=false

# Debian's names. After a colon comes a command that will do, wherever it came from.
build_packages=(
  g++:c++ cmake:cmake ninja-build:ninja libboost-context-dev libcli11-dev libfmt-dev libhwy-dev
  libopenblas-dev libtomlplusplus-dev libxxhash-dev nlohmann-json3-dev zlib1g-dev
)
test_packages=(
  libbenchmark-dev libgmock-dev libgtest-dev librapidcheck-dev procps:pgrep python3:python3
  python3-venv
)
# clang-tidy 22 takes less than half the time of Debian 12's default, 14.
lint_packages=(
  clang-format:clang-format clang-tidy-22 git:git libclang-rt-22-dev shellcheck:shellcheck
)
# The build works without these, so they are sought only along with others, or for a first build.
optional_packages=(ccache:ccache libopenmpi-dev openmpi-bin:mpirun)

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

# Prints those of the given packages that are missing, one a line.
missing_packages() {
  local entry installed
  installed=$(dpkg-query --show --showformat '${Package} ${db:Status-Status}\n' "${@%%:*}" \
    2>/dev/null) || true
  for entry in "$@"; do
    if [[ $entry == *:* ]]; then
      has_command "${entry#*:}" || echo "${entry%%:*}"
    elif has_command dpkg-query && [[ $'\n'$installed != *$'\n'"$entry installed"* ]]; then
      echo "$entry"
    fi
  done
}

apt_install() {
  local apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=120)
  has_command apt-get || { say "this machine has no apt-get" && return 1; }
  if ((EUID != 0)); then
    has_command sudo || { say "installing takes root, and there is no sudo" && return 1; }
    apt=(sudo "${apt[@]}")
  fi
  say "installing them with apt-get"
  # One unreachable source fails the update, though the others may have all that is needed.
  "${apt[@]}" update >&2 || true
  "${apt[@]}" install --yes --no-install-recommends "$@" >&2
}

need_packages() {
  local required optional
  mapfile -t required < <(missing_packages "$@")
  if ((${#required[@]} == 0)) && [[ -f $root/build/release/build.ninja ]]; then return; fi
  mapfile -t optional < <(missing_packages "${optional_packages[@]}")
  local missing=("${required[@]}" "${optional[@]}")
  if ((${#missing[@]} == 0)); then return; fi

  say "missing packages: ${missing[*]}"
  if apt_install "${missing[@]}"; then return; fi
  if ((${#required[@]} > 0)); then
    lacking "could not install them. On Debian 12, Ubuntu 24.04 or later, run as root:" \
      "apt-get install ${missing[*]}"
  fi
  say "building without them"
}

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

# One job per core, but no more than leaves each compiler 1 GiB.
job_count() {
  local memory_gib limit jobs
  memory_gib=$(awk '/^MemAvailable:/ { print int($2 / 1048576) }' /proc/meminfo)
  for limit in /sys/fs/cgroup/memory.max /sys/fs/cgroup/memory/memory.limit_in_bytes; do
    if [[ -r $limit ]] && read -r limit <"$limit" && [[ $limit =~ ^[0-9]+$ ]]; then
      memory_gib=$((limit >> 30 < memory_gib ? limit >> 30 : memory_gib))
    fi
  done
  jobs=$(nproc)
  jobs=$((memory_gib < jobs ? memory_gib : jobs))
  echo "${CMAKE_BUILD_PARALLEL_LEVEL:-$((jobs < 1 ? 1 : jobs))}"
}

# configure PRESET [with-tests]. Tests, once on, stay on, so callers do not undo each other's work.
configure() {
  local preset=$1 tests=OFF log
  local folder=$root/build/$preset
  local cache=$folder/CMakeCache.txt
  [[ ${2:-} != with-tests ]] || tests=ON
  if [[ -f $folder/build.ninja && -f $cache &&
    $(sed -n 's/^CMAKE_HOME_DIRECTORY:INTERNAL=//p' "$cache") -ef $root ]]; then
    if [[ $tests == OFF ]] || grep -qx 'SHARDSIM_BUILD_TESTS:BOOL=ON' "$cache"; then return; fi
  else
    # Left by a failed attempt, or by a checkout that has since been moved or copied.
    rm -f "$cache"
  fi
  say "configuring build/$preset"
  if ! log=$(cmake -S "$root" --preset "$preset" -DSHARDSIM_BUILD_TESTS=$tests 2>&1); then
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
    lacking "the build failed; the compiler's messages are on standard error"
}
