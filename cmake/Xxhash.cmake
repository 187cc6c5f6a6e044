# Few distributions give xxHash a CMake package. The installed package includes this file too.
find_library(SHARDSIM_XXHASH_LIBRARY xxhash)
if(SHARDSIM_XXHASH_LIBRARY AND NOT TARGET shardsim::xxhash)
  add_library(shardsim::xxhash UNKNOWN IMPORTED)
  set_target_properties(shardsim::xxhash PROPERTIES IMPORTED_LOCATION ${SHARDSIM_XXHASH_LIBRARY})
endif()
