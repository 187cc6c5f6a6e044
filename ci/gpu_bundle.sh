# shellcheck shell=bash
# shellcheck disable=SC2154  # ci/gpu sets root, programs, out and fails_in_json.
# Packing the bundle of ci/gpu, and starting its programs wherever it was unpacked.

bundle_name=shardsim-gpu
bundle_manifest=BUNDLE
bundle_limit_bytes=$((50 << 20))
device_test_programs=(gpu_tests)
gpu_programs=(shardsim gpu_bench "${device_test_programs[@]}")
# It is opened at run time, so ldd does not name it. The tests compare dense layers with the CPU's.
blas_library=libopenblas.so.0

# These must be the other machine's own: they go with its loader, its driver or its toolkit.
is_left_to_the_machine() {
  [[ $1 =~ ^lib(c|m|dl|rt|util|pthread|stdc\+\+|gcc_s|cuda|cudart|cublas|cublasLt|nccl)\.so ]]
}

# Prints the name and the path of each library that the files load, with "not" for a missing one.
libraries_of() { ldd -- "$@" | sed -nE 's/^\s*(\S+) => (not|.*\S) (found|\(0x.*)$/\1 \2/p' | sort -u; }

pack_bundle() {
  local staging name path size archive=$out/$bundle_name.tar.gz
  [[ ! -f $bundle_manifest ]] || lacking "a bundle cannot pack another; run this in a checkout"
  local kernels="with CUDA kernels"
  if [[ $(readelf --sections --wide -- "$programs/shardsim") != *.nv_fatbin* ]]; then
    rehearsing || lacking "the programs were built without nvcc, so they could not use a GPU"
    kernels="WITHOUT CUDA kernels"
  fi
  staging=$(mktemp -d -- "$out/packing.XXXXXX")
  # shellcheck disable=SC2064  # The variable is gone by the time that the trap runs.
  trap "rm -rf -- $(printf %q "$staging")" EXIT
  local top=$staging/$bundle_name
  mkdir -p "$top"/{bin,lib,share/shardsim}
  for name in "${gpu_programs[@]}"; do strip --strip-debug -o "$top/bin/$name" "$programs/$name"; done
  path=$(c++ -print-file-name="$blas_library")
  cp -L -- "$path" "$top/lib/" || lacking "$blas_library is not installed, so it cannot be packed"
  local packed=$path
  while read -r name path; do
    if is_left_to_the_machine "$name"; then continue; fi
    [[ $path != not ]] || lacking "$name is not installed, so it cannot be packed"
    cp -L -- "$path" "$top/lib/$name"
    packed+=";$path"
  done < <(libraries_of "${gpu_programs[@]/#/"$programs/"}" "$path")
  cmake "-Dlibraries=$packed" "-DCMAKE_INSTALL_PREFIX=$top" -P cmake/CarryLicenses.cmake >/dev/null ||
    lacking "a licence could not be packed; the reason is on standard error"
  cp -R --parents ci/{gpu,gpu_bundle.sh,gpu_stages.sh,setup.sh,dependencies.sh,arrow.sh,conda.sh} \
    bench/embedding_bag.py fixtures "$top"
  ln -s ../../fixtures "$top/share/shardsim/fixtures"
  echo "bundle of $(git describe --always --dirty 2>/dev/null || echo 'an unknown commit')," \
    "built for $(uname -m) and $(getconf GNU_LIBC_VERSION), $kernels" >"$top/$bundle_manifest"

  tar -C "$staging" --owner 0 --group 0 -czf "$staging/archive" "$bundle_name"
  size=$(stat -c %s "$staging/archive")
  if ((size >= bundle_limit_bytes)); then
    lacking "the bundle takes $((size >> 20)) MiB, and the limit is $((bundle_limit_bytes >> 20))"
  fi
  mv -- "$staging/archive" "$archive"
  echo "$archive: $(((size + (1 << 20) - 1) >> 20)) MiB"
  if $fails_in_json; then
    printf '{"format":1,"ok":true,"bundle":%s,"bytes":%d}\n' "$(json_string "$archive")" "$size" >&3
  fi
}

# Sets library_path and borrowed. A library that the machine has wins over the bundle's copy, so that its mpirun
# and the programs agree on one MPI. Nothing is exported, since Python has libraries of its own.
find_libraries() {
  local toolkit folder name missing
  toolkit=${CUDA_HOME:-/usr/local/cuda}
  if [[ -z ${CUDA_HOME:-} ]] && has_command nvcc; then
    toolkit=$(dirname -- "$(dirname -- "$(readlink -f -- "$(command -v nvcc)")")")
  fi
  PATH+=:$toolkit/bin
  library_path=${LD_LIBRARY_PATH:-}
  # A machine without a toolkit may have cuBLAS and NCCL from the packages that PyTorch needs.
  local packaged=()
  mapfile -t packaged < <(python3 -c 'import glob, nvidia
for top in nvidia.__path__: print(*glob.glob(glob.escape(top) + "/*/lib"), sep="\n")' 2>/dev/null)
  for folder in "$toolkit/lib64" "$toolkit/lib" "${packaged[@]}"; do
    [[ ! -d $folder ]] || library_path+=${library_path:+:}$folder
  done

  borrowed=$out/borrowed-libraries
  [[ $borrowed != *[:\;]* ]] || lacking "the loader cannot search a path with a colon or a semicolon"
  mkdir -p -- "$borrowed"
  library_path+=${library_path:+:}$borrowed
  find "$borrowed" -maxdepth 1 -type l -delete
  local loaders=("${gpu_programs[@]/#/"$programs/"}")
  if [[ -f $root/lib/$blas_library ]]; then
    ln -s -- "$root/lib/$blas_library" "$borrowed/"
    loaders+=("$borrowed/$blas_library")
  fi
  # A borrowed library may need others in its turn.
  while :; do
    mapfile -t missing < <(LD_LIBRARY_PATH=$library_path libraries_of "${loaders[@]}" | sed -n 's/ not$//p')
    ((${#missing[@]} > 0)) || break
    for name in "${missing[@]}"; do
      if [[ ! -f $root/lib/$name || -e $borrowed/$name ]]; then
        lacking "$name was not found; set CUDA_HOME, or add its folder to LD_LIBRARY_PATH"
      fi
      ln -s -- "$root/lib/$name" "$borrowed/$name"
    done
  done
  run_program shardsim --version >/dev/null || lacking "the programs do not start on this machine"
}

run_program() { LD_LIBRARY_PATH=$library_path "$programs/$1" "${@:2}"; }
