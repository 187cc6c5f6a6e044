#include "tools/analyze/analysis_bugs.h"

#include <algorithm>
#include <exception>
#include <utility>

#include "shardsim/comm/communicator.h"
#include "shardsim/plan/arithmetic.h"

namespace shardsim::sim {
namespace {

void clamp_only_the_end_of_a_share(AnalyzerParts& parts) {
  parts.split = [note_run = parts.note_run](std::int64_t sample_count, analysis::Worker worker) {
    note_run();
    const std::int64_t size = divide_rounding_up(sample_count, worker.count);
    return Range{size * worker.id, std::min(size * (worker.id + 1), sample_count)};
  };
}

void take_the_worker_from_the_world(AnalyzerParts& parts) {
  parts.write_part = [world = parts.world, note_run = parts.note_run](const analysis::Job& job,
                                                                      analysis::Worker /*given*/) {
    note_run();
    return analysis::write_part(job, {world->rank(), world->size()});
  };
}

void merge_on_every_rank_at_once(AnalyzerParts& parts) {
  parts.analyze_through_files = [note_run = parts.note_run](const analysis::Job& job,
                                                            Stream& /*stream*/,
                                                            Communicator& world) {
    note_run();
    analysis::write_part(job, {world.rank(), world.size()});
    return std::optional(analysis::merge_parts(job, world.size()));
  };
}

/// Holds bytes back until it has as many as Python's buffer does, or is closed.
class UnflushedWriter final : public FileWriter {
 public:
  explicit UnflushedWriter(std::unique_ptr<FileWriter> file) : file_(std::move(file)) {}
  UnflushedWriter(const UnflushedWriter&) = delete;
  UnflushedWriter& operator=(const UnflushedWriter&) = delete;
  ~UnflushedWriter() override {
    try {
      file_->write(held_);
    } catch (const std::exception&) {
      return;
    }
  }

  std::int64_t write_some(std::string_view bytes) override {
    constexpr std::size_t kBufferBytes = 8192;
    if (held_.append(bytes).size() > kBufferBytes) file_->write(std::exchange(held_, {}));
    return count_of(bytes);
  }
  void sync() override { file_->sync(); }

 private:
  std::unique_ptr<FileWriter> file_;
  std::string held_;
};

class UnflushedDataFiles final : public FileSystem {
 public:
  explicit UnflushedDataFiles(std::shared_ptr<FileSystem> files) : files_(std::move(files)) {}

  std::unique_ptr<FileWriter> create(const std::string& path) override {
    if (!path.ends_with(".bin")) return files_->create(path);
    return std::make_unique<UnflushedWriter>(files_->create(path));
  }

  std::unique_ptr<FileReader> open(const std::string& path) override { return files_->open(path); }
  std::vector<std::string> list(const std::string& path) override { return files_->list(path); }
  void make_directory(const std::string& path) override { files_->make_directory(path); }
  void rename(const std::string& from, const std::string& to) override { files_->rename(from, to); }
  void remove(const std::string& path) override { files_->remove(path); }
  void sync_directory(const std::string& path) override { files_->sync_directory(path); }
  std::unique_ptr<DirectoryLock> try_lock(const std::string& path, LockMode mode) override {
    return files_->try_lock(path, mode);
  }

 private:
  std::shared_ptr<FileSystem> files_;
};

void leave_data_in_the_write_buffer(AnalyzerParts& parts) {
  parts.note_run();  // Every analysis writes its results.
  parts.files = std::make_shared<UnflushedDataFiles>(parts.files);
}

struct AnalyzerFault {
  std::string_view bug;
  void (*apply)(AnalyzerParts& parts);
};

constexpr AnalyzerFault kAnalyzerFaults[] = {
    {"analyzer-ignores-given-worker-id", take_the_worker_from_the_world},
    {"analyzer-merged-file-read-before-flush", leave_data_in_the_write_buffer},
    {"analyzer-reduce-starts-before-map-ends", merge_on_every_rank_at_once},
    {"analyzer-split-ranges-run-backwards", clamp_only_the_end_of_a_share}};

}  // namespace

std::vector<std::string> analyzer_bugs() {
  std::vector<std::string> ids;
  for (const AnalyzerFault& fault : kAnalyzerFaults) ids.emplace_back(fault.bug);
  std::ranges::sort(ids);
  return ids;
}

void inject(std::string_view bug, AnalyzerParts& parts) {
  for (const AnalyzerFault& fault : kAnalyzerFaults) {
    if (fault.bug == bug) return fault.apply(parts);
  }
  throw InputError("the analyzer has no bug \"" + std::string(bug) + "\"",
                   "`shardsim repro --list` shows its bugs, with the form \"analyzer\".");
}

}  // namespace shardsim::sim
