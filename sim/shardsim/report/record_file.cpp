#include "shardsim/report/record_file.h"

#include <array>
#include <charconv>
#include <cmath>
#include <span>

#include "shardsim/report/document.h"

namespace shardsim::sim {
namespace {

// A record can have a hundred million numbers, each of which would cost a JSON tree sixteen bytes.
class RecordWriter {
 public:
  explicit RecordWriter(AtomicFile& file) : file_(file) {}

  void write(const Record& record) {
    member("{\"format\":", kJsonFormat);
    member(",\"world_size\":", std::int64_t{record.world_size});
    member(",\n\"steps\":", record.steps);
    member(",\n\"tables\":", record.tables);
    file_.write(pending_ + "}\n");
  }

 private:
  static constexpr std::size_t kFlushBytes = std::size_t{1} << 16;

  template <typename Value>
  void member(std::string_view prefix, const Value& value) {
    pending_ += prefix;
    put(value);
  }

  template <typename Items, typename PutItem>
  void sequence(const Items& items, char open, char close, PutItem put_item) {
    pending_ += open;
    bool is_first = true;
    for (const auto& item : items) {
      if (!is_first) pending_ += ',';
      is_first = false;
      put_item(item);
    }
    pending_ += close;
    if (pending_.size() < kFlushBytes) return;
    file_.write(pending_);
    pending_.clear();
  }

  template <typename Item>
  void put(std::span<const Item> items) {
    sequence(items, '[', ']', [this](const Item& item) { this->put(item); });
  }

  template <typename Item>
  void put(const std::vector<Item>& items) {
    put(std::span<const Item>(items));
  }

  template <typename Value>
  void put(const std::optional<Value>& value) {
    if (value) {
      put(*value);
    } else {
      pending_ += "null";
    }
  }

  void put(const std::string& text) { pending_ += json_line(text); }
  void put(std::int64_t value) { pending_ += std::to_string(value); }

  void put(float value) {
    if (!std::isfinite(value)) {
      pending_ += "null";
      return;
    }
    std::array<char, 32> buffer{};
    char* const start = buffer.data();
    const std::string_view digits(start,
                                  std::to_chars(start, start + buffer.size(), double{value}).ptr);
    pending_ += digits;
    // Read as an integer, -0 would lose its sign.
    if (digits.find_first_of(".e") == std::string_view::npos) pending_ += ".0";
  }

  void put(const Vectors& vectors) {
    std::vector<std::span<const float>> rows;
    std::span<const float> rest = vectors.values;
    // The record of a failed run may hold fewer values than its shape says.
    while (count_of(rows) < vectors.count && vectors.width > 0 && count_of(rest) >= vectors.width) {
      rows.push_back(rest.first(vectors.width));
      rest = rest.subspan(vectors.width);
    }
    put(rows);
  }

  void put(const RecordedLookup& lookup) {
    member("\n{\"table\":", lookup.table);
    member(",\"feature\":", lookup.feature);
    member(",\"ids\":", lookup.ids);
    member(",\"weights\":", lookup.weights);
    member(",\"remapped\":", lookup.remapped);
    member(",\"output\":", lookup.output);
    member(",\"grad\":", lookup.grad);
    pending_ += '}';
  }

  void put(const RecordedStep& step) {
    pending_ += "{\"ranks\":";
    sequence(step.ranks, '[', ']', [this](const std::vector<RecordedLookup>& lookups) {
      member("{\"lookups\":", lookups);
      pending_ += '}';
    });
    pending_ += '}';
  }

  void put(const RecordedTable& table) {
    member("{\"name\":", table.name);
    pending_ += ",\"rows\":";
    sequence(table.rows, '{', '}', [this](const std::pair<const std::int64_t, RecordedRow>& row) {
      member("\n\"", row.first);
      member("\":{\"initial\":", row.second.initial);
      member(",\"final\":", row.second.final);
      pending_ += '}';
    });
    pending_ += '}';
  }

  AtomicFile& file_;
  std::string pending_;
};

}  // namespace

void write_record(const Record& record, AtomicFile& file) {
  RecordWriter(file).write(record);
  file.commit();
}

}  // namespace shardsim::sim
