# Adds .cpp files to `target`: those under FOLDERS whose paths match ONLY, and do not match EXCEPT.
#
# In a unity build each of FOLDERS is one translation unit, or all are the one named GROUP. Files
# that share a unit share their template instances, which is what keeps a first build and clang-tidy
# quick; memory limits a unit, since a job is given 1.5 GiB. Files that Highway includes once per
# SIMD target (*_simd.cpp) stay alone, and so do those that say that a part is absent (no_*.cpp), so
# that leaving it out compiles little again.
function(shardsim_add_sources target)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "GROUP;ONLY;EXCEPT" FOLDERS)
  foreach(folder IN LISTS arg_FOLDERS)
    file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} ${folder}/*.cpp)
    if(arg_ONLY)
      list(FILTER sources INCLUDE REGEX "${arg_ONLY}")
    endif()
    if(arg_EXCEPT)
      list(FILTER sources EXCLUDE REGEX "${arg_EXCEPT}")
    endif()
    target_sources(${target} PRIVATE ${sources})
    string(MAKE_C_IDENTIFIER ${folder} group)
    if(arg_GROUP)
      set(group ${arg_GROUP})
    endif()
    list(FILTER sources EXCLUDE REGEX "(_simd|/no_[a-z_]+)\\.cpp$")
    shardsim_set_unity_group(${group} ${sources})
  endforeach()
  set_target_properties(${target} PROPERTIES UNITY_BUILD_MODE GROUP)
endfunction()

function(shardsim_set_unity_group group)
  if(NOT group IN_LIST SHARDSIM_SPLIT_GROUPS)
    set_source_files_properties(${ARGN} PROPERTIES UNITY_GROUP ${group})
  endif()
endfunction()

# Takes the files whose paths match `pattern` out of `target`.
function(shardsim_drop_sources target pattern)
  get_target_property(sources ${target} SOURCES)
  list(FILTER sources EXCLUDE REGEX "${pattern}")
  set_target_properties(${target} PROPERTIES SOURCES "${sources}")
endfunction()

# For code that runs once a command, such as parsing and reports. It compiles in about half the time.
function(shardsim_optimize_lightly target)
  target_compile_options(${target} PRIVATE $<$<NOT:$<CONFIG:Debug>>:-Og>)
endfunction()

# Precompiles the outside headers that most files include, and any others given.
function(shardsim_precompile target)
  set(headers algorithm filesystem functional map memory mutex optional ranges set span
              unordered_map variant vector fmt/format.h nlohmann/json.hpp ${ARGN})
  list(TRANSFORM headers REPLACE ".+" "<\\0>")
  if(SHARDSIM_PRECOMPILE_HEADERS)
    target_precompile_headers(${target} PRIVATE ${headers})
  endif()
endfunction()
