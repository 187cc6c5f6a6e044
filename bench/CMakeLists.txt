find_package(benchmark CONFIG REQUIRED)

# One program per file: bench/kernels_bench.cpp makes kernels_bench.
file(GLOB bench_files CONFIGURE_DEPENDS *_bench.cpp)
foreach(file IN LISTS bench_files)
  cmake_path(GET file STEM name)
  add_executable(${name} ${file})
  target_link_libraries(${name} PRIVATE shardsim_tools shardsim::arrow benchmark::benchmark_main)
endforeach()

# Our side of bench/compare: bench/workers/lookup_worker.cpp makes lookup_worker.
find_package(nlohmann_json CONFIG REQUIRED)
add_custom_target(comparison_workers)
file(GLOB worker_files CONFIGURE_DEPENDS workers/*_worker.cpp)
foreach(file IN LISTS worker_files)
  cmake_path(GET file STEM name)
  add_executable(${name} ${file})
  target_link_libraries(${name} PRIVATE shardsim_tools nlohmann_json::nlohmann_json)
  add_dependencies(comparison_workers ${name})
endforeach()
