# Every .cu file of the library is compiled twice: by nvcc, where there is one, and as plain C++
# against the simulator's emulator. Those named *_vendor.cu call NVIDIA's libraries, so only nvcc
# sees them.
option(SHARDSIM_CUDA "Compile the kernels with nvcc, if it is found" ON)

file(GLOB_RECURSE SHARDSIM_KERNEL_SOURCES CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/shardsim/*.cu)

find_package(CUDAToolkit 12.0 QUIET)
set(SHARDSIM_HAS_CUDA_RUNTIME ${CUDAToolkit_FOUND})
set(SHARDSIM_HAS_NVCC OFF)
if(SHARDSIM_CUDA AND CUDAToolkit_FOUND AND NOT "$ENV{SHARDSIM_CUDA}" STREQUAL "OFF")
  set(SHARDSIM_HAS_NVCC ON)
  if(NOT CMAKE_CUDA_COMPILER)
    set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE})
  endif()
  # 90 also brings PTX, which the driver compiles for later chips.
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    set(CMAKE_CUDA_ARCHITECTURES "80-real;90")
  endif()
  set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
  if(PROJECT_IS_TOP_LEVEL)
    set(CMAKE_CUDA_FLAGS_RELEASE "-O2" CACHE STRING "nvcc's flags in a release build")
  endif()
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${CMAKE_CXX_COMPILER_LAUNCHER})
  enable_language(CUDA)
  # CMake before 3.25.2 does not know how to ask nvcc for C++20.
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA_STANDARD 20)
endif()
message(STATUS "CUDA kernels compiled by nvcc: ${SHARDSIM_HAS_NVCC}")

# Makes an object library of .cu files. It takes none of the directory's flags, which are g++'s.
function(shardsim_add_nvcc_objects name)
  add_library(${name} OBJECT ${ARGN})
  # A fused multiply-add would round differently from the CPU.
  set(options --fmad=false --expt-relaxed-constexpr -Xcompiler=-ffp-contract=off,-Wall)
  if(SHARDSIM_WARNINGS_AS_ERRORS)
    list(APPEND options --Werror=all-warnings)
  endif()
  set_target_properties(${name} PROPERTIES COMPILE_OPTIONS "${options}" UNITY_BUILD OFF)
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/src)
  set(lookups ${ARGN})
  list(FILTER lookups INCLUDE REGEX "/kernels/cuda/")
  list(FILTER lookups EXCLUDE REGEX "_vendor\\.cu$")
  # A spill to local memory costs a lookup speed. The kernels use all their registers, so it is an
  # error for the toolkit and the chips that they were tuned for, and must not stop other builds.
  set(spills -Xptxas=--warn-on-spills)
  if(CUDAToolkit_VERSION MATCHES "^13\\.0\\." AND CMAKE_CUDA_ARCHITECTURES STREQUAL "80-real;90")
    string(APPEND spills ,--warning-as-error)
  endif()
  set_source_files_properties(${lookups} PROPERTIES COMPILE_OPTIONS ${spills})
endfunction()

# Gives the library its CUDA device and kernels, or the files that say that it has none.
function(shardsim_add_cuda target)
  if(SHARDSIM_HAS_CUDA_RUNTIME)
    shardsim_add_sources(${target} FOLDERS shardsim/device/cuda)
    target_link_libraries(${target} PRIVATE CUDA::cudart_static)
  else()
    target_sources(${target} PRIVATE shardsim/device/no_cuda.cpp)
  endif()
  if(SHARDSIM_HAS_NVCC)
    shardsim_add_nvcc_objects(shardsim_kernels ${SHARDSIM_KERNEL_SOURCES})
    target_sources(${target} PRIVATE $<TARGET_OBJECTS:shardsim_kernels>)
  else()
    target_sources(${target} PRIVATE shardsim/embedding/no_cuda_parts.cpp)
  endif()
endfunction()

# Each .cu file gets a .cpp file that includes the emulator's prelude and then it, so compilers and
# linters take it for what it then is.
function(shardsim_add_emulated_kernels target)
  set(sources ${SHARDSIM_KERNEL_SOURCES})
  list(FILTER sources EXCLUDE REGEX "_vendor\\.cu$")
  foreach(source IN LISTS sources)
    cmake_path(RELATIVE_PATH source BASE_DIRECTORY ${PROJECT_SOURCE_DIR}/src)
    set(wrapper ${CMAKE_CURRENT_BINARY_DIR}/emulated/${source}.cpp)
    file(CONFIGURE OUTPUT ${wrapper} CONTENT
         "#include \"shardsim/runtime/simt/prelude.h\"\n#include \"${source}\"\n")
    target_sources(${target} PRIVATE ${wrapper})
    shardsim_set_unity_group(emulated ${wrapper})
  endforeach()
  # Set on the target, since a file with options of its own is left out of a unity build.
  target_compile_options(${target} PRIVATE -Wno-unknown-pragmas)
endfunction()
