// The analysis of ranks that talk to each other.
#include <fmt/core.h>

#include <algorithm>

#include "shardsim/data/analyzer/results.h"

namespace shardsim::analysis {
namespace {

void require_one_job(const Job& job, Exchange& ranks) {
  const auto jobs = ranks.gather(
      "job", {job.samples->size(), static_cast<std::int64_t>(job.samples->digest()),
              job.num_embeddings, job.wants(Metric::Seqlen) ? 1 : 0,
              job.wants(Metric::IdRarity) ? 1 : 0, job.wants(Metric::IdFrequency) ? 1 : 0});
  const auto other = std::ranges::find_if(jobs, [&](const auto& each) { return each != jobs[0]; });
  if (other == jobs.end()) return;
  throw InputError(fmt::format("rank {} has other data or settings than rank 0, with {} {} "
                               "against {}",
                               other - jobs.begin(), other->front(), unit_of(job), jobs[0].front()),
                   "Give every process the same files and the same flags.");
}

// Ranks that start in different files may find different columns there.
void require_same_features(const Job& job, Exchange& ranks) {
  const std::vector<std::string> lists = ranks.gather_text("features", listed_features(job));
  const auto other =
      std::ranges::find_if(lists, [&](const auto& each) { return each != lists[0]; });
  if (other == lists.end()) return;
  throw InputError(fmt::format("rank {} has the features {}, but rank 0 has {}",
                               other - lists.begin(), *other, lists[0]),
                   "Name those to measure with --feature.");
}

void require_shares_to_cover(const Job& job, Exchange& ranks, Range own) {
  std::int64_t end = 0;
  for (const std::vector<std::int64_t>& share : ranks.gather("shares", {own.begin, own.end})) {
    require_size("samples before a rank's share", share[0], end);
    end = share[1];
  }
  require_size("samples in the ranks' shares", end, job.samples->size());
}

/// Walks the frequencies of all features as records of (feature, id, count).
class FrequencyRecords {
 public:
  static constexpr std::int64_t kWidth = 3;

  explicit FrequencyRecords(const std::vector<FeatureTally>& tallies) : tallies_(tallies) {
    for (const FeatureTally& tally : tallies) size_ += tally.frequencies.size();
  }

  [[nodiscard]] std::int64_t size() const { return size_; }

  std::vector<std::int64_t> operator()(std::int64_t count) {
    std::vector<std::int64_t> records;
    for (; count > 0; --count) {
      for (; next_ == entries_.size(); next_ = 0)
        entries_ = tallies_.at(++feature_).frequencies.by_index();
      const IdCount& entry = entries_[next_++];
      records.insert(records.end(), {feature_, entry.id, entry.count});
    }
    return records;
  }

 private:
  const std::vector<FeatureTally>& tallies_;
  std::int64_t size_ = 0;
  std::int64_t feature_ = -1;
  std::vector<IdCount> entries_;  ///< Of that feature.
  std::size_t next_ = 0;
};

// Rank 0 gets the tallies of all samples. The others get the frequencies only if they need them.
void sum_tallies(const Job& job, Exchange& ranks, std::vector<FeatureTally>& tallies) {
  std::vector<std::int64_t> own;
  for (FeatureTally& tally : tallies) {
    own.insert(own.end(), {tally.id_count, tally.longest_bag});
    tally.id_count = 0;
  }
  for (const std::vector<std::int64_t>& theirs : ranks.gather("bag lengths", own)) {
    for (std::size_t i = 0; i < tallies.size(); ++i) {
      tallies[i].id_count += theirs.at(2 * i);
      tallies[i].longest_bag = std::max(tallies[i].longest_bag, theirs.at(2 * i + 1));
    }
  }
  const auto add = [&](std::span<const std::int64_t> records) {
    for (std::size_t i = 0; i < records.size(); i += FrequencyRecords::kWidth) {
      tallies.at(records[i]).frequencies.add({records[i + 1], records[i + 2]});
    }
  };
  const FrequencyRecords counted(tallies);
  ranks.send_in_order("id frequencies", ranks.is_first() ? 0 : counted.size(),
                      FrequencyRecords::kWidth, counted, add);
  if (!job.wants(Metric::IdRarity) || ranks.is_alone()) return;
  if (!ranks.is_first()) {
    for (FeatureTally& tally : tallies) tally.frequencies.reset_counts();
  }
  const FrequencyRecords summed(tallies);
  ranks.broadcast("summed frequencies", summed.size(), FrequencyRecords::kWidth, summed, add);
}

}  // namespace

std::optional<Profile> analyze(const Job& job, Stream& stream, Communicator& world) {
  const Job own = checked_job(job, fmt::format("rank{}", world.rank()));
  Exchange ranks(stream, world, own.workspace.batch_size);
  require_one_job(own, ranks);
  require_same_features(own, ranks);
  const Range share = take_share(own, {world.rank(), world.size()});
  require_shares_to_cover(own, ranks, share);
  Measurements measured = measure_share(own, share);
  const std::vector<std::string> notes = ranks.gather_text("notes", measured.note);
  if (ranks.is_first()) measured.note = own.samples->join_notes(notes);
  sum_tallies(own, ranks, measured.tallies);
  if (own.wants(Metric::IdRarity)) measure_rarity(own, measured.tallies, measured);

  Range samples;
  std::int64_t sample_count = 0;
  const auto counts = ranks.gather("sample counts", {measured.sample_count});
  for (Rank rank = 0; rank < world.size(); ++rank) {
    if (rank == world.rank()) samples = {sample_count, sample_count + measured.sample_count};
    sample_count += counts[rank].front();
  }
  std::optional<Profile> profile = write_results(own, ranks, samples, sample_count, measured);
  ranks.barrier("results written");
  return profile;
}

std::optional<Profile> analyze_through_files(const Job& job, Stream& stream, Communicator& world) {
  Exchange ranks(stream, world, job.workspace.batch_size);
  write_part(job, {world.rank(), world.size()});
  ranks.barrier("parts written");
  std::optional<Profile> profile;
  if (ranks.is_first()) profile = merge_parts(job, world.size());
  ranks.barrier("results written");
  return profile;
}

}  // namespace shardsim::analysis
