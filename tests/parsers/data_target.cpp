// The input is a choice of format, a choice of use, a data file in any format, and
// then one part for each column to select. The first of those is also read as a time.
#include <zlib.h>

#include <algorithm>
#include <cmath>
#include <optional>

#include "shardsim/core/index.h"
#include "shardsim/readers/cells.h"
#include "shardsim/readers/sample_reader.h"
#include "tests/parsers/target.h"

namespace shardsim::test::parsers {
namespace {

using sim::FileFormat;
using sim::Sample;
using sim::SampleReader;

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
  require(std::ranges::all_of(sample.dense, [](float x) { return std::isfinite(x); }),
          "dense values are finite");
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
    SampleReader reader({{file.path()}}, request.format);
    contents.features = request.columns.empty() ? reader.feature_names() : request.columns;
    std::vector<sim::FeatureChoice> choices;
    choices.reserve(contents.features.size());
    for (const std::string& name : contents.features)
      choices.push_back({name, reader.weights_of(name)});
    reader.select(choices);
    if (!request.columns.empty()) reader.select_text(request.columns.front());
    const std::int64_t dense_count = request.use == Use::WithLabels ? reader.require_labels() : -1;
    for (Sample sample; reader.next(sample);) {
      require(dense_count < 0 || count_of(sample.dense) == dense_count,
              "a sample has all dense values");
      require(request.use != Use::WithLabels || sample.label, "a required label is there");
      const std::int64_t billionths =
          sim::readers::parse_time_cell(sample.text).value_or(sim::readers::SampleTime()).second;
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

  // Binary formats, compressed or not, all have a zero byte.
  const bool is_packed = bytes.starts_with("\x1F\x8B") || bytes.find('\0') != std::string::npos;
  if (request.use == Use::AgainGzipped && !is_packed) {
    require(read_data(gzipped(bytes), request) == contents, "gzip changes nothing");
  }
  if (request.use == Use::AgainWithCrlf && !is_packed && bytes.find('\r') == std::string::npos) {
    require(read_data(with_crlf(bytes), request) == contents, "CRLF changes nothing");
  }
  return contents.has_value();
}

}  // namespace shardsim::test::parsers
