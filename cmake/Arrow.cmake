# Defines shardsim::arrow, which is Apache Arrow's libarrow and libparquet, or else sets arrow_remedy.
# They come from an installed Arrow, or from Arrow's wheel, since Debian and Ubuntu have no package.
# ci/arrow.sh looks in the same places, and reads the next line.
set(oldest_arrow 25)

set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/pyproject.toml)
file(STRINGS ${PROJECT_SOURCE_DIR}/pyproject.toml pyarrow_pin REGEX "^requires = .*pyarrow==")
string(REGEX REPLACE ".*pyarrow==([0-9.]+).*" "\\1" pyarrow_pin "${pyarrow_pin}")
set(pyarrow_cache "$ENV{XDG_CACHE_HOME}")
if(NOT pyarrow_cache)
  set(pyarrow_cache "$ENV{HOME}/.cache")
endif()
string(APPEND pyarrow_cache /shardsim/pyarrow-${pyarrow_pin})

# Sets arrow_soversion, arrow_include_dir and arrow_library_dir, unless they are set already, if
# PREFIX/include has an Arrow that will do and its libraries are in one of the other arguments.
function(shardsim_try_arrow prefix)
  if(arrow_soversion OR NOT EXISTS ${prefix}/include/parquet/parquet_version.h)
    return()
  endif()
  file(READ ${prefix}/include/arrow/util/config.h config)
  foreach(part IN ITEMS CSV IPC JSON WITH_BZ2 WITH_SNAPPY WITH_ZLIB WITH_ZSTD)
    if(NOT config MATCHES "#define ARROW_${part}\n")
      return()
    endif()
  endforeach()
  string(REGEX MATCH "#define ARROW_SO_VERSION \"([0-9]+)" config "${config}")
  set(soversion ${CMAKE_MATCH_1})
  foreach(folder IN LISTS ARGN)
    if(soversion GREATER_EQUAL ${oldest_arrow}00 AND EXISTS ${folder}/libparquet.so.${soversion})
      set(arrow_soversion ${soversion} PARENT_SCOPE)
      set(arrow_include_dir ${prefix}/include PARENT_SCOPE)
      set(arrow_library_dir ${folder} PARENT_SCOPE)
      return()
    endif()
  endforeach()
endfunction()

# Nothing is cached, since pip builds with a wheel in a temporary folder.
set(arrow_soversion "")
string(REPLACE ":" ";" arrow_prefixes "$ENV{CMAKE_PREFIX_PATH}")
list(PREPEND arrow_prefixes ${CMAKE_PREFIX_PATH})
list(APPEND arrow_prefixes ${pyarrow_cache})
if(NOT (conda_prefix AND compiler_is_from_conda))
  list(APPEND arrow_prefixes /usr/local /usr)
endif()
foreach(prefix IN LISTS arrow_prefixes)
  shardsim_try_arrow(${prefix} ${prefix}/lib/${CMAKE_LIBRARY_ARCHITECTURE} ${prefix}/lib64
                     ${prefix}/lib)
  # pip's prefixes include the user's own packages, whose pyarrow may be any release.
  if(EXISTS ${prefix}/pyarrow-${pyarrow_pin}.dist-info)
    shardsim_try_arrow(${prefix}/pyarrow ${prefix}/pyarrow)
  endif()
endforeach()

set(arrow_remedy "")
if(NOT arrow_soversion)
  string(CONCAT arrow_remedy
    " Apache Arrow was not found. This gets it without root, as ./shardsim does:\n"
    "   python3 -m pip install --no-deps --target \"${pyarrow_cache}\" pyarrow==${pyarrow_pin}\n"
    " Or add to CMAKE_PREFIX_PATH a folder with that wheel, or with Arrow ${oldest_arrow} or later,\n"
    " built with Parquet, CSV, JSON, bz2, Snappy, zlib and zstd.\n")
  return()
endif()

set(arrow_files libparquet.so.${arrow_soversion} libarrow.so.${arrow_soversion})
set(arrow_links ${PROJECT_BINARY_DIR}/lib/shardsim)
cmake_path(COMPARE ${arrow_include_dir} EQUAL ${arrow_library_dir}/include arrow_is_from_wheel)
if(arrow_is_from_wheel)
  # The wheel is in a cache or in pip's temporary folder. Links in the build tree keep that path out
  # of the program's search path, and out of the compiler's commands, by which ccache knows them.
  file(MAKE_DIRECTORY ${arrow_links})
  # If the wheel goes away, the build looks for another.
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${arrow_include_dir}/arrow/api.h)
  foreach(name IN LISTS arrow_files)
    file(CREATE_LINK ${arrow_library_dir}/${name} ${arrow_links}/${name} SYMBOLIC)
  endforeach()
  file(CREATE_LINK ${arrow_include_dir} ${PROJECT_BINARY_DIR}/arrow-${pyarrow_pin} SYMBOLIC)
  set(arrow_include_dir ${PROJECT_BINARY_DIR}/arrow-${pyarrow_pin})
  set(arrow_library_dir ${arrow_links})
else()
  # The loader would prefer the links of an earlier configuration.
  list(TRANSFORM arrow_files PREPEND ${arrow_links}/ OUTPUT_VARIABLE stale_links)
  file(REMOVE ${stale_links})
endif()

list(TRANSFORM arrow_files PREPEND ${arrow_library_dir}/ OUTPUT_VARIABLE arrow_libraries)
# Link it before other packages, whose folders may have the headers of another release of Arrow.
add_library(shardsim::arrow INTERFACE IMPORTED)
target_link_libraries(shardsim::arrow INTERFACE ${arrow_libraries})
target_include_directories(shardsim::arrow SYSTEM INTERFACE ${arrow_include_dir})
