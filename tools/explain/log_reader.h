#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "tools/explain/logged_status.h"

// The lines of NCCL's watchdog, of gloo and of Python's tracebacks, picked out of logs as people
// paste them: prefixed, interleaved, repeated, wrapped and cut off.
namespace shardsim::explain {

class LogReader {
 public:
  explicit LogReader(Evidence& evidence) : evidence_(evidence) {}

  void add_line(std::string_view raw);
  /// Gives whether the file said anything.
  bool end_file();
  /// Call it after the dumps were added, whose groups the logs' are matched with.
  void finish();

 private:
  /// Frames that are being collected, with their text.
  struct Stack {
    struct Line {
      std::string function;
      std::string file;
      std::int64_t line = 0;
    };
    std::vector<Line> lines;
    std::optional<std::size_t> status;  ///< The one that NCCL's frames belong to.
  };

  class Message;

  void end_message();
  void add_traceback_line(Rank rank, std::string_view text);
  void add_other_line(Rank rank, std::string_view text);
  bool add_watchdog_frame(std::string_view line);
  [[nodiscard]] const SourcePlace* place_of(const Stack& stack);
  void add_fingerprints();

  struct Fingerprint {
    std::int64_t number = 0;
    Call call;
  };

  Evidence& evidence_;
  std::string message_;  ///< Without white space, since a line may have been wrapped anywhere.
  std::size_t plain_line_count_ = 0;  ///< At its end.
  bool has_spoken_ = false;
  bool is_barrier_in_subgroup_ = false;
  std::set<Rank> raisers_;
  std::set<Rank> loggers_;   ///< They print more than tracebacks behind their prefix.
  std::set<Rank> troubled_;  ///< A call of theirs has failed so far.
  Rank spawned_rank_ = -1;   ///< Whose traceback is being printed without prefixes.
  std::vector<LoggedStatus> statuses_;
  std::vector<LoggedStatus> desync_statuses_;  ///< One rank's word on the others.
  std::map<Rank, Stack> tracebacks_;
  std::map<std::string, Stack> watchdog_stacks_;  ///< By the launcher's tag.
  std::map<Rank, Fingerprint> fingerprints_;      ///< By member.
  std::map<Rank, Rank> fingerprint_speakers_;     ///< Their ranks in the world.
};

}  // namespace shardsim::explain
