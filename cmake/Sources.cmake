# Adds every .cpp file under the given folders to `target`.
#
# In a unity build each folder is one translation unit, which is what keeps a first build and
# clang-tidy quick. Files that Highway includes once per SIMD target (*_simd.cpp) stay alone, and
# so do those that say that a part is absent (no_*.cpp), so that leaving it out compiles little again.
function(shardsim_add_sources target)
  foreach(folder IN LISTS ARGN)
    file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${folder}/*.cpp)
    target_sources(${target} PRIVATE ${sources})
    foreach(source IN LISTS sources)
      if(NOT source MATCHES "(_simd|/no_[a-z_]+)\\.cpp$")
        cmake_path(GET source PARENT_PATH parent)
        cmake_path(RELATIVE_PATH parent BASE_DIRECTORY ${PROJECT_SOURCE_DIR})
        string(MAKE_C_IDENTIFIER ${parent} group)
        set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
      endif()
    endforeach()
  endforeach()
  set_target_properties(${target} PROPERTIES UNITY_BUILD_MODE GROUP)
endfunction()

# Takes the files whose paths match `pattern` out of `target`.
function(shardsim_drop_sources target pattern)
  get_target_property(sources ${target} SOURCES)
  list(FILTER sources EXCLUDE REGEX "${pattern}")
  set_target_properties(${target} PROPERTIES SOURCES "${sources}")
endfunction()
