set(outside shardsim::arrow CLI11::CLI11 fmt::fmt nlohmann_json::nlohmann_json
            tomlplusplus::tomlplusplus)
set(commands "_command\\.cpp$")
set(reports "_(report|log|checks|model|scenario|bugs|run)\\.cpp$")

# What loops over a user's samples or dumps is fully optimised.
add_library(shardsim_data_tools OBJECT)
shardsim_add_sources(shardsim_data_tools FOLDERS train tune_zch analyze GROUP data_tools
                     EXCEPT "${commands}|${reports}")
shardsim_add_sources(shardsim_data_tools FOLDERS explain GROUP explain EXCEPT "${commands}|${reports}")

# The commands are a library so that tests can call them in-process.
add_library(shardsim_tools STATIC $<TARGET_OBJECTS:shardsim_data_tools>)
shardsim_add_sources(shardsim_tools GROUP commands EXCEPT "/main\\.cpp$" FOLDERS
  cli program torchrec launch run plan fuzz repro reshard)
shardsim_add_sources(shardsim_tools FOLDERS train tune_zch analyze explain GROUP commands
                     ONLY "${commands}|${reports}")
shardsim_optimize_lightly(shardsim_tools)
target_compile_definitions(shardsim_tools PRIVATE SHARDSIM_VERSION="${PROJECT_VERSION}")
shardsim_precompile(shardsim_tools)

foreach(target IN ITEMS shardsim_data_tools shardsim_tools)
  target_include_directories(${target} PUBLIC ${PROJECT_SOURCE_DIR})
  target_link_libraries(${target} PUBLIC shardsim_simulator PRIVATE ${outside})
endforeach()

# The linker keeps the first copy of a template's code, so the fully optimised objects come first.
add_executable(shardsim_program program/main.cpp $<TARGET_OBJECTS:shardsim>
               $<TARGET_OBJECTS:shardsim_simulator> $<TARGET_OBJECTS:shardsim_data_tools>)
add_executable(shardsim::program ALIAS shardsim_program)
# An archive or a wheel carries its shared libraries in lib/shardsim. The path is set from the start,
# since the room that CMake would leave for it makes the loader search the working directory.
set_target_properties(shardsim_program PROPERTIES
  OUTPUT_NAME shardsim
  INSTALL_RPATH $ORIGIN/../lib/shardsim
  INSTALL_RPATH_USE_LINK_PATH ON
  BUILD_WITH_INSTALL_RPATH ON)
target_link_libraries(shardsim_program PRIVATE shardsim_tools)

# The program finds these folders at ../share/shardsim from its own, wherever it is run.
file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/share/shardsim)
foreach(folder IN ITEMS fixtures python)
  file(CREATE_LINK ${PROJECT_SOURCE_DIR}/${folder} ${PROJECT_BINARY_DIR}/share/shardsim/${folder}
       SYMBOLIC)
endforeach()
