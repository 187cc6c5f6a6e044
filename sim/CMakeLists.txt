find_package(Boost 1.74 CONFIG REQUIRED COMPONENTS context)
find_package(CLI11 CONFIG REQUIRED)
find_package(fmt CONFIG REQUIRED)
find_package(nlohmann_json CONFIG REQUIRED)
find_package(tomlplusplus CONFIG REQUIRED)

add_library(shardsim_sim STATIC)
add_library(shardsim::sim ALIAS shardsim_sim)
shardsim_add_sources(shardsim_sim
  shardsim/runtime shardsim/scenario shardsim/oracle shardsim/checks shardsim/bugs
  shardsim/runner shardsim/report)
target_include_directories(shardsim_sim PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(shardsim_sim
  PUBLIC shardsim
  PRIVATE Boost::context fmt::fmt nlohmann_json::nlohmann_json tomlplusplus::tomlplusplus
          ${XXHASH_LIBRARY})
