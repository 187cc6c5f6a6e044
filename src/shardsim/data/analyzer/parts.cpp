// The analysis of workers that share only a folder.
#include <algorithm>

#include "shardsim/core/hash.h"
#include "shardsim/data/analyzer/part_manifest.h"
#include "shardsim/data/analyzer/results.h"
#include "shardsim/device/cpu_device.h"
#include "shardsim/plan/arithmetic.h"

namespace shardsim::analysis {
namespace {

std::string dataset_stem(const PartManifest& part, Metric metric) {
  return part_stem(part.worker.id) + "_" + name_of_metric(metric);
}

void add_to_checksum(std::span<const std::int64_t> numbers, std::uint64_t& checksum) {
  for (const std::int64_t number : numbers) checksum = hash_id(number, checksum);
}

std::uint64_t first_checksum(const PartManifest& part) {
  return part.note.empty() ? 0 : hash_id(part.sample_count, hash_text(part.note));
}

void write_part_values(StagedFiles& staged, const MetricValues& metric, PartManifest& part) {
  IndexedDatasetBuilder builder(staged, dataset_stem(part, metric.metric) + "_sample_to_metric",
                                IntegerType::I64);
  for (Spool::Reader values = metric.values.read(); !values.at_end();) {
    const std::span<const std::int64_t> batch = values.next_block();
    builder.add_elements(batch);
    builder.add_length(1, count_of(batch));
    add_to_checksum(batch, part.checksum);
  }
  builder.finalize();
}

void write_part_tallies(const Job& job, StagedFiles& staged,
                        const std::vector<FeatureTally>& tallies, PartManifest& part) {
  const std::vector<FeatureProfile> features = profiles_of(job, tallies);
  if (job.wants(Metric::IdFrequency)) {
    write_frequencies(staged, dataset_stem(part, Metric::IdFrequency), features, 0);
  }
  for (const FeatureProfile& feature : features) {
    part.id_counts.push_back(feature.id_count);
    part.longest_bags.push_back(feature.longest_bag);
    add_to_checksum(std::array{feature.id_count, feature.longest_bag}, part.checksum);
    for (const IdCount& entry : feature.frequencies) {
      add_to_checksum(std::array{entry.id, entry.count}, part.checksum);
    }
  }
}

/// Adds one part after another, in the order in which each was written.
class PartLoader {
 public:
  explicit PartLoader(const Job& job) : whole(job), job_(job) {}

  void load(const PartManifest& part) {
    checksum_ = first_checksum(part);
    whole.sample_count = saturating_add(whole.sample_count, part.sample_count);
    for (MetricValues& metric : whole.metrics) load_values(part, metric);
    load_tallies(part);
    if (checksum_ != part.checksum) {
      refuse_part(job_, part.worker.id, "is damaged: its files are not those that it wrote");
    }
  }

  Measurements whole;

 private:
  [[nodiscard]] IndexedDataset open(const PartManifest& part, Metric metric, const char* suffix,
                                    std::int64_t item_count) const {
    try {
      IndexedDataset dataset(*job_.workspace.files,
                             job_.workspace.path_of(dataset_stem(part, metric) + suffix));
      if (dataset.item_count() == item_count) return dataset;
    } catch (const InputError& error) {
      refuse_part(job_, part.worker.id,
                  "is damaged: " + error.location().file + ": " + error.cause());
    }
    refuse_part(job_, part.worker.id, "is damaged: a dataset has the wrong number of items");
  }

  void load_values(const PartManifest& part, MetricValues& metric) {
    open(part, metric.metric, "_sample_to_metric", part.sample_count)
        .scan_elements([&](std::span<const std::int64_t> values) {
          add_to_checksum(values, checksum_);
          metric.add(values);
        });
  }

  void load_tallies(const PartManifest& part) {
    std::vector<FeatureTally>& tallies = whole.tallies;
    std::optional<IndexedDataset> ids;
    std::optional<IndexedDataset> counts;
    if (job_.wants(Metric::IdFrequency)) {
      ids = open(part, Metric::IdFrequency, "_ids", count_of(tallies));
      counts = open(part, Metric::IdFrequency, "_metric_value", count_of(tallies));
    }
    for (std::int64_t feature = 0; feature < count_of(tallies); ++feature) {
      FeatureTally& tally = tallies[feature];
      tally.id_count = saturating_add(tally.id_count, part.id_counts[feature]);
      tally.longest_bag = std::max(tally.longest_bag, part.longest_bags[feature]);
      add_to_checksum(std::array{part.id_counts[feature], part.longest_bags[feature]}, checksum_);
      if (ids) add_frequencies(ids->item(feature), counts->item(feature), tally);
    }
  }

  void add_frequencies(const std::vector<std::int64_t>& ids,
                       const std::vector<std::int64_t>& counts, FeatureTally& tally) {
    for (std::size_t i = 0; i < std::min(ids.size(), counts.size()); ++i) {
      add_to_checksum(std::array{ids[i], counts[i]}, checksum_);
      tally.frequencies.add({ids[i], counts[i]});
    }
  }

  const Job& job_;
  std::uint64_t checksum_ = 0;
};

}  // namespace

Range write_part(const Job& job, Worker worker) {
  const std::string role = "worker" + std::to_string(worker.id);
  const Job own = checked_job(job, role);
  const Range share = take_share(own, worker);
  // Taken first, so that a file which changes while it is read makes the part stale.
  PartManifest part{
      .worker = worker, .share = share, .share_digest = digest_of_files_read(own, share)};
  Measurements measured = measure_share(own, share);
  if (own.wants(Metric::IdRarity)) {
    // With nobody to ask how rare an id is, a worker counts the other shares too.
    std::vector<FeatureTally> whole = measured.tallies;
    tally_share(own, {0, share.begin}, whole);
    tally_share(own, {share.end, own.samples->size()}, whole);
    measure_rarity(own, whole, measured);
  }
  part.sample_count = measured.sample_count;
  part.note = measured.note;
  part.checksum = first_checksum(part);
  // This takes the folder's lock, so it comes late: workers can then measure at the same time.
  StagedFiles staged(own.workspace, role);
  for (const MetricValues& metric : measured.metrics) write_part_values(staged, metric, part);
  write_part_tallies(own, staged, measured.tallies, part);
  FileWriter& manifest = staged.create(part_stem(worker.id) + ".json");
  manifest.write(part_manifest_text(own, part));
  manifest.sync();
  staged.commit();
  return share;
}

Profile merge_parts(const Job& job, std::optional<std::int32_t> worker_count) {
  const Job own = checked_job(job, "merge");
  SHARDSIM_ASSERT(worker_count.value_or(1) > 0);
  PartLoader loader(own);
  std::vector<std::string> notes;
  {
    const DirectoryLocks locks =
        lock_directories(*own.workspace.files, {.read = own.workspace.directory});
    for (const PartManifest& part : read_part_manifests(own, worker_count)) {
      loader.load(part);
      notes.push_back(part.note);
      if (own.on_progress) own.on_progress("merging", loader.whole.sample_count);
    }
  }
  loader.whole.note = own.samples->join_notes(notes);
  const std::unique_ptr<Device> device = make_cpu_device();
  const std::unique_ptr<Stream> stream = device->create_stream("merge");
  const std::unique_ptr<Communicator> alone = make_single_rank_communicator();
  Exchange ranks(*stream, *alone, own.workspace.batch_size);
  const std::int64_t sample_count = loader.whole.sample_count;
  return write_results(own, ranks, {0, sample_count}, sample_count, loader.whole).value();
}

}  // namespace shardsim::analysis
