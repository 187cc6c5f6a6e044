cmake_minimum_required(VERSION 3.22)
project(shardsim VERSION 0.1.0 LANGUAGES CXX)

option(SHARDSIM_BUILD_TESTS "Build the tests and the benchmarks" ${PROJECT_IS_TOP_LEVEL})
option(SHARDSIM_WARNINGS_AS_ERRORS "Fail the build on a compiler warning" OFF)
set(SHARDSIM_SANITIZERS "" CACHE STRING "Value for -fsanitize=, such as address,undefined")

include(cmake/Compiler.cmake)
include(cmake/Sources.cmake)
include(cmake/Cuda.cmake)

add_subdirectory(src)
add_subdirectory(sim)
if(SHARDSIM_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
  add_subdirectory(property_tests)
  add_subdirectory(bench)
endif()
