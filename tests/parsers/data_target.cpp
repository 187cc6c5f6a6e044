// The input is a choice of format, a choice of use, a data file in any format and encoding, and
// then one part for each column to select. The first of those is also read as a time.
#include <zlib.h>

#include <algorithm>
#include <cmath>
#include <optional>

#include "shardsim/core/index.h"
#include "shardsim/data/sample_reader.h"
#include "shardsim/data/sample_time.h"
#include "tests/parsers/target.h"

namespace shardsim::test::parsers {
namespace {

enum class Use : std::uint8_t { Once, WithLabels, AgainGzipped, AgainWithCrlf };

struct DataRequest {
  FileFormat format;
  Use use;
  std::vector<std::string> columns;
};

/// All that a reader gives, apart from the wording of its warnings.
struct DataContents {
  std::vector<std::string> features;
  std::vector<std::vector<std::int64_t>> bags;
  std::vector<float> numbers;
  std::vector<std::int64_t> lines;
  std::size_t warning_count = 0;

  friend bool operator==(const DataContents&, const DataContents&) = default;
};

void add_sample(const SampleReader& reader, const Sample& sample, DataContents& contents) {
  require(sample.bags.size() == contents.features.size(), "a sample has a bag for each feature");
  require(count_of(sample.dense) == reader.dense_count(), "a sample has all dense values");
  require(std::ranges::all_of(sample.dense, [](float x) { return std::isfinite(x) && x >= 0; }),
          "dense values are finite and not negative");
  require(sample.label.value_or(0) == 0 || sample.label == 1, "a label is 0 or 1");
  const std::int64_t line = reader.location().line;
  require(line >= (contents.lines.empty() ? 1 : contents.lines.back()), "lines ascend from 1");
  contents.bags.insert(contents.bags.end(), sample.bags.begin(), sample.bags.end());
  contents.numbers.insert(contents.numbers.end(), sample.dense.begin(), sample.dense.end());
  contents.numbers.push_back(sample.label.value_or(-1));
  contents.lines.push_back(line);
}

std::optional<DataContents> read_data(std::string_view bytes, const DataRequest& request) {
  const AnonymousFile file(bytes);
  DataContents contents;
  const bool accepted = accepts({file.path()}, [&] {
    SampleReader reader(file.path(), request.format);
    contents.features = request.columns.empty() ? reader.feature_names() : request.columns;
    if (!request.columns.empty()) {
      reader.select(request.columns);
      reader.select_text(request.columns.front());
    }
    if (request.use == Use::WithLabels) reader.require_labels();
    for (Sample sample; reader.next(sample);) {
      require(request.use != Use::WithLabels || sample.label, "a required label is there");
      const std::int64_t billionths = parse_time_cell(sample.text).value_or(SampleTime()).second;
      require(std::abs(billionths) <= 1'000'000'000, "a time's fraction is at most 1");
      add_sample(reader, sample, contents);
    }
    contents.warning_count = reader.warnings().size();
  });
  return accepted ? std::optional(contents) : std::nullopt;
}

std::string gzipped(std::string_view bytes) {
  const AnonymousFile file("");
  gzFile writer = gzopen(file.path().c_str(), "wb1");
  gzwrite(writer, bytes.data(), static_cast<unsigned>(bytes.size()));
  gzclose(writer);
  std::string packed(2 * bytes.size() + 100, '\0');
  std::FILE* reader = std::fopen(file.path().c_str(), "rb");
  packed.resize(std::fread(packed.data(), 1, packed.size(), reader));
  std::fclose(reader);
  return packed;
}

std::string with_crlf(std::string_view text) {
  std::string result;
  for (const char c : text) result += c == '\n' ? "\r\n" : std::string(1, c);
  return result;
}

}  // namespace

bool run_data(std::string_view input) {
  DataRequest request{static_cast<FileFormat>(take_choice(input, 5)),
                      static_cast<Use>(take_choice(input, 4))};
  const std::vector<std::string> parts = parts_of(input);
  request.columns.assign(parts.begin() + 1, parts.end());
  const std::string& bytes = parts.front();
  const std::optional<DataContents> contents = read_data(bytes, request);

  const bool is_packed = bytes.starts_with("\x1F\x8B");
  if (request.use == Use::AgainGzipped && !is_packed) {
    require(read_data(gzipped(bytes), request) == contents, "gzip changes nothing");
  }
  // The other three bytes are signs of UTF-16 or UTF-32.
  const bool is_narrow_with_lf =
      bytes.find_first_of(std::string_view("\r\0\xFE\xFF", 4)) == std::string::npos;
  if (request.use == Use::AgainWithCrlf && !is_packed && is_narrow_with_lf) {
    require(read_data(with_crlf(bytes), request) == contents, "CRLF changes nothing");
  }
  return contents.has_value();
}

}  // namespace shardsim::test::parsers
