#include "tools/train/tensorboard_log.h"

#include <fmt/core.h>
#include <boost/crc.hpp>

#include <algorithm>
#include <bit>
#include <chrono>
#include <stdexcept>

#include "shardsim/core/text.h"
#include "shardsim/os/interruption.h"
#include "shardsim/plan/arithmetic.h"
#include "shardsim/report/remap_figures.h"

namespace shardsim::sim {
namespace {

// An event file is TFRecords, each holding one Event of TensorBoard's event.proto. Scalars need so
// few of its fields that they are encoded here, without the protobuf compiler.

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

// TensorBoard keeps this many points of a curve unless told otherwise.
constexpr std::int64_t kMostPointsPerEpoch = 1000;
// Steps in flight end in bursts, so a shorter stretch says little about throughput.
constexpr double kLeastTimedSeconds = 0.1;

double unix_time() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

std::int64_t usual_steps_per_point(const TrainingJob& job) {
  const std::int64_t steps = divide_rounding_up(job.training_samples, job.global_batch_size);
  return std::max<std::int64_t>(1, divide_rounding_up(steps, kMostPointsPerEpoch));
}

void add_remap_scalars(std::vector<Scalar>& scalars, const TrainingJob& job,
                       const std::vector<RemapCounts>& remaps, std::string_view prefix) {
  for (std::size_t table = 0; table < remaps.size(); ++table) {
    const TableConfig& config = job.embeddings.tables[table];
    if (!config.managed_collision) continue;
    const auto add = [&](const char* name, auto value) {
      scalars.push_back(
          {fmt::format("collision management/{}/{}{}", printable(config.name), prefix, name),
           static_cast<double>(value)});
    };
    for (const auto& [name, count] : named_counts(remaps[table])) add(name, count);
    if (remaps[table].ids > 0) {
      for (const auto& [name, rate] : named_rates(remaps[table])) add(name, rate);
    }
    if (prefix.empty()) add("empty_slots", remaps[table].empty_slots);
  }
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

void TensorBoardLog::Stretch::add(const StepResult& step) {
  ++steps;
  samples += step.samples;
  loss_sum += step.loss_sum;
  seconds += step.seconds;
  add_later_counts(remaps, step.remaps);
}

TensorBoardLog::TensorBoardLog(const TrainingJob& job, FileSystem& files,
                               const std::string& directory, TrainingPosition start,
                               std::optional<std::int64_t> steps_per_point)
    : job_(job),
      file_(files, directory, unix_time()),
      steps_per_point_(steps_per_point.value_or(usual_steps_per_point(job))) {
  // Evaluating an old checkpoint must not hide the training that followed it.
  if (job.trains()) file_.start_session(start.step + 1, unix_time());
}

void TensorBoardLog::add(const StepResult& step) {
  steps_done_ = step.step + 1;
  for (Stretch* stretch : {&point_, &timed_, &epoch_}) stretch->add(step);
  const bool ends_epoch = epoch_.samples == job_.training_samples;
  if (point_.steps == steps_per_point_ || ends_epoch) write_point(ends_epoch);
}

void TensorBoardLog::write_point(bool ends_epoch) {
  std::vector<Scalar> scalars = {
      {"training/loss", point_.loss_sum / static_cast<double>(point_.samples)}};
  if (timed_.seconds >= kLeastTimedSeconds || (ends_epoch && timed_.steps == epoch_.steps)) {
    scalars.push_back({"efficiency/qps", static_cast<double>(timed_.samples) / timed_.seconds});
    timed_ = {};
  }
  add_remap_scalars(scalars, job_, point_.remaps, "");
  file_.add(scalars, steps_done_, unix_time());
  point_ = {};
}

void TensorBoardLog::add(const EpochResult& epoch) {
  std::vector<Scalar> scalars = {{"training/epoch", static_cast<double>(epoch.epoch)}};
  const auto add_defined = [&](const char* tag, std::optional<double> value) {
    if (value) scalars.push_back({tag, *value});
  };
  add_defined("training/epoch_loss", epoch.train_loss);
  add_defined("training/auc", epoch.training.auc);
  add_defined("training/ne", epoch.training.normalized_entropy);
  add_defined("evaluation/loss", epoch.evaluation.loss);
  add_defined("evaluation/auc", epoch.evaluation.auc);
  add_defined("evaluation/ne", epoch.evaluation.normalized_entropy);
  if (job_.trains()) {
    add_defined("efficiency/epoch_qps", static_cast<double>(epoch_.samples) / epoch_.seconds);
    add_remap_scalars(scalars, job_, epoch.remaps, "epoch_");
    for (std::size_t rank = 0; rank < epoch.unique_ids_per_rank.size(); ++rank) {
      scalars.push_back({fmt::format("unique ids/rank {}", rank),
                         static_cast<double>(epoch.unique_ids_per_rank[rank])});
    }
  }
  file_.add(scalars, epoch.end_step, unix_time());
  timed_ = epoch_ = {};
}

}  // namespace shardsim::sim
