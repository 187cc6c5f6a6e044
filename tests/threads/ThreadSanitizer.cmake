# Under ThreadSanitizer there is one program, of the tests that start threads. The simulator has none,
# as its ranks are fibers, so only the files that these tests need are taken from it.
add_executable(threads_tests)
shardsim_add_sources(threads_tests FOLDERS threads device tune_zch EXCEPT tensor_test)
shardsim_add_sources(threads_tests FOLDERS ../tools/tune_zch EXCEPT "_(command|report)\\.cpp$")
target_sources(threads_tests PRIVATE ${PROJECT_SOURCE_DIR}/sim/shardsim/backend/mpi_launch.cpp)

# So is every file of tests/kernels with a suite whose name has "Thread" in it.
file(GLOB kernel_tests CONFIGURE_DEPENDS kernels/*_test.cpp)
foreach(file IN LISTS kernel_tests)
  file(STRINGS ${file} suites REGEX "^TEST(_[FP])?\\([A-Za-z]*Thread")
  if(suites)
    target_sources(threads_tests PRIVATE ${file})
  endif()
endforeach()

target_include_directories(threads_tests PRIVATE ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/sim)
# The linker drops the functions of those files that call the rest of the simulator.
target_compile_options(threads_tests PRIVATE -O0 -ffunction-sections)
target_link_options(threads_tests PRIVATE LINKER:--gc-sections)
target_link_libraries(threads_tests PRIVATE shardsim GTest::gmock GTest::gtest_main fmt::fmt hwy::hwy)
# The suites that are left out share a file with those that have threads, and have none.
gtest_discover_tests(threads_tests DISCOVERY_MODE PRE_TEST WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}
                     TEST_FILTER "-BlockCache.*:HitBound.*:ParityTest.*" PROPERTIES LABELS threads)
