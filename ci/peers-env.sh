# shellcheck shell=bash
# The environment that ci/peers runs TorchRec in. It lives outside the checkout, in a folder named
# by the pins. Needs ci/setup.sh.

torch_version=2.14.1

# PyPI's torch brings gigabytes of CUDA libraries, so conda-forge's CPU build is preferred.
install_torch() {
  if has_command micromamba; then
    micromamba create --quiet --yes --prefix "$1" --channel conda-forge --override-channels \
      python=3.13 "pytorch-cpu=$torch_version" numpy pip
  else
    python3 -m venv "$1" && "$1/bin/python" -m pip install --quiet "torch==$torch_version" numpy
  fi
}

# Sets peers_python, installing first if need be.
# shellcheck disable=SC2034,SC2154  # root is from ci/setup.sh, and peers_python is for the caller.
install_peers() {
  local pins=$root/ci/peers.txt folder=${XDG_CACHE_HOME:-$HOME/.cache}/shardsim/peers
  folder+=-$({ echo "$torch_version" && grep -v '^#' "$pins"; } | sha256sum | cut -c 1-12)
  peers_python=$folder/env/bin/python
  mkdir -p "$folder" || return
  (
    exec 8<"$folder"
    flock 8
    [[ ! -f $folder/installed ]] || exit 0
    say "installing TorchRec in $folder"
    rm -rf "$folder/env"
    install_torch "$folder/env" >&2 &&
      PIP_ROOT_USER_ACTION=ignore "$peers_python" -m pip install --quiet --no-deps -r "$pins" >&2 &&
      "$peers_python" -c 'import torchrec' &&
      touch "$folder/installed"
  )
}
