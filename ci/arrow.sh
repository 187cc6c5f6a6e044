# shellcheck shell=bash
# shellcheck disable=SC2154  # Part of ci/setup.sh.
# Getting Apache Arrow. Debian and Ubuntu have no package, but Arrow's wheel has the C++ libraries.

pyarrow_pin() { sed -nE 's/^requires = .*pyarrow==([0-9.]+).*/\1/p' "$root/pyproject.toml"; }

pyarrow_folder() { echo "${XDG_CACHE_HOME:-$HOME/.cache}/shardsim/pyarrow-$(pyarrow_pin)"; }

# Looks where cmake/Arrow.cmake does.
has_arrow() {
  local prefix prefixes header major oldest pin system=/usr/local:/usr
  pin=$(pyarrow_pin)
  oldest=$(sed -nE 's/^set\(oldest_arrow ([0-9]+)\)/\1/p' "$root/cmake/Arrow.cmake")
  IFS=: read -r -a prefixes <<<"${CMAKE_PREFIX_PATH:-}:${conda_prefix:-$system}"
  for prefix in "$(pyarrow_folder)" "${prefixes[@]}"; do
    [[ ! -d $prefix/pyarrow-$pin.dist-info ]] || return 0
    header=$prefix/include/parquet/parquet_version.h
    [[ -f $header ]] || continue
    major=$(sed -n 's/^#define PARQUET_VERSION_MAJOR //p' "$header")
    ((major < oldest)) || return 0
  done
  return 1
}

say_how_to_get_arrow() {
  say "Apache Arrow is missing. This gets it without root:" \
    "python3 -m pip install --no-deps --target $(printf %q "$(pyarrow_folder)") pyarrow==$(pyarrow_pin)"
}

python_has() { python3 -c "import $1" 2>/dev/null; }

# Debian's Python may have either of these without the other.
has_pip() { python_has pip || python_has ensurepip; }

install_pyarrow() {
  local folder python=python3
  folder=$(pyarrow_folder)
  mkdir -p -- "${folder%/*}" || return
  (
    exec 8<"${folder%/*}"
    if has_command flock; then flock 8; fi
    ! has_arrow || exit 0
    say "installing Apache Arrow from its wheel in $folder, with pip (50 MB)"
    # The folder gets its name last, so that an interrupted attempt is not taken for an installation.
    rm -rf -- "$folder" "$folder.partial"
    if ! python_has pip; then
      python3 -m venv "$folder.partial/venv" || exit
      python=$folder.partial/venv/bin/python
    fi
    # No Python loads this copy, so the wheel for one version serves whichever is here.
    PIP_REQUIRE_VIRTUALENV=0 PIP_ROOT_USER_ACTION=ignore "$python" -m pip install --quiet \
      --disable-pip-version-check --no-user --no-compile --no-deps --only-binary :all: \
      --python-version 3.11 --target "$folder.partial/wheel" "pyarrow==$(pyarrow_pin)" &&
      mv -- "$folder.partial/wheel" "$folder" && rm -rf -- "$folder.partial"
  ) >&2
}

# Returns once CMake will find Arrow, or exits with status 3.
need_arrow() {
  if has_arrow; then return; fi
  if ! has_pip && [[ -z $conda_prefix ]]; then
    say "missing packages: python3-pip, which fetches Apache Arrow"
    apt_install python3-pip '' || true
  fi
  if has_pip; then
    install_pyarrow || lacking "pip could not install Apache Arrow; the reason is on standard error"
  elif [[ ${SHARDSIM_PACKAGES:-} != system ]] && make_conda_environment; then
    enter_conda "$(own_conda_folder)"
  fi
  has_arrow || lacking "Apache Arrow is missing, and getting it takes python3 with pip (Debian's" \
    "python3-pip) or, unless SHARDSIM_PACKAGES is system, micromamba, mamba or conda on PATH"
}
