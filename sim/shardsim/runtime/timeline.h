#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "shardsim/core/index.h"

namespace shardsim::sim {

enum class SpanKind : std::uint8_t { Work, Collective, Wait };

/// How long a collective takes on the timeline, once all its members have come.
[[nodiscard]] constexpr std::int64_t collective_ns(std::int64_t size_bytes) {
  constexpr std::int64_t kLatencyNs = 10'000;
  constexpr std::int64_t kLinkBytesPerNs = 25;
  return kLatencyNs + size_bytes / kLinkBytesPerNs;
}

/// One stretch of a stream or of a rank's host. Time is virtual: it follows from the order that the
/// program imposes and from the bytes that each work declares, so no schedule changes it.
struct TimelineSpan {
  SpanKind kind = SpanKind::Work;
  Rank rank = 0;
  std::int32_t lane = 0;  ///< 0 for the host; a rank's streams count from 1, in order of creation.
  std::string stream;     ///< The lane's name: "host", or the stream's.
  std::string label;
  std::int64_t step = -1;
  std::int64_t begin_ns = 0;  ///< For a collective, when this member arrived.
  std::int64_t end_ns = 0;
  std::int64_t collective = -1;    ///< Shared by the spans of one collective's members.
  std::int32_t awaited_lane = -1;  ///< For a wait: whose event it was.
  std::int64_t awaited_ns = 0;     ///< For a wait: when that event passed.
  bool is_finished = true;         ///< False for what the run ended in, or before.
  /// False for what a rank with blamed work had only enqueued. Its times are a projection.
  bool has_begun = true;
  bool is_blamed = false;       ///< The failure that ended the run is about it.
  std::int64_t sent_bytes = 0;  ///< By this member of a finished collective, to itself too.
  std::int64_t received_bytes = 0;
  /// On the first waiting member of an unfinished collective: the members that never reached it.
  std::vector<Rank> absent;

  friend bool operator==(const TimelineSpan&, const TimelineSpan&) = default;
};

}  // namespace shardsim::sim
