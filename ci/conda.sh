# shellcheck shell=bash
# shellcheck disable=SC2154  # Part of ci/setup.sh.
# Building in a conda-forge environment, for machines without apt or root.

# Empty while the system's compiler and libraries are used.
conda_prefix=''
# Once a checkout is built in an environment, these lead to it, and to its mpirun alone.
conda_link=$root/build/conda
conda_programs=$root/build/conda-programs

# The compiler and CMake need no more of an activation than this.
enter_conda() {
  conda_prefix=$1
  export CONDA_PREFIX=$1 PATH=$1/bin:$PATH
  [[ ${CXX:-} == "$1"/* ]] || export CXX=$1/bin/c++
}

remember_conda() {
  if [[ $(readlink -- "$conda_link") == "$conda_prefix" ]]; then return; fi
  rm -f -- "$conda_link" "$conda_programs/mpirun"
  [[ -n $conda_prefix ]] || return 0
  say "building in the conda environment $conda_prefix"
  mkdir -p -- "$conda_programs"
  ln -s -- "$conda_prefix/bin/mpirun" "$conda_programs/mpirun"
  ln -s -- "$conda_prefix" "$conda_link"
}

# Outside the checkout and named by its packages, so that checkouts share it.
own_conda_folder() {
  echo "${XDG_CACHE_HOME:-$HOME/.cache}/shardsim/conda-$(conda_packages | sha256sum | cut -c 1-12)"
}

conda_packages() {
  sed -n '/^dependencies:/,$ s/^  - //p' "$root/environment.yml" | tr -d ' '
}

# These are often shell functions, which a script sees only through the variables.
conda_program() {
  local program
  for program in micromamba "${MAMBA_EXE:-mamba}" mamba conda "${CONDA_EXE:-conda}"; do
    if command -v -- "$program"; then return; fi
  done
  return 1
}

make_conda_environment() {
  local folder program packages
  folder=$(own_conda_folder)
  mkdir -p -- "${folder%/*}" || return
  (
    exec 8<"${folder%/*}"
    if has_command flock; then flock 8; fi
    [[ ! -f $folder/installed ]] || exit 0
    program=$(conda_program) || { say "there is no micromamba, mamba or conda" && exit 1; }
    say "installing environment.yml from conda-forge in $folder, with ${program##*/} (400 MB)"
    mapfile -t packages < <(conda_packages)
    rm -rf -- "$folder"
    # The one spelling that all three programs take, and that ignores the user's other channels.
    "$program" create --yes --quiet --prefix "$folder" --override-channels --channel conda-forge \
      "${packages[@]}" && touch "$folder/installed"
  ) >&2
}
