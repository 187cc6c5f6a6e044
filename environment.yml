# What shardsim is built and tested with, for machines without apt or root.
name: shardsim
channels:
  - conda-forge
  - nodefaults
dependencies:
  - cxx-compiler
  - binutils
  - cmake >=3.22
  - ninja
  - ccache
  - cli11
  - fmt
  - libboost-devel
  - libhwy
  - libparquet >=25
  - libutf8proc
  - minizip
  - nlohmann_json
  - openblas
  - openmpi
  - tomlplusplus
  - xxhash
  - zlib
  # For ci/test.
  - benchmark
  - gmock
  - gtest
  - procps-ng
  - python >=3.11,<3.14
  - rapidcheck
