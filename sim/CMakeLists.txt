set(outside shardsim::arrow Boost::context fmt::fmt $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>
            tomlplusplus::tomlplusplus shardsim::minizip shardsim::utf8proc shardsim::xxhash)

# A process's calls are JSON, and each costs its Python far more than it costs here. Their payloads
# are copied and added at full speed.
set(payloads "/process/delivery\\.cpp$")
add_library(shardsim_text_formats OBJECT)
shardsim_add_sources(shardsim_text_formats GROUP text_formats EXCEPT ${payloads} FOLDERS
  shardsim/runtime/process shardsim/scenario/format shardsim/verify/targets shardsim/report)
include(${PROJECT_SOURCE_DIR}/cmake/HtmlPage.cmake)
shardsim_optimize_lightly(shardsim_text_formats)
target_include_directories(shardsim_text_formats PRIVATE .)
target_link_libraries(shardsim_text_formats PRIVATE shardsim ${outside})
shardsim_precompile(shardsim_text_formats)

add_library(shardsim_simulator STATIC $<TARGET_OBJECTS:shardsim_text_formats>)
shardsim_add_sources(shardsim_simulator GROUP ranks EXCEPT "/(process|targets)/" FOLDERS
  shardsim/runtime shardsim/backend shardsim/bugs shardsim/verify)
shardsim_add_sources(shardsim_simulator GROUP judge FOLDERS shardsim/oracle shardsim/checks)
shardsim_add_sources(shardsim_simulator GROUP judge ONLY ${payloads} FOLDERS shardsim/runtime)
shardsim_add_sources(shardsim_simulator GROUP cases EXCEPT "/format/" FOLDERS
  shardsim/readers shardsim/scenario shardsim/fuzz)
shardsim_add_emulated_kernels(shardsim_simulator)
target_include_directories(shardsim_simulator PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}>)
target_link_libraries(shardsim_simulator PUBLIC shardsim PRIVATE ${outside})
shardsim_precompile(shardsim_simulator)

# The testing API is a library of its own, since no command uses it.
add_library(shardsim_sim STATIC)
add_library(shardsim::sim ALIAS shardsim_sim)
shardsim_add_sources(shardsim_sim FOLDERS shardsim/testing)
target_link_libraries(shardsim_sim PUBLIC shardsim_simulator PRIVATE fmt::fmt)
