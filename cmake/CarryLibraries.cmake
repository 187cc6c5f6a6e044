# Run at install time: copies `libraries`, or else the shared libraries that `program` loads, to
# lib/shardsim, and their licences and those of `compiled_in`, a list of NAME=FILE, to
# share/shardsim/licenses.

# glibc goes with the other machine's loader, and MPI with its mpirun. A system's C++ runtime and
# zlib are on every system; those of a conda environment may be newer, and are carried.
if(program)
  file(GET_RUNTIME_DEPENDENCIES EXECUTABLES ${program}
       RESOLVED_DEPENDENCIES_VAR libraries
       PRE_EXCLUDE_REGEXES "^ld-" "^lib(c|dl|m|pthread|rt|util)\\.so" "^libmpi"
       POST_EXCLUDE_REGEXES "^(/usr)?/lib[^/]*/(.*/)?lib(gcc_s|stdc\\+\\+|z)\\.so")
endif()
foreach(library IN LISTS libraries)
  # One file under the name that the loader seeks, since a wheel cannot hold links.
  get_filename_component(name ${library} NAME)
  get_filename_component(file ${library} REALPATH)
  file(INSTALL ${file} DESTINATION ${CMAKE_INSTALL_PREFIX}/lib/shardsim RENAME ${name})
endforeach()
include(${CMAKE_CURRENT_LIST_DIR}/CarryLicenses.cmake)
