#pragma once

#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <functional>
#include <optional>

namespace shardsim::bench {

struct ChildCost {
  std::optional<double> answer;  ///< What the work returned; nothing if it failed.
  double seconds = 0;            ///< Of the processor.
  double peak_mib = 0;
};

/// A process of its own gives the work a peak of memory of its own.
inline ChildCost measure_in_child(const std::function<std::optional<double>()>& work) {
  int ends[2] = {};
  if (::pipe(ends) != 0) return {};
  const pid_t child = ::fork();
  if (child == 0) {
    const std::optional<double> own = work();
    ::_exit(own && ::write(ends[1], &*own, sizeof *own) == sizeof *own ? 0 : 1);
  }
  ::close(ends[1]);
  double answer = 0;
  const bool answered = ::read(ends[0], &answer, sizeof answer) == sizeof answer;
  ::close(ends[0]);
  rusage usage{};
  if (child < 0 || ::wait4(child, nullptr, 0, &usage) < 0 || !answered) return {};
  ChildCost cost{.answer = answer, .peak_mib = static_cast<double>(usage.ru_maxrss) / 1024};
  for (const timeval time : {usage.ru_utime, usage.ru_stime}) {
    cost.seconds += static_cast<double>(time.tv_sec) + static_cast<double>(time.tv_usec) / 1e6;
  }
  return cost;
}

}  // namespace shardsim::bench
