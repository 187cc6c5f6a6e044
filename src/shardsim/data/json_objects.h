#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "shardsim/data/line_reader.h"

namespace shardsim {

/// Whether the first line that is neither empty nor a comment opens a JSON object or a list of
/// them.
[[nodiscard]] bool starts_as_json(LineReader& lines);

struct JsonField {
  std::string key;   ///< Those of inner objects are joined with dots: "user.id".
  std::string cell;  ///< The value as delimited text would spell it. Empty for null.
};

struct JsonObject {
  std::vector<JsonField> fields;
  std::int64_t line = 0;  ///< Where it opens.
  std::size_t size_bytes = 0;
};

/// Streams the objects of JSON Lines. They may also be spread over lines, or lie in one list.
class JsonObjectReader {
 public:
  explicit JsonObjectReader(LineReader& lines) : lines_(lines) {}

  [[nodiscard]] bool next(JsonObject& object);
  /// The lines of the comments passed over since the last call.
  [[nodiscard]] std::vector<std::int64_t> take_comment_lines();

 private:
  bool next_line();
  bool find_opening();
  void cut_out_object();

  LineReader& lines_;
  std::string line_;
  std::size_t position_ = 0;
  std::string text_;
  std::int64_t open_list_line_ = 0;
  std::vector<std::int64_t> comment_lines_;
};

}  // namespace shardsim
