// The input is a choice and then, for 0, the .idx and the .bin of an indexed dataset or, for 1, the
// manifests that the analyzer's workers leave beside their datasets.
#include "shardsim/data/analyzer/indexed_builder.h"
#include "shardsim/data/analyzer/part_manifest.h"
#include "shardsim/runtime/memory_file_system.h"
#include "tests/parsers/target.h"

namespace shardsim::test::parsers {
namespace {

using analysis::IndexedDataset;

std::vector<std::vector<std::int64_t>> items_of(const IndexedDataset& dataset) {
  std::vector<std::vector<std::int64_t>> items(dataset.item_count());
  std::vector<std::int64_t> joined;
  for (std::int64_t index = 0; index < dataset.item_count(); ++index) {
    items[index] = dataset.item(index);
    joined.insert(joined.end(), items[index].begin(), items[index].end());
  }
  std::vector<std::int64_t> scanned;
  dataset.scan_elements(
      [&](const auto& batch) { scanned.insert(scanned.end(), batch.begin(), batch.end()); });
  require(scanned == joined, "the elements are the items, end to end");
  return items;
}

bool read_dataset(const std::vector<std::string>& parts) {
  sim::MemoryFileSystem files;
  files.create("in/input.idx")->write(parts[0]);
  files.create("in/input.bin")->write(parts[1]);
  std::optional<IndexedDataset> dataset;
  if (!accepts({"in/input.idx", "in/input.bin"}, [&] { dataset.emplace(files, "in/input"); })) {
    return false;
  }
  analysis::StagedFiles staged({.files = &files, .directory = "out"});
  analysis::IndexedDatasetBuilder builder(staged, "copy", dataset->type());
  builder.add_dataset(*dataset);
  builder.finalize();
  staged.commit();
  require(items_of(IndexedDataset(files, "out/copy")) == items_of(*dataset),
          "a copy has the same items");
  require(files.contents("out/copy.bin") == parts[1], "a copy has the same bytes");
  return true;
}

class NineSamples final : public analysis::SampleSource {
 public:
  [[nodiscard]] std::vector<std::string> feature_names() const override { return {"item"}; }
  [[nodiscard]] std::int64_t size() const override { return 9; }
  [[nodiscard]] std::uint64_t digest() const override { return 1; }
  void visit(Range samples,
             const std::function<void(const analysis::Bags&)>& visitor) const override {
    for (std::int64_t sample = samples.begin; sample < samples.end; ++sample) visitor({{sample}});
  }
};

bool read_manifests(const std::vector<std::string>& texts) {
  sim::MemoryFileSystem files;
  const auto path_of = [](std::int64_t worker) {
    return "in/" + analysis::part_stem(static_cast<std::int32_t>(worker)) + ".json";
  };
  for (std::int64_t worker = 0; worker < count_of(texts); ++worker) {
    files.create(path_of(worker))->write(texts[worker]);
  }
  const NineSamples samples;
  const analysis::Job job{.samples = &samples,
                          .metrics = {analysis::Metric::Seqlen},
                          .workspace = {.files = &files, .directory = "in"}};
  std::vector<analysis::PartManifest> parts;
  if (!accepts({"in/parts"}, [&] { parts = read_part_manifests(job, std::nullopt); })) return false;

  std::int64_t sample_count = 0;
  for (const analysis::PartManifest& part : parts) {
    sample_count += part.sample_count;
    files.contents(path_of(part.worker.id)) = part_manifest_text(job, part);
  }
  require(sample_count == samples.size(), "the parts have all samples");
  for (const analysis::PartManifest& part : read_part_manifests(job, std::nullopt)) {
    require(part_manifest_text(job, part) == files.contents(path_of(part.worker.id)),
            "a manifest reads back as it was written");
  }
  return true;
}

}  // namespace

bool run_indexed(std::string_view input) {
  const bool is_dataset = take_choice(input, 2) == 0;
  return is_dataset ? read_dataset(parts_of(input, 2)) : read_manifests(parts_of(input));
}

}  // namespace shardsim::test::parsers
