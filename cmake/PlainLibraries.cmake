# Few distributions give these a CMake package. The installed package includes this file too.
foreach(shardsim_library IN ITEMS xxhash utf8proc minizip)
  find_library(SHARDSIM_${shardsim_library}_LIBRARY ${shardsim_library})
  if(SHARDSIM_${shardsim_library}_LIBRARY AND NOT TARGET shardsim::${shardsim_library})
    add_library(shardsim::${shardsim_library} UNKNOWN IMPORTED)
    set_target_properties(shardsim::${shardsim_library} PROPERTIES
                          IMPORTED_LOCATION ${SHARDSIM_${shardsim_library}_LIBRARY})
  endif()
endforeach()
