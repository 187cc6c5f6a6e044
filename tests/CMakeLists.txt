find_package(GTest CONFIG REQUIRED)
include(GoogleTest)

if(SHARDSIM_SANITIZERS STREQUAL "thread")
  include(threads/ThreadSanitizer.cmake)
  return()
endif()

# All test programs share this target's settings and its precompiled header.
add_library(test_settings INTERFACE)
# Optimising GoogleTest's macros doubles the build and speeds up nothing under test.
target_compile_options(test_settings INTERFACE -O0)
target_link_libraries(test_settings INTERFACE shardsim_tools shardsim_sim shardsim::arrow fmt::fmt
  GTest::gmock GTest::gtest_main hwy::hwy nlohmann_json::nlohmann_json ZLIB::ZLIB)

function(shardsim_add_test_program name)
  add_executable(${name})
  shardsim_add_sources(${name} FOLDERS ${ARGN})
  target_link_libraries(${name} PRIVATE test_settings)
  if(name STREQUAL "unit_tests")
    shardsim_precompile(${name} gmock/gmock.h gtest/gtest.h)
  else()
    target_precompile_headers(${name} REUSE_FROM unit_tests)
  endif()
  # Some tests start the real program, which lies beside them.
  add_dependencies(${name} shardsim_program)
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
endfunction()

# The other programs replace operator new, go into ci/gpu's bundle, run under mpirun, and wrap the
# CUDA runtime.
set(own_programs allocation gpu mpi nccl)
file(GLOB folders CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} */*_test.cpp)
list(TRANSFORM folders REPLACE "/.*" "")
list(REMOVE_DUPLICATES folders)
list(REMOVE_ITEM folders ${own_programs})
shardsim_add_test_program(unit_tests ${folders})
foreach(folder IN LISTS own_programs)
  shardsim_add_test_program(${folder}_tests ${folder})
endforeach()

if(SHARDSIM_HAS_MPI)
  target_compile_definitions(mpi_tests PRIVATE SHARDSIM_TESTS_HAVE_MPI)
  target_link_libraries(mpi_tests PRIVATE MPI::MPI_CXX)
  set_target_properties(mpi_tests PROPERTIES DISABLE_PRECOMPILE_HEADERS ON)
endif()

find_package(Python3 3.11 QUIET COMPONENTS Interpreter)
if(Python3_FOUND)
  add_test(NAME mutation_tests COMMAND Python3::Interpreter -B -m unittest discover -s tests/mutation
           WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  set_tests_properties(mutation_tests PROPERTIES ENVIRONMENT PYTHONPATH=${PROJECT_SOURCE_DIR}/ci)
endif()

# Each file is one test, run with the packages of ci/python-tests.txt. $SHARDSIM is the program.
file(GLOB_RECURSE python_tests CONFIGURE_DEPENDS python/test_*.py)
foreach(file IN LISTS python_tests)
  get_filename_component(name ${file} NAME_WE)
  get_filename_component(folder ${file} DIRECTORY)
  add_test(NAME python.${name}
           COMMAND ${CMAKE_COMMAND} -E env SHARDSIM=$<TARGET_FILE:shardsim_program>
                   PYTHONPATH=${PROJECT_SOURCE_DIR}/python ${PROJECT_SOURCE_DIR}/ci/python -B -m
                   unittest discover -t tests/python -s ${folder} -p ${name}.py
           WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  # They are the longest, so they start first.
  set_tests_properties(python.${name} PROPERTIES COST 100)
endforeach()

include(stand_ins/StandIns.cmake)

# The examples are a project of their own. This target is never built: it gives clang-tidy their
# compile commands.
file(GLOB examples CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/examples/cpp/*.cpp)
if(NOT SHARDSIM_HAS_MPI)
  list(FILTER examples EXCLUDE REGEX "_mpi\\.cpp$")
endif()
if(examples)
  add_library(linted_examples OBJECT EXCLUDE_FROM_ALL ${examples})
  set_target_properties(linted_examples PROPERTIES UNITY_BUILD OFF)
  target_compile_definitions(linted_examples PRIVATE MPICH_SKIP_MPICXX OMPI_SKIP_MPICXX)
  target_link_libraries(linted_examples PRIVATE shardsim_sim GTest::gtest
                                                $<TARGET_NAME_IF_EXISTS:MPI::MPI_CXX>)
endif()

option(SHARDSIM_FUZZ_PARSERS "Add parser_fuzzer, which needs clang" OFF)
if(SHARDSIM_FUZZ_PARSERS)
  include(parsers/Fuzzer.cmake)
endif()
