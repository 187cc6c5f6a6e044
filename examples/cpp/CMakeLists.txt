cmake_minimum_required(VERSION 3.22)
project(shardsim_examples LANGUAGES CXX)

find_package(shardsim 0.1 CONFIG REQUIRED)
find_package(GTest CONFIG REQUIRED)
find_package(rapidcheck CONFIG REQUIRED)
enable_testing()

foreach(name IN ITEMS spmd_gtest spmd_rapidcheck own_split_rule own_kernel own_optimizer)
  add_executable(${name} ${name}.cpp)
  target_link_libraries(${name} PRIVATE shardsim::sim GTest::gtest_main)
  add_test(NAME ${name} COMMAND ${name} WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
endforeach()
target_link_libraries(spmd_rapidcheck PRIVATE rapidcheck)
set_tests_properties(spmd_rapidcheck PROPERTIES ENVIRONMENT RC_PARAMS=seed=1)

add_executable(train_alone train_alone.cpp)
target_link_libraries(train_alone PRIVATE shardsim::shardsim)
add_test(NAME train_alone COMMAND train_alone)

set(public_headers embeddings own_parts spmd testing gtest rapidcheck)

if(shardsim_WITH_MPI)
  set(MPI_CXX_SKIP_MPICXX ON)
  find_package(MPI REQUIRED COMPONENTS CXX)
  add_executable(train_mpi train_mpi.cpp)
  target_link_libraries(train_mpi PRIVATE shardsim::shardsim MPI::MPI_CXX)
  list(APPEND public_headers mpi)

  set(launch ${MPIEXEC_EXECUTABLE} ${MPIEXEC_NUMPROC_FLAG})
  add_test(NAME train_mpi COMMAND ${launch} 4 $<TARGET_FILE:train_mpi>
           ${PROJECT_SOURCE_DIR}/items.npy checkpoint)
  # The last rank is given a file that is no matrix.
  add_test(NAME train_mpi_with_a_bad_file
           COMMAND ${launch} 3 $<TARGET_FILE:train_mpi> ${PROJECT_SOURCE_DIR}/items.npy unused
                   : ${MPIEXEC_NUMPROC_FLAG} 1 $<TARGET_FILE:train_mpi>
                   ${PROJECT_SOURCE_DIR}/model.toml unused)
  set_tests_properties(train_mpi_with_a_bad_file PROPERTIES
    PASS_REGULAR_EXPRESSION "trainer 0 stops: [^\n]*model.toml: rank 2 cannot start table")
  # These let Open MPI 4 and 5 run four ranks on one small machine, in a container too.
  set_property(TEST train_mpi train_mpi_with_a_bad_file PROPERTY ENVIRONMENT
    OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
    OMPI_MCA_rmaps_base_oversubscribe=1 PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe
    OMPI_MCA_mpi_yield_when_idle=1 OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,vader
    OMPI_MCA_btl_vader_single_copy_mechanism=none OMPI_MCA_plm_rsh_agent=false
    OMPI_MCA_oob_tcp_if_include=lo PMIX_MCA_ptl_tcp_if_include=lo)
endif()

# Each public header compiles alone.
add_library(public_headers OBJECT)
target_link_libraries(public_headers PRIVATE shardsim::sim GTest::gtest rapidcheck
                                             $<TARGET_NAME_IF_EXISTS:MPI::MPI_CXX>)
foreach(header IN LISTS public_headers)
  file(CONFIGURE OUTPUT alone/${header}.cpp CONTENT "#include <shardsim/${header}.h>\n")
  target_sources(public_headers PRIVATE ${PROJECT_BINARY_DIR}/alone/${header}.cpp)
endforeach()
