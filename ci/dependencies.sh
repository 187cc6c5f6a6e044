# shellcheck shell=bash
# shellcheck disable=SC2034,SC2154  # Part of ci/setup.sh, for the scripts that source that.
# What must be installed, and installing it: with apt where that is allowed, or else with conda.

# Debian's names. After a colon comes a command that will do, wherever it came from, or a header by
# which the package is known where dpkg cannot be asked. environment.yml has conda's names.
build_packages=(
  g++:c++ cmake:cmake ninja-build:ninja libboost-context-dev:boost/context/fiber.hpp
  libcli11-dev:CLI/CLI.hpp libfmt-dev:fmt/core.h libhwy-dev:hwy/highway.h
  libminizip-dev:minizip/unzip.h libopenblas-dev:cblas.h libtomlplusplus-dev:toml++/toml.h
  libutf8proc-dev:utf8proc.h libxxhash-dev:xxhash.h nlohmann-json3-dev:nlohmann/json.hpp
  zlib1g-dev:zlib.h
)
test_packages=(
  libbenchmark-dev:benchmark/benchmark.h libgmock-dev:gmock/gmock.h libgtest-dev:gtest/gtest.h
  librapidcheck-dev:rapidcheck.h procps:pgrep python3:python3 python3-venv
)
# clang-tidy 22 takes less than half the time of Debian 12's default, 14.
lint_packages=(
  clang-format:clang-format clang-tidy-22 git:git libclang-rt-22-dev shellcheck:shellcheck
)
# The build works without these, so they are sought only along with others, or for a first build.
optional_packages=(ccache:ccache libopenmpi-dev openmpi-bin:mpirun)

may_install=true

has_header() {
  local folder folders=("$conda_prefix/include")
  if [[ -z $conda_prefix ]]; then
    local prefixes=/usr:/usr/local:${CMAKE_PREFIX_PATH:-}:
    IFS=: read -r -a folders <<<"${prefixes//://include:}${CPATH:-}"
  fi
  for folder in "${folders[@]}"; do
    if [[ -f $folder/$1 || -f $folder/openblas/$1 ]]; then return; fi
  done
  return 1
}

# Prints those of the given packages that are missing, one a line.
missing_packages() {
  local entry name installed='' can_ask_dpkg=false
  if [[ -z $conda_prefix ]] && has_command dpkg-query; then
    can_ask_dpkg=true
    installed=$(dpkg-query --show --showformat '${Package} ${db:Status-Status}\n' "${@%%:*}" \
      2>/dev/null) || true
  fi
  for entry in "$@"; do
    name=${entry%%:*}
    if [[ $entry == *:* && $entry != *.h && $entry != *.hpp ]]; then
      has_command "${entry#*:}" || echo "$name"
    elif $can_ask_dpkg; then
      [[ $'\n'$installed == *$'\n'"$name installed"* ]] || echo "$name"
    elif [[ $entry == *:* ]]; then
      has_header "${entry#*:}" || echo "$name"
    fi
  done
}

# apt_install REQUIRED OPTIONAL, each a list of names in one word.
apt_install() {
  local apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=120) names
  has_command apt-get || { say "this machine has no apt-get" && return 1; }
  if ((EUID != 0)); then
    has_command sudo || { say "apt-get takes root, and there is no sudo" && return 1; }
    sudo true || { say "apt-get takes root, and sudo refuses" && return 1; }
    apt=(sudo "${apt[@]}")
  fi
  say "installing them with apt-get"
  # One unreachable source fails the update, though the others may have all that is needed.
  "${apt[@]}" update >&2 || true
  read -r -a names <<<"$1 $2"
  if "${apt[@]}" install --yes --no-install-recommends "${names[@]}" >&2; then return; fi
  [[ -n $1 && -n $2 ]] || return 1
  say "trying again without $2"
  read -r -a names <<<"$1"
  "${apt[@]}" install --yes --no-install-recommends "${names[@]}" >&2
}

