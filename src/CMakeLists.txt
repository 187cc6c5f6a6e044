add_library(shardsim STATIC)
add_library(shardsim::shardsim ALIAS shardsim)
set(optional "/(mpi|cuda)/|/no_cuda[a-z_]*\\.cpp$")
shardsim_add_sources(shardsim GROUP storage FOLDERS
  shardsim/core shardsim/os shardsim/plan shardsim/checkpoint shardsim/data)
shardsim_add_sources(shardsim GROUP compute EXCEPT ${optional} FOLDERS
  shardsim/device shardsim/comm shardsim/kernels shardsim/collision shardsim/embedding shardsim/train)
target_sources(shardsim PRIVATE shardsim/embeddings.cpp shardsim/cuda_device.cpp)
shardsim_set_unity_group(compute shardsim/embeddings.cpp)
shardsim_precompile(shardsim)
target_include_directories(shardsim PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}>)
target_include_directories(shardsim SYSTEM PRIVATE ${SHARDSIM_XXHASH_INCLUDE_DIR})
target_compile_features(shardsim PUBLIC cxx_std_20)
# The linker may keep a user's copy of an inline function, which must then round as ours does.
target_compile_options(shardsim INTERFACE $<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=off>)
target_link_libraries(shardsim PRIVATE fmt::fmt hwy::hwy Threads::Threads shardsim::xxhash
  $<BUILD_INTERFACE:Boost::headers> $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)

# MPI's transport is a target of its own so that no other file sees MPI's headers.
if(SHARDSIM_HAS_MPI)
  add_library(shardsim_mpi OBJECT)
  shardsim_add_sources(shardsim_mpi FOLDERS shardsim/comm/mpi)
  target_include_directories(shardsim_mpi PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
  target_compile_definitions(shardsim_mpi PRIVATE MPICH_SKIP_MPICXX OMPI_SKIP_MPICXX)
  target_link_libraries(shardsim_mpi PRIVATE MPI::MPI_CXX fmt::fmt)
  shardsim_drop_sources(shardsim "/no_mpi\\.cpp$")
  target_sources(shardsim PRIVATE $<TARGET_OBJECTS:shardsim_mpi>)
  target_link_libraries(shardsim INTERFACE $<LINK_ONLY:MPI::MPI_CXX>)
endif()
include(${PROJECT_SOURCE_DIR}/cmake/Blas.cmake)
shardsim_add_cuda(shardsim)
include(${PROJECT_SOURCE_DIR}/cmake/Nccl.cmake)
