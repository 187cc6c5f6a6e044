# Three components: `program` with the files that it reads, `library` for find_package, and `carried`,
# the program's shared libraries and their licences, which only an archive and a wheel take.
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

# The program finds share/shardsim from bin/, so these two are not GNUInstallDirs' to move.
set_target_properties(shardsim_program PROPERTIES EXPORT_NAME program)
install(TARGETS shardsim_program EXPORT shardsim-targets DESTINATION bin COMPONENT program)
install(DIRECTORY fixtures/ DESTINATION share/shardsim/fixtures COMPONENT program
        PATTERN __pycache__ EXCLUDE)
install(DIRECTORY python/shardsim DESTINATION share/shardsim/python COMPONENT program
        PATTERN __pycache__ EXCLUDE)
install(FILES LICENSE DESTINATION share/shardsim COMPONENT program)
# Arrow's wheel is in a cache, which an installation must outlive.
if(arrow_is_from_wheel)
  install(CODE "set(libraries \"${arrow_libraries}\")
                include(\"${PROJECT_SOURCE_DIR}/cmake/CarryLibraries.cmake\")"
          COMPONENT program)
endif()

set_target_properties(shardsim_sim PROPERTIES EXPORT_NAME sim)
set_target_properties(shardsim_simulator PROPERTIES EXPORT_NAME simulator)
install(TARGETS shardsim shardsim_simulator shardsim_sim EXPORT shardsim-targets
        ARCHIVE DESTINATION ${CMAKE_INSTALL_LIBDIR} COMPONENT library
        INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY src/shardsim sim/shardsim DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}
        COMPONENT library FILES_MATCHING PATTERN *.h PATTERN *.cuh
        REGEX "/shardsim/report$" EXCLUDE)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/shardsim)
install(EXPORT shardsim-targets NAMESPACE shardsim:: DESTINATION ${package_folder}
        COMPONENT library)
file(RELATIVE_PATH carried_folder ${CMAKE_INSTALL_FULL_LIBDIR}/cmake/shardsim
     ${CMAKE_INSTALL_PREFIX}/lib/shardsim)
configure_file(cmake/shardsim-config.cmake.in package/shardsim-config.cmake @ONLY)
write_basic_package_version_file(package/shardsim-config-version.cmake
                                 COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/package/shardsim-config.cmake
              ${PROJECT_BINARY_DIR}/package/shardsim-config-version.cmake cmake/PlainLibraries.cmake
        DESTINATION ${package_folder} COMPONENT library)

# Code that the program holds through headers or static linking, with a file of each one's package.
set(compiled_in boost_context=${Boost_CONFIG} cli11=${CLI11_CONFIG} fmt=${fmt_CONFIG}
    hwy=${hwy_CONFIG} nlohmann_json=${nlohmann_json_CONFIG} tomlplusplus=${tomlplusplus_CONFIG}
    xxhash=${SHARDSIM_XXHASH_INCLUDE_DIR}/xxhash.h)
if(SHARDSIM_HAS_CUDA_RUNTIME)
  list(APPEND compiled_in cudart=${CUDA_cudart_static_LIBRARY})
endif()
if(SHARDSIM_HAS_NVCC)
  find_file(SHARDSIM_CUB_HEADER cub/version.cuh HINTS ${CUDAToolkit_INCLUDE_DIRS}
            PATH_SUFFIXES cccl REQUIRED)
  list(APPEND compiled_in cccl=${SHARDSIM_CUB_HEADER})
endif()
install(CODE "set(program \"$<TARGET_FILE:shardsim_program>\")
              set(compiled_in \"${compiled_in}\")
              include(\"${PROJECT_SOURCE_DIR}/cmake/CarryLibraries.cmake\")"
        COMPONENT carried EXCLUDE_FROM_ALL)

if(PROJECT_IS_TOP_LEVEL)
  set(CPACK_GENERATOR TGZ)
  set(CPACK_SYSTEM_NAME linux-${CMAKE_SYSTEM_PROCESSOR})
  set(CPACK_STRIP_FILES ON)
  set(CPACK_INSTALL_CMAKE_PROJECTS ${PROJECT_BINARY_DIR} shardsim ALL /
                                   ${PROJECT_BINARY_DIR} shardsim carried /)
  include(CPack)
endif()
