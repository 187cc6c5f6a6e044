# Test-only imitations of NCCL and of the CUDA runtime. They need the real headers.
if(NOT SHARDSIM_NCCL_INCLUDE_DIR)
  get_target_property(sources nccl_tests SOURCES)
  list(FILTER sources INCLUDE REGEX "/backend_test\\.cpp$")
  set_target_properties(nccl_tests PROPERTIES SOURCES "${sources}")
  return()
endif()

add_library(nccl_stand_in SHARED)
shardsim_add_sources(nccl_stand_in FOLDERS stand_ins/nccl)
target_include_directories(nccl_stand_in PRIVATE ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/src
                                                 ${PROJECT_SOURCE_DIR}/sim)
target_include_directories(nccl_stand_in SYSTEM PUBLIC ${SHARDSIM_NCCL_INCLUDE_DIR}
                                                       ${CUDAToolkit_INCLUDE_DIRS})
target_compile_options(nccl_stand_in PRIVATE -O0)
# The tests find it beside themselves.
get_target_property(programs nccl_tests RUNTIME_OUTPUT_DIRECTORY)
set_target_properties(nccl_stand_in PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${programs})
target_link_libraries(nccl_tests PRIVATE nccl_stand_in)

# The runtime is linked statically, so the linker sends this one program's calls to the stand-in.
set(runtime ${CMAKE_CURRENT_LIST_DIR}/cuda_runtime.cpp)
target_sources(nccl_tests PRIVATE ${runtime})
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${runtime})
file(READ ${runtime} text)
string(REGEX MATCHALL "__wrap_cuda[A-Za-z0-9_]+" functions "${text}")
list(TRANSFORM functions REPLACE "__wrap_" "LINKER:--wrap=")
target_link_options(nccl_tests PRIVATE ${functions})
