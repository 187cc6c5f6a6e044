# OpenBLAS is opened when a dense model is first made, not linked: it starts a thread per core as it
# loads, which every other command would pay for.
set_source_files_properties(shardsim/train/blas.cpp PROPERTIES
  INCLUDE_DIRECTORIES ${SHARDSIM_CBLAS_INCLUDE_DIR}
  COMPILE_DEFINITIONS SHARDSIM_OPENBLAS_PATH="${SHARDSIM_OPENBLAS_LIBRARY}")
target_link_libraries(shardsim PRIVATE ${CMAKE_DL_LIBS})
