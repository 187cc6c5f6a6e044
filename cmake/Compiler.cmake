# Nothing here reaches a project that adds this one: the variables and options are the folder's own.
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
if(NOT DEFINED CMAKE_UNITY_BUILD)
  set(CMAKE_UNITY_BUILD ON)
endif()

if(PROJECT_IS_TOP_LEVEL)
  set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
  if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
    set_property(CACHE CMAKE_BUILD_TYPE PROPERTY VALUE Release)
  endif()
  find_program(SHARDSIM_CCACHE ccache)
  if(SHARDSIM_CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
    # Relative paths let several checkouts share one cache.
    set(CMAKE_CXX_COMPILER_LAUNCHER
        ${CMAKE_COMMAND} -E env CCACHE_BASEDIR=${PROJECT_SOURCE_DIR} CCACHE_NOHASHDIR=1
        CCACHE_SLOPPINESS=pch_defines,time_macros ${SHARDSIM_CCACHE})
  endif()
  include(CheckLinkerFlag)
  check_linker_flag(CXX -fuse-ld=lld SHARDSIM_HAS_LLD)
  if(SHARDSIM_HAS_LLD)
    add_link_options(-fuse-ld=lld)
  endif()
endif()

# A unity file names its sources by their whole paths, which would otherwise get into assertions and
# keep checkouts from sharing a cache.
add_compile_options(-fmacro-prefix-map=${PROJECT_SOURCE_DIR}/=)

# A contracted multiply-add rounds once instead of twice, so results would depend on the chip.
add_compile_options(-ffp-contract=off -Wall -Wextra -Wno-missing-field-initializers)
# At -O2, GCC vectorises few loops unless they are marked. This links no OpenMP runtime.
add_compile_options(-fopenmp-simd)
# A new sharding type or optimizer must not compile until every switch over them handles it.
add_compile_options(-Werror=switch)
if(SHARDSIM_WARNINGS_AS_ERRORS)
  add_compile_options(-Werror)
endif()
if(SHARDSIM_SANITIZERS)
  add_compile_options(-fsanitize=${SHARDSIM_SANITIZERS} -fno-sanitize-recover=all
                      -fno-omit-frame-pointer)
  # Relocating the sanitizers' tables would take a third of each start, and the tests make thousands.
  add_link_options(-fsanitize=${SHARDSIM_SANITIZERS}
                   $<$<STREQUAL:$<TARGET_PROPERTY:TYPE>,EXECUTABLE>:-no-pie>)
endif()
