# A project that takes only the library. `ci/packages fetch` configures it, with CLONE.
cmake_minimum_required(VERSION 3.22)
project(library_only LANGUAGES CXX)

add_subdirectory(${CLONE} shardsim)
add_executable(train_alone ${CLONE}/examples/cpp/train_alone.cpp)
target_link_libraries(train_alone PRIVATE shardsim::shardsim)
