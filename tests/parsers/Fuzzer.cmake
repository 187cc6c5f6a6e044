# The libFuzzer program. Instrumented code is slow to compile, so it takes only the folders and files
# that the parsers reach, and the linker drops the functions in them that call anything else. An
# undefined symbol means that a file must be added here.
file(GLOB sources CONFIGURE_DEPENDS parsers/*_target.cpp parsers/target.cpp parsers/libfuzzer.cpp)
foreach(pattern IN ITEMS
    src/shardsim/core/* src/shardsim/plan/* src/shardsim/io/*
    src/shardsim/data/analyzer/indexed_* src/shardsim/data/analyzer/spool
    src/shardsim/data/analyzer/samples src/shardsim/data/analyzer/id_counts
    src/shardsim/data/analyzer/measures src/shardsim/data/analyzer/part_manifest
    src/shardsim/data/analyzer/staged_files src/shardsim/modules/table_shard src/shardsim/kernels/row_store
    src/shardsim/modules/mch* src/shardsim/modules/mpzch
    src/shardsim/modules/plain_hash src/shardsim/modules/remapper src/shardsim/train/dlrm_config
    sim/shardsim/runtime/memory_file_system sim/shardsim/scenario/* sim/shardsim/oracle/*
    sim/shardsim/readers/* sim/shardsim/checks/* sim/shardsim/targets/* sim/shardsim/runner/closing
    sim/shardsim/report/text sim/shardsim/report/page sim/shardsim/report/shard_map
    sim/shardsim/report/printed_plan_report)
  file(GLOB matches CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/${pattern}.cpp)
  foreach(source IN LISTS matches)
    cmake_path(GET source PARENT_PATH parent)
    cmake_path(GET parent FILENAME group)
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
  endforeach()
  list(APPEND sources ${matches})
endforeach()

add_executable(parser_fuzzer ${sources})
set_target_properties(parser_fuzzer PROPERTIES UNITY_BUILD_MODE GROUP)
target_include_directories(parser_fuzzer PRIVATE
  ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/sim)
# The warning is about the inside of libstdc++ 12.
target_compile_options(parser_fuzzer PRIVATE
  -fsanitize=fuzzer -ffunction-sections -fdata-sections -Wno-deprecated-declarations)
target_link_options(parser_fuzzer PRIVATE -fsanitize=fuzzer LINKER:--gc-sections,-z,start-stop-gc)
target_link_libraries(parser_fuzzer PRIVATE
  shardsim::arrow fmt::fmt nlohmann_json::nlohmann_json ZLIB::ZLIB shardsim::minizip
  shardsim::utf8proc shardsim::xxhash)
# toml++ is not linked but compiled from its headers, so that its branches guide the fuzzer too. As
# in a distribution's build by g++, its assertions do nothing: some are false of malformed input that
# the next lines refuse.
set_source_files_properties(${PROJECT_SOURCE_DIR}/sim/shardsim/scenario/format/document_toml.cpp PROPERTIES
  COMPILE_OPTIONS "-DNDEBUG;-D__builtin_assume(x)=(void)0")
