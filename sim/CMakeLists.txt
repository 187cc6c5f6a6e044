add_library(shardsim_sim STATIC)
add_library(shardsim::sim ALIAS shardsim_sim)
shardsim_add_sources(shardsim_sim shardsim)
shardsim_drop_sources(shardsim_sim "/sim/shardsim/cli/")
shardsim_add_emulated_kernels(shardsim_sim)
include(${PROJECT_SOURCE_DIR}/cmake/HtmlPage.cmake)
target_include_directories(shardsim_sim PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}>)
target_link_libraries(shardsim_sim
  PUBLIC shardsim
  PRIVATE shardsim::arrow Boost::context fmt::fmt $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>
          tomlplusplus::tomlplusplus shardsim::minizip shardsim::utf8proc shardsim::xxhash)

# The commands are a library so that tests can call them in-process.
add_library(shardsim_cli STATIC)
shardsim_add_sources(shardsim_cli shardsim/cli)
target_compile_definitions(shardsim_cli PRIVATE SHARDSIM_VERSION="${PROJECT_VERSION}")
# Parsing flags takes no time, and optimising CLI11 takes much.
target_compile_options(shardsim_cli PRIVATE -O0)
target_link_libraries(shardsim_cli
  PUBLIC shardsim_sim
  PRIVATE shardsim::arrow CLI11::CLI11 fmt::fmt nlohmann_json::nlohmann_json
          tomlplusplus::tomlplusplus)

add_executable(shardsim_program main.cpp)
add_executable(shardsim::program ALIAS shardsim_program)
# An archive or a wheel carries its shared libraries in lib/shardsim. The path is set from the start,
# since the room that CMake would leave for it makes the loader search the working directory.
set_target_properties(shardsim_program PROPERTIES
  OUTPUT_NAME shardsim
  INSTALL_RPATH $ORIGIN/../lib/shardsim
  INSTALL_RPATH_USE_LINK_PATH ON
  BUILD_WITH_INSTALL_RPATH ON)
# The linker keeps the first instance of a template that it meets, and the commands' are unoptimised.
target_link_libraries(shardsim_program PRIVATE
  -Wl,--whole-archive $<TARGET_FILE:shardsim_sim> -Wl,--no-whole-archive shardsim_cli)

# The program finds these folders at ../share/shardsim from its own, wherever it is run.
file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/share/shardsim)
foreach(folder IN ITEMS fixtures python)
  file(CREATE_LINK ${PROJECT_SOURCE_DIR}/${folder} ${PROJECT_BINARY_DIR}/share/shardsim/${folder}
       SYMBOLIC)
endforeach()
