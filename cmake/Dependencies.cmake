# Finds the libraries that every build needs, and names all that are missing in one message.

# The compiler of a conda environment cannot use the system's libraries.
set(conda_prefix "$ENV{CONDA_PREFIX}")
cmake_path(IS_PREFIX conda_prefix "${CMAKE_CXX_COMPILER}" compiler_is_from_conda)
if(conda_prefix AND compiler_is_from_conda)
  list(APPEND CMAKE_PREFIX_PATH ${conda_prefix})
endif()

find_package(Threads REQUIRED)
find_package(Boost 1.74 CONFIG QUIET COMPONENTS context)
find_package(CLI11 CONFIG QUIET)
find_package(fmt CONFIG QUIET)
find_package(hwy CONFIG QUIET)
find_package(nlohmann_json CONFIG QUIET)
find_package(tomlplusplus CONFIG QUIET)
find_package(ZLIB QUIET)
include(${CMAKE_CURRENT_LIST_DIR}/Arrow.cmake)
include(${CMAKE_CURRENT_LIST_DIR}/PlainLibraries.cmake)
find_library(SHARDSIM_OPENBLAS_LIBRARY openblas)
find_path(SHARDSIM_CBLAS_INCLUDE_DIR cblas.h PATH_SUFFIXES openblas)
find_path(SHARDSIM_MINIZIP_INCLUDE_DIR minizip/unzip.h)
find_path(SHARDSIM_UTF8PROC_INCLUDE_DIR utf8proc.h)
find_path(SHARDSIM_XXHASH_INCLUDE_DIR xxhash.h)

set(missing_in_debian "")
set(missing_in_conda "")
function(shardsim_need debian_name conda_name)
  if(NOT (${ARGN}))
    set(missing_in_debian "${missing_in_debian} ${debian_name}" PARENT_SCOPE)
    set(missing_in_conda "${missing_in_conda} ${conda_name}" PARENT_SCOPE)
  endif()
endfunction()
shardsim_need(libboost-context-dev libboost-devel Boost_FOUND)
shardsim_need(libcli11-dev cli11 CLI11_FOUND)
shardsim_need(libfmt-dev fmt fmt_FOUND)
shardsim_need(libhwy-dev libhwy hwy_FOUND)
shardsim_need(libminizip-dev minizip SHARDSIM_minizip_LIBRARY AND SHARDSIM_MINIZIP_INCLUDE_DIR)
shardsim_need(libopenblas-dev openblas SHARDSIM_OPENBLAS_LIBRARY AND SHARDSIM_CBLAS_INCLUDE_DIR)
shardsim_need(libtomlplusplus-dev tomlplusplus tomlplusplus_FOUND)
shardsim_need(libutf8proc-dev libutf8proc SHARDSIM_utf8proc_LIBRARY AND SHARDSIM_UTF8PROC_INCLUDE_DIR)
shardsim_need(libxxhash-dev xxhash SHARDSIM_xxhash_LIBRARY AND SHARDSIM_XXHASH_INCLUDE_DIR)
shardsim_need(nlohmann-json3-dev nlohmann_json nlohmann_json_FOUND)
shardsim_need(zlib1g-dev zlib ZLIB_FOUND)
if(missing_in_debian)
  message(FATAL_ERROR
    " shardsim is built from source, and needs libraries that were not found.\n"
    " On Debian 12, Ubuntu 24.04 or later:\n"
    "   sudo apt-get install${missing_in_debian}\n"
    " Without root, in an active conda environment (environment.yml lists all that it needs):\n"
    "   conda install -c conda-forge cxx-compiler binutils${missing_in_conda}\n"
    " Or add the folders where they are installed to CMAKE_PREFIX_PATH.\n"
    "${arrow_remedy}")
endif()
if(arrow_remedy)
  # Only the simulator reads data files, and a project that adds this one may not want it.
  if(PROJECT_IS_TOP_LEVEL OR SHARDSIM_INSTALL OR SHARDSIM_BUILD_TESTS)
    message(FATAL_ERROR "${arrow_remedy}")
  endif()
  message(STATUS "shardsim::sim and shardsim::program are left out.\n${arrow_remedy}")
endif()

target_include_directories(shardsim::minizip INTERFACE ${SHARDSIM_MINIZIP_INCLUDE_DIR})
target_include_directories(shardsim::utf8proc INTERFACE ${SHARDSIM_UTF8PROC_INCLUDE_DIR})

# The sources include fmt/core.h, which compiles sooner in old releases, and lacks fmt::format in new.
if(fmt_VERSION VERSION_GREATER_EQUAL 11)
  add_compile_definitions(FMT_DEPRECATED_HEAVY_CORE)
endif()

set(SHARDSIM_HAS_MPI OFF)
if(SHARDSIM_MPI)
  if(PROJECT_IS_TOP_LEVEL)
    set(MPI_CXX_SKIP_MPICXX ON CACHE BOOL "Leave out MPI's C++ bindings, which the standard dropped")
  endif()
  find_package(MPI COMPONENTS CXX)
  if(MPI_FOUND)
    set(SHARDSIM_HAS_MPI ON)
  endif()
endif()
