#include "tools/cli/reporting_files.h"

#include <ostream>
#include <utility>

#include "shardsim/backend/mpi_job.h"
#include "shardsim/core/index.h"
#include "shardsim/core/text.h"

namespace shardsim::cli {

class ReportingFiles::Reader final : public FileReader {
 public:
  Reader(ReportingFiles& owner, std::unique_ptr<FileReader> file)
      : owner_(owner), file_(std::move(file)) {}

  [[nodiscard]] std::int64_t size() const override { return file_->size(); }

  bool read(std::int64_t offset, std::span<char> bytes) override {
    owner_.add(owner_.read_bytes_, count_of(bytes));
    return file_->read(offset, bytes);
  }

 private:
  ReportingFiles& owner_;
  std::unique_ptr<FileReader> file_;
};

class ReportingFiles::Writer final : public FileWriter {
 public:
  Writer(ReportingFiles& owner, std::unique_ptr<FileWriter> file)
      : owner_(owner), file_(std::move(file)) {}

  std::int64_t write_some(std::string_view bytes) override {
    const std::int64_t count = file_->write_some(bytes);
    owner_.add(owner_.written_bytes_, count);
    return count;
  }

  void sync() override { file_->sync(); }

 private:
  ReportingFiles& owner_;
  std::unique_ptr<FileWriter> file_;
};

std::unique_ptr<FileReader> ReportingFiles::open(const std::string& path) {
  std::unique_ptr<FileReader> file = files_.open(path);
  if (!file) return nullptr;
  return std::make_unique<Reader>(*this, std::move(file));
}

std::unique_ptr<FileWriter> ReportingFiles::create(const std::string& path) {
  return std::make_unique<Writer>(*this, files_.create(path));
}

void ReportingFiles::keep_locked(const DirectoryUse& use) {
  if (!use.read && !use.written) return;
  sim::MpiJob* const job = console_.job;
  kept_locks_ = job == nullptr || job->is_first() ? lock_directories(*this, use) : DirectoryLocks();
  // The other processes must not read before the first has the locks.
  if (job != nullptr) static_cast<void>(job->share({0}));
}

std::unique_ptr<DirectoryLock> ReportingFiles::try_lock(const std::string& directory,
                                                        LockMode mode) {
  if (kept_locks_) return std::make_unique<DirectoryLock>();
  std::unique_ptr<DirectoryLock> lock = files_.try_lock(directory, mode);
  if (lock || std::exchange(has_waited_, true)) return lock;
  { const Progress erased_as_it_ends(console_); }
  console_.err << "waiting for another job that uses " + shardsim::printable(directory) + "\n"
               << std::flush;
  return nullptr;
}

void ReportingFiles::add(std::int64_t& total, std::int64_t bytes) {
  if (!shows_bytes_) return;
  total += bytes;
  progress_.update([&] {
    return "checkpoint: " + shardsim::as_bytes(read_bytes_) + " read, " +
           shardsim::as_bytes(written_bytes_) + " written";
  });
}

}  // namespace shardsim::cli
