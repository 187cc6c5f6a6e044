find_package(benchmark CONFIG REQUIRED)

# One program per file: bench/kernels_bench.cpp makes kernels_bench.
file(GLOB bench_files CONFIGURE_DEPENDS *_bench.cpp)
foreach(file IN LISTS bench_files)
  cmake_path(GET file STEM name)
  add_executable(${name} ${file})
  target_link_libraries(${name} PRIVATE shardsim_sim benchmark::benchmark_main)
endforeach()
