set(outside shardsim::arrow Boost::context fmt::fmt $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>
            tomlplusplus::tomlplusplus shardsim::minizip shardsim::utf8proc shardsim::xxhash)

add_library(shardsim_text_formats OBJECT)
shardsim_add_sources(shardsim_text_formats FOLDERS
  shardsim/scenario/format shardsim/verify/targets shardsim/report)
include(${PROJECT_SOURCE_DIR}/cmake/HtmlPage.cmake)
shardsim_optimize_lightly(shardsim_text_formats)
target_include_directories(shardsim_text_formats PRIVATE .)
target_link_libraries(shardsim_text_formats PRIVATE shardsim ${outside})
shardsim_precompile(shardsim_text_formats)

add_library(shardsim_simulator STATIC $<TARGET_OBJECTS:shardsim_text_formats>)
shardsim_add_sources(shardsim_simulator FOLDERS shardsim/runtime shardsim/backend GROUP runtime
                     EXCEPT "/process/")
shardsim_add_sources(shardsim_simulator FOLDERS shardsim/runtime/process)
shardsim_add_sources(shardsim_simulator EXCEPT "/(format|targets)/" FOLDERS
  shardsim/readers shardsim/scenario shardsim/oracle shardsim/bugs shardsim/checks shardsim/verify
  shardsim/fuzz)
shardsim_add_emulated_kernels(shardsim_simulator)
target_include_directories(shardsim_simulator PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}>)
target_link_libraries(shardsim_simulator PUBLIC shardsim PRIVATE ${outside})
shardsim_precompile(shardsim_simulator)

# The testing API is a library of its own, since no command uses it.
add_library(shardsim_sim STATIC)
add_library(shardsim::sim ALIAS shardsim_sim)
shardsim_add_sources(shardsim_sim FOLDERS shardsim/testing)
target_link_libraries(shardsim_sim PUBLIC shardsim_simulator PRIVATE fmt::fmt)
