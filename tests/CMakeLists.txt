find_package(GTest CONFIG REQUIRED)
include(GoogleTest)

if(SHARDSIM_SANITIZERS STREQUAL "thread")
  include(threads/ThreadSanitizer.cmake)
  return()
endif()

# One program per folder (tests/plan makes plan_tests), so that work on one layer builds one.
function(shardsim_add_test_program name folder)
  add_executable(${name})
  shardsim_add_sources(${name} ${folder})
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR})
  # Optimising GoogleTest's macros doubles the build and speeds up nothing under test.
  target_compile_options(${name} PRIVATE -O0)
  target_link_libraries(${name} PRIVATE shardsim_sim shardsim::arrow GTest::gmock GTest::gtest_main
                                        fmt::fmt hwy::hwy nlohmann_json::nlohmann_json)
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
endfunction()

file(GLOB test_files CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} */*_test.cpp)
list(TRANSFORM test_files REPLACE "/.*" "" OUTPUT_VARIABLE test_folders)
list(REMOVE_DUPLICATES test_folders)
foreach(folder IN LISTS test_folders)
  shardsim_add_test_program(${folder}_tests ${folder})
endforeach()

if(SHARDSIM_HAS_MPI)
  target_compile_definitions(mpi_tests PRIVATE SHARDSIM_TESTS_HAVE_MPI)
  target_link_libraries(mpi_tests PRIVATE MPI::MPI_CXX)
endif()

target_link_libraries(bugs_tests PRIVATE shardsim_cli)

target_link_libraries(parsers_tests PRIVATE ZLIB::ZLIB)
target_link_libraries(readers_tests PRIVATE ZLIB::ZLIB)

# Some of these tests start the real program, which lies beside them.
target_link_libraries(cli_tests PRIVATE shardsim_cli)
add_dependencies(cli_tests shardsim_program)

find_package(Python3 3.11 QUIET COMPONENTS Interpreter)
if(Python3_FOUND)
  add_test(NAME mutation_tests COMMAND Python3::Interpreter -B -m unittest discover -s tests/mutation
           WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  set_tests_properties(mutation_tests PROPERTIES ENVIRONMENT PYTHONPATH=${PROJECT_SOURCE_DIR}/ci)
endif()

# Each file is one test, run with the packages of ci/python-tests.txt. $SHARDSIM is the program.
file(GLOB python_tests CONFIGURE_DEPENDS python/test_*.py)
foreach(file IN LISTS python_tests)
  get_filename_component(name ${file} NAME_WE)
  add_test(NAME python.${name}
           COMMAND ${CMAKE_COMMAND} -E env SHARDSIM=$<TARGET_FILE:shardsim_program>
                   PYTHONPATH=${PROJECT_SOURCE_DIR}/python ${PROJECT_SOURCE_DIR}/ci/python -B -m
                   unittest discover -s tests/python -p ${name}.py
           WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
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
