#include "shardsim/report/trace.h"

#include <nlohmann/json.hpp>
#include <set>
#include <utility>

namespace shardsim::sim {
namespace {

class TraceWriter {
 public:
  explicit TraceWriter(AtomicFile& file) : file_(file) {}

  void add(const TimelineSpan& span) {
    name_lane(span);
    nlohmann::json slice = at(span, "X", span.lane, span.begin_ns);
    slice["dur"] = microseconds(span.end_ns - span.begin_ns);
    slice["cat"] = span.kind == SpanKind::Work   ? "work"
                   : span.kind == SpanKind::Wait ? "wait"
                                                 : "collective";
    if (span.step >= 0) slice["args"]["step"] = span.step;
    if (span.collective >= 0) slice["args"]["collective"] = span.collective;
    if (!span.is_finished) {
      slice["name"] = span.label + (span.has_begun ? " (never ended)" : " (enqueued)");
    }
    if (span.is_blamed) slice["args"]["finding"] = true;
    write(slice);
    if (span.kind == SpanKind::Wait && span.awaited_lane >= 0) add_arrow(span);
  }

  void finish() {
    file_.write(text_ + "\n]}\n");
    file_.commit();
  }

 private:
  static double microseconds(std::int64_t nanoseconds) {
    return static_cast<double>(nanoseconds) / 1000;
  }

  static nlohmann::json at(const TimelineSpan& span, const char* phase, std::int32_t lane,
                           std::int64_t nanoseconds) {
    // Viewers take thread ids to be unique over all processes, and 0 to be the idle task.
    constexpr std::int64_t kLanesPerRank = 1000;
    return {{"name", span.label},
            {"ph", phase},
            {"pid", span.rank + 1},
            {"tid", (span.rank + 1) * kLanesPerRank + lane},
            {"ts", microseconds(nanoseconds)}};
  }

  void name_lane(const TimelineSpan& span) {
    const auto name = [&](std::int32_t lane, const char* what, const std::string& text) {
      if (!named_.emplace(span.rank, lane).second) return;
      nlohmann::json event = at(span, "M", span.lane, 0);
      event["name"] = what;
      event["args"]["name"] = text;
      write(event);
    };
    name(-1, "process_name", "rank " + std::to_string(span.rank));
    name(span.lane, "thread_name", span.stream);
  }

  // An arrow's ends attach to the slices around them, so they stand just inside those.
  void add_arrow(const TimelineSpan& wait) {
    if (wait.awaited_ns <= wait.begin_ns) return;
    ++arrow_count_;
    for (nlohmann::json end : {at(wait, "s", wait.awaited_lane, wait.awaited_ns - 1),
                               at(wait, "f", wait.lane, wait.awaited_ns - 1)}) {
      end.update({{"cat", "wait"}, {"id", arrow_count_}, {"bp", "e"}});
      write(end);
    }
  }

  void write(const nlohmann::json& event) {
    constexpr std::size_t kChunkBytes = 1U << 20U;
    text_ += std::exchange(separator_, ",\n");
    text_ += event.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
    if (text_.size() > kChunkBytes) file_.write(std::exchange(text_, ""));
  }

  AtomicFile& file_;
  std::string text_ = R"({"displayTimeUnit": "ns", "traceEvents": [)";
  const char* separator_ = "\n";
  std::set<std::pair<Rank, std::int32_t>> named_;
  std::int64_t arrow_count_ = 0;
};

}  // namespace

void write_trace(const std::vector<TimelineSpan>& timeline, AtomicFile& file) {
  TraceWriter writer(file);
  for (const TimelineSpan& span : timeline) writer.add(span);
  writer.finish();
}

}  // namespace shardsim::sim
