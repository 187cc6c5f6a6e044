// An event file is TFRecords, each holding one Event of TensorBoard's event.proto. Scalars need so
// few of its fields that they are encoded here, without the protobuf compiler.

#include "tools/train/event_file.h"

#include <fmt/core.h>

#include <bit>
#include <boost/crc.hpp>
#include <stdexcept>

#include "shardsim/os/interruption.h"

namespace shardsim {
namespace {

enum class ProtoField : std::uint8_t {
  EventWallTime = 1,
  EventStep = 2,
  EventFileVersion = 3,
  EventSummary = 5,
  EventSessionLog = 7,
  SummaryValue = 1,
  ValueTag = 1,
  ValueSimpleValue = 2,
  SessionLogStatus = 1,
};

constexpr std::uint64_t kSessionStarts = 1;

template <typename Unsigned>
void append_little_endian(std::string& bytes, Unsigned value) {
  for (std::size_t i = 0; i < sizeof(value); ++i) bytes += static_cast<char>(value >> (8 * i));
}

class ProtoMessage {
 public:
  ProtoMessage& integer(ProtoField field, std::uint64_t value) {
    key(field, 0);
    varint(value);
    return *this;
  }

  ProtoMessage& fp64(ProtoField field, double value) {
    key(field, 1);
    append_little_endian(bytes_, std::bit_cast<std::uint64_t>(value));
    return *this;
  }

  /// A string or an embedded message.
  ProtoMessage& delimited(ProtoField field, std::string_view value) {
    key(field, 2);
    varint(value.size());
    bytes_ += value;
    return *this;
  }

  ProtoMessage& fp32(ProtoField field, float value) {
    key(field, 5);
    append_little_endian(bytes_, std::bit_cast<std::uint32_t>(value));
    return *this;
  }

  [[nodiscard]] const std::string& bytes() const { return bytes_; }

 private:
  void key(ProtoField field, unsigned wire_type) {
    varint(static_cast<unsigned>(field) << 3U | wire_type);
  }

  void varint(std::uint64_t value) {
    for (; value >= 0x80; value >>= 7U) bytes_ += static_cast<char>(value | 0x80U);
    bytes_ += static_cast<char>(value);
  }

  std::string bytes_;
};

ProtoMessage event_at(std::int64_t step, double wall_time) {
  return ProtoMessage()
      .fp64(ProtoField::EventWallTime, wall_time)
      .integer(ProtoField::EventStep, step);
}

std::uint32_t masked_crc32c(std::string_view bytes) {
  boost::crc_optimal<32, 0x1EDC6F41, 0xFFFFFFFF, 0xFFFFFFFF, true, true> crc;
  crc.process_bytes(bytes.data(), bytes.size());
  return std::rotr(static_cast<std::uint32_t>(crc.checksum()), 15) + 0xA282EAD8U;
}

std::string tf_record_of(const ProtoMessage& event) {
  std::string record;
  append_little_endian(record, std::uint64_t{event.bytes().size()});
  append_little_endian(record, masked_crc32c(record));
  record += event.bytes();
  append_little_endian(record, masked_crc32c(event.bytes()));
  return record;
}

}  // namespace

EventFile::EventFile(FileSystem& files, const std::string& directory, double wall_time) {
  files.make_directory(directory);
  const std::string path =
      fmt::format("{}/events.out.tfevents.{:017.6f}.shardsim", directory, wall_time);
  const SignalHold hold;
  file_ = files.create(path);
  try {
    file_->write(tf_record_of(
        event_at(0, wall_time).delimited(ProtoField::EventFileVersion, "brain.Event:2")));
  } catch (const std::runtime_error&) {
    files.remove(path);
    throw;
  }
}

void EventFile::start_session(std::int64_t step, double wall_time) {
  const ProtoMessage log = ProtoMessage().integer(ProtoField::SessionLogStatus, kSessionStarts);
  file_->write(
      tf_record_of(event_at(step, wall_time).delimited(ProtoField::EventSessionLog, log.bytes())));
}

void EventFile::add(std::span<const Scalar> scalars, std::int64_t step, double wall_time) {
  ProtoMessage summary;
  for (const Scalar& scalar : scalars) {
    ProtoMessage value;
    value.delimited(ProtoField::ValueTag, scalar.tag)
        .fp32(ProtoField::ValueSimpleValue, static_cast<float>(scalar.value));
    summary.delimited(ProtoField::SummaryValue, value.bytes());
  }
  file_->write(
      tf_record_of(event_at(step, wall_time).delimited(ProtoField::EventSummary, summary.bytes())));
}

}  // namespace shardsim
