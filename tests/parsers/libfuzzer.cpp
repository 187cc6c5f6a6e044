// What libFuzzer calls. $SHARDSIM_PARSER names the target. Time is the processor's throughout, so
// that a busy machine neither shortens a run nor makes an input look like a hang.
#include <sys/time.h>

#include <algorithm>
#include <csignal>
#include <cstdint>
#include <cstdio>
#include <cstdlib>

#include "tests/parsers/target.h"

namespace {

/// Instrumented code is about ten times as slow as the product.
constexpr time_t kMostSecondsPerInput = 20;

const shardsim::test::parsers::Target* chosen_target = nullptr;

void set_processor_alarm(time_t seconds) {
  const itimerval timer{.it_value = {.tv_sec = seconds}};
  ::setitimer(ITIMER_PROF, &timer, nullptr);
}

}  // namespace

extern "C" int LLVMFuzzerInitialize(int* /*count*/, char*** /*arguments*/) {
  using shardsim::test::parsers::Target;
  const auto targets = shardsim::test::parsers::all_targets();
  const char* name = std::getenv("SHARDSIM_PARSER");
  const auto found = std::ranges::find(targets, name == nullptr ? "" : name, &Target::name);
  if (found == targets.end()) {
    std::fputs("SHARDSIM_PARSER must name a folder of fixtures/parsers/\n", stderr);
    std::exit(2);
  }
  chosen_target = &*found;
  // On SIGUSR1 libFuzzer prints its figures and ends. On an abort it saves the input.
  std::signal(SIGXCPU, [](int) { std::raise(SIGUSR1); });
  std::signal(SIGPROF, [](int) { std::abort(); });
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* bytes, std::size_t size) {
  set_processor_alarm(kMostSecondsPerInput);
  chosen_target->run({reinterpret_cast<const char*>(bytes), size});
  set_processor_alarm(0);
  return 0;
}
