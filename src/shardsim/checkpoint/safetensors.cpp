#include "shardsim/checkpoint/safetensors.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <utility>

#include "shardsim/os/format_error.h"
#include "shardsim/os/json_field.h"

namespace shardsim::io {
namespace {

constexpr std::array<std::string_view, 3> kDtypeNames = {"I64", "F32", "F16"};
constexpr const char* kMetadataKey = "__metadata__";

TensorEntry parse_entry(const JsonField& json) {
  const auto* const dtype = std::ranges::find(kDtypeNames, json["dtype"].text());
  require_format(dtype != kDtypeNames.end(), "a tensor is not I64, F32 or F16");
  TensorEntry entry{static_cast<Dtype>(dtype - kDtypeNames.begin()), json["shape"].counts()};
  const std::vector<std::int64_t> offsets = json["data_offsets"].counts();
  require_format(offsets.size() == 2 && offsets[1] - offsets[0] == entry.size_bytes(),
                 "a tensor's bytes do not match its shape");
  entry.offset = offsets[0];
  return entry;
}

}  // namespace

std::int64_t TensorEntry::size_bytes() const {
  std::int64_t size = bytes_per_element(dtype);
  for (const std::int64_t extent : shape) {
    require_format(extent >= 0 && !__builtin_mul_overflow(size, extent, &size),
                   "a tensor's shape is impossible");
  }
  return size;
}

std::string encode_header(const std::vector<std::pair<std::string, TensorEntry>>& tensors) {
  nlohmann::json json;
  json[kMetadataKey]["format"] = "pt";
  std::int64_t offset = 0;
  for (const auto& [key, entry] : tensors) {
    if (json.contains(key)) throw FormatError(fmt::format("the tensor name {:?} is taken", key));
    const std::int64_t end = offset + entry.size_bytes();
    json[key] = {{"dtype", kDtypeNames[static_cast<std::size_t>(entry.dtype)]},
                 {"shape", entry.shape},
                 {"data_offsets", {offset, end}}};
    offset = end;
  }
  std::string text;
  try {
    text = json.dump();
  } catch (const nlohmann::json::type_error&) {
    throw FormatError("a table's or tensor's name is not UTF-8");
  }
  // Readers that map the file need its elements aligned.
  text.append(-text.size() % kHeaderSizeBytes, ' ');
  require_format(count_of(text) <= kMaxHeaderBytes, "there are too many tensors for one file");
  const auto size = std::bit_cast<std::array<char, kHeaderSizeBytes>>(count_of(text));
  return text.insert(0, size.data(), size.size());
}

std::int64_t require_no_gaps(std::vector<Range> extents) {
  std::ranges::sort(extents, {}, [](Range range) { return std::pair(range.begin, range.end); });
  std::int64_t end = 0;
  for (const Range range : extents) {
    require_format(range.begin == std::exchange(end, range.end),
                   "its tensors overlap or leave a gap");
  }
  return end;
}

TensorEntries parse_header(std::string_view header, std::int64_t file_size) {
  const nlohmann::json json = parse_json_object(header);
  const std::int64_t data_offset = kHeaderSizeBytes + count_of(header);
  TensorEntries entries;
  std::vector<Range> extents;
  for (const auto& item : json.items()) {
    if (item.key() == kMetadataKey) continue;
    const TensorEntry& entry = entries[item.key()] = parse_entry(JsonField(item.value()));
    extents.push_back({entry.offset, entry.offset + entry.size_bytes()});
  }
  const std::int64_t covered = require_no_gaps(std::move(extents));
  require_format(covered == file_size - data_offset, "its tensors do not end where it does");
  for (auto& entry : entries) entry.second.offset += data_offset;
  return entries;
}

}  // namespace shardsim::io
