# A project that takes shardsim with FetchContent. `ci/packages fetch` builds it, with URL and CLONE.
cmake_minimum_required(VERSION 3.22)
project(parent VERSION 1.0 LANGUAGES CXX)
enable_testing()

# A real project needs only the repository and the tag. The rest has the compiler run where it does
# in the release preset, so that ccache knows its commands.
include(FetchContent)
FetchContent_Declare(shardsim GIT_REPOSITORY ${URL} GIT_TAG main
                     SOURCE_DIR ${CLONE} BINARY_DIR ${CLONE}/build/release
                     PATCH_COMMAND ${CMAKE_COMMAND} -E make_directory build/release)
set(CMAKE_CXX_COMPILER_LAUNCHER
    env -C ${CLONE}/build/release CCACHE_BASEDIR=${CLONE} CCACHE_NOHASHDIR=1 ccache)

get_cmake_property(settings VARIABLES)
list(FILTER settings INCLUDE REGEX "^CMAKE_")
list(APPEND settings BUILD_SHARED_LIBS BUILD_TESTING CMAKE_CUDA_ARCHITECTURES CMAKE_CXX_STANDARD
     CMAKE_INSTALL_LIBDIR CMAKE_PREFIX_PATH CMAKE_RUNTIME_OUTPUT_DIRECTORY CMAKE_UNITY_BUILD)
foreach(name IN LISTS settings)
  set(before_${name} "${${name}}")
endforeach()
FetchContent_MakeAvailable(shardsim)
foreach(name IN LISTS settings)
  if(NOT "${${name}}" STREQUAL "${before_${name}}")
    message(SEND_ERROR "shardsim changed ${name} from '${before_${name}}' to '${${name}}'")
  endif()
endforeach()
if(TARGET property_tests OR EXISTS ${PROJECT_BINARY_DIR}/CPackConfig.cmake)
  message(SEND_ERROR "shardsim added its tests or its archive")
endif()
unset(CMAKE_CXX_COMPILER_LAUNCHER)

add_executable(user user.cpp)
target_link_libraries(user PRIVATE shardsim::sim)
add_test(NAME user COMMAND user)

add_executable(bystander bystander.cpp)