# Exits with what the user can do about these packages.
lacking_packages() {
  local remedy="On Debian 12, Ubuntu 24.04 or later, run as root: apt-get install $*"
  if [[ -n $conda_prefix ]]; then
    remedy="The conda environment lacks what Debian calls $*. Without --no-install, this script"
    remedy+=" makes one from environment.yml, which takes micromamba, mamba or conda on PATH"
  elif [[ ${SHARDSIM_PACKAGES:-} != system ]]; then
    remedy+=" - or, without root, let this script make a conda-forge environment, which takes"
    remedy+=" micromamba, mamba or conda on PATH"
  fi
  lacking "packages are missing. $remedy"
}

# refuse_missing REQUIRED exits, naming all that is missing, if that is anything.
refuse_missing() {
  has_arrow || say_how_to_get_arrow
  [[ -z $1 ]] || lacking_packages "$1"
  has_arrow || lacking "Apache Arrow is missing. Without --no-install, this script gets it"
}

# Enters the conda environment that this checkout is built in, if there is one.
choose_toolchain() {
  case ${SHARDSIM_PACKAGES:-} in
    system) return ;;
    '' | conda) ;;
    *) say "SHARDSIM_PACKAGES must be system or conda, or unset" && exit 2 ;;
  esac
  if [[ -x $conda_link/bin/c++ ]]; then
    enter_conda "$(readlink -- "$conda_link")"
  elif [[ -x ${CONDA_PREFIX:-/none}/bin/c++ &&
    -z $(enter_conda "$CONDA_PREFIX" && missing_packages "${build_packages[@]}") ]]; then
    # A build that works already is not thrown away for an environment that happens to be active.
    if [[ ${SHARDSIM_PACKAGES:-} == conda || ! -f $root/build/release/build.ninja ]]; then
      enter_conda "$CONDA_PREFIX"
    fi
  elif [[ ${SHARDSIM_PACKAGES:-} == conda ]]; then
    enter_conda "$(own_conda_folder)"
    if $may_install && ! make_conda_environment; then
      lacking "the conda environment could not be made; the reason is on standard error"
    fi
  fi
}

# Prints what is missing of these packages, installs nothing, and exits.
list_missing_packages() {
  local required optional=''
  may_install=false
  choose_toolchain
  required=$(missing_packages "$@" | paste -s -d ' ')
  [[ -n $conda_prefix ]] || optional=$(missing_packages "${optional_packages[@]}" | paste -s -d ' ')
  [[ -z $optional ]] || say "missing, but optional: $optional"
  refuse_missing "$required"
  say "nothing that is required is missing"
  if $fails_in_json; then echo '{"format":1,"ok":true}' >&3; fi
  exit 0
}

install_packages() {
  local required optional=''
  required=$(missing_packages "$@" | paste -s -d ' ')
  if ! $may_install; then
    refuse_missing "$required"
    return
  fi
  if [[ -z $conda_prefix ]]; then
    if [[ -z $required && -f $root/build/release/build.ninja ]]; then return; fi
    optional=$(missing_packages "${optional_packages[@]}" | paste -s -d ' ')
    [[ -n $required$optional ]] || return 0
    say "missing packages: $required${required:+ }$optional"
    if apt_install "$required" "$optional"; then return; fi
    [[ -n $required ]] || say "building without them"
  fi
  [[ -n $required ]] || return 0
  if [[ ${SHARDSIM_PACKAGES:-} != system ]] && make_conda_environment; then
    enter_conda "$(own_conda_folder)"
    required=$(missing_packages "$@" | paste -s -d ' ')
  fi
  [[ -z $required ]] || lacking_packages "$required"
}

# Returns once these packages and Apache Arrow can be used, or exits with status 3.
need_packages() {
  choose_toolchain
  install_packages "$@"
  need_arrow
  remember_conda
}
