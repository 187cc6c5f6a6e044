# NCCL is optional. The build needs only its header: the library is opened at run time.
if(SHARDSIM_HAS_CUDA_RUNTIME)
  find_path(SHARDSIM_NCCL_INCLUDE_DIR nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
  find_library(SHARDSIM_NCCL_FILE NAMES libnccl.so.2 HINTS ${CUDAToolkit_LIBRARY_DIR})
endif()

if(SHARDSIM_NCCL_INCLUDE_DIR)
  shardsim_drop_sources(shardsim "/no_nccl\\.cpp$")
  # The place where it was found is tried after the loader's own search.
  set_source_files_properties(shardsim/comm/nccl/link.cpp PROPERTIES
    COMPILE_DEFINITIONS "SHARDSIM_NCCL_FOUND=\"${SHARDSIM_NCCL_FILE}\""
    COMPILE_OPTIONS "-isystem;${SHARDSIM_NCCL_INCLUDE_DIR}")
  target_link_libraries(shardsim PRIVATE ${CMAKE_DL_LIBS})
else()
  shardsim_drop_sources(shardsim "/comm/nccl/link\\.cpp$")
endif()
