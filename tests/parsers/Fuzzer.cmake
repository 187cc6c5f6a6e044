# The libFuzzer program. The parsers preset instruments all that it links.
file(GLOB sources CONFIGURE_DEPENDS parsers/*_target.cpp parsers/target.cpp parsers/libfuzzer.cpp)
add_executable(parser_fuzzer ${sources})
target_link_options(parser_fuzzer PRIVATE -fsanitize=fuzzer)
target_link_libraries(parser_fuzzer PRIVATE
  shardsim_tools shardsim::arrow fmt::fmt nlohmann_json::nlohmann_json ZLIB::ZLIB)

# toml++ is compiled from its headers, so that its branches guide the fuzzer too. As in a
# distribution's build by g++, its assertions do nothing: some are false of malformed input that the
# next lines refuse.
set_target_properties(tomlplusplus::tomlplusplus PROPERTIES
  INTERFACE_COMPILE_OPTIONS "-DNDEBUG;-D__builtin_assume(x)=(void)0")
