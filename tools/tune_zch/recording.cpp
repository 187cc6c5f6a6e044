#include "tools/tune_zch/recording.h"

#include <fmt/core.h>

#include <algorithm>

#include "shardsim/collision/collision_index.h"
#include "shardsim/core/text.h"
#include "shardsim/readers/ordered_samples.h"
#include "shardsim/scenario/batches/data_file.h"

namespace shardsim::sim::tuning {
namespace {

constexpr const char* kUsualTimeColumn = "timestamp";

std::vector<std::string> features_to_tune(const Options& options, SampleReader& file,
                                          const std::string& time_column) {
  std::vector<std::string> features;
  for (const std::string& name :
       options.features.empty() ? file.feature_names() : options.features) {
    const bool is_time = fold_name(name) == kUsualTimeColumn ||
                         (!time_column.empty() && fold_name(name) == fold_name(time_column));
    if (is_time && options.features.empty()) continue;
    if (std::ranges::count(features, name) == 0) features.push_back(name);
  }
  if (!features.empty()) return features;
  throw InputError("the file has no column of ids", "Name one with --feature.",
                   {escape_controls(name_of_data(options.paths))});
}

Recording record_in_order(const Options& options, const std::optional<std::string>& sort_by) {
  auto file = std::make_unique<SampleReader>(list_data_files(options.paths), FileFormat::Guess,
                                             options.columns);
  const std::string time_column =
      sort_by.value_or(file->name_of_column(kUsualTimeColumn) ? kUsualTimeColumn : "");
  const std::vector<std::string> features = features_to_tune(options, *file, time_column);
  std::vector<FeatureChoice> choices;
  choices.reserve(features.size());
  for (const std::string& name : features) choices.push_back({name, file->weights_of(name)});
  file->select(choices);
  OrderedSamples samples(std::move(file), time_column, [&](std::int64_t count) {
    options.on_progress([&] { return "sorting: " + counted(count, "sample"); });
  });

  Recording recording;
  Replayed& data = recording.data;
  const auto spool = std::make_shared<Spool>();
  for (const std::string& feature : features) recording.streams.emplace_back(feature, spool);
  std::vector<std::vector<std::int64_t>> step(features.size());
  const auto end_step = [&] {
    for (std::size_t i = 0; i < step.size(); ++i) {
      recording.streams[i].add_step(step[i]);
      step[i].clear();
    }
    options.on_progress([&] { return "reading: " + counted(data.sample_count, "sample"); });
  };
  const std::int64_t global_batch_size = options.batch_size * options.world_size;
  for (Sample sample; samples.next(sample);) {
    for (std::size_t i = 0; i < step.size(); ++i) {
      step[i].insert(step[i].end(), sample.bags[i].begin(), sample.bags[i].end());
    }
    if (++data.sample_count % global_batch_size == 0) end_step();
  }
  if (data.sample_count % global_batch_size != 0) end_step();
  if (data.sample_count == 0) refuse_data_without_samples(options.paths);
  data.summary = samples.file().summary();
  data.step_count = recording.streams.front().step_count;
  data.earlier_step_count = recording.streams.front().earlier_step_count();
  if (samples.was_reordered()) data.sorted_by = time_column;
  data.is_in_time_order = !time_column.empty();
  data.warnings = samples.file().warnings();
  if (std::ranges::count(options.paths, kStandardInput) > 0 ||
      !first_pipe_among(options.paths).empty()) {
    data.warnings.emplace_back("a pipe cannot be read again, so give `train` a file with --data");
  }
  return recording;
}

}  // namespace

void IdStream::add_step(std::span<const std::int64_t> ids) {
  constexpr std::size_t kLeastBlockLength = 2048;
  last_block_.push_back(count_of(ids));
  last_block_.insert(last_block_.end(), ids.begin(), ids.end());
  ++step_count;
  if (last_block_.size() < kLeastBlockLength) return;
  const std::int64_t begin = spool_->position();
  spool_->append(std::exchange(last_block_, {}));
  blocks_.push_back({begin, spool_->position()});
}

void IdStream::for_each_step(
    const std::function<void(std::int64_t, const std::vector<std::int64_t>&)>& visit) const {
  std::int64_t step = 0;
  std::vector<std::int64_t> ids;
  const auto visit_block = [&](std::span<const std::int64_t> rest) {
    for (; !rest.empty(); rest = rest.subspan(1 + ids.size())) {
      ids.assign(rest.begin() + 1, rest.begin() + 1 + rest.front());
      visit(step++, ids);
    }
  };
  for (const Range block : blocks_) visit_block(spool_->read(block).next_block());
  visit_block(last_block_);
}

Recording record_ids(const Options& options) {
  try {
    return record_in_order(options, options.sort_by);
  } catch (const TimeError& error) {
    // Nobody asked for the sort, so it must not keep an ordinary file out.
    if (options.sort_by || !first_pipe_among(options.paths).empty()) throw;
    Recording recording = record_in_order(options, "");
    recording.data.warnings.push_back(fmt::format("{}:{}: {}, so the file's order was kept",
                                                  error.location().file, error.location().line,
                                                  error.cause()));
    return recording;
  }
}

IdProfile profile_of(const IdStream& stream) {
  IdProfile profile;
  collision::PositionIndex seen;
  stream.for_each_step([&](std::int64_t step, const std::vector<std::int64_t>& ids) {
    for (const std::int64_t id : ids) {
      seen.insert(id, 0);
      profile.largest_id = std::max(profile.largest_id, static_cast<std::uint64_t>(id));
    }
    profile.id_count += count_of(ids);
    profile.distinct_count = seen.size();
    if (step >= stream.earlier_step_count()) return;
    profile.earlier_id_count = profile.id_count;
    profile.earlier_distinct_count = profile.distinct_count;
  });
  return profile;
}

}  // namespace shardsim::sim::tuning
