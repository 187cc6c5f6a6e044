#include "tools/analyze/file_watch.h"

#include <utility>

namespace shardsim::sim {
namespace {

class CountingWriter final : public FileWriter {
 public:
  CountingWriter(std::unique_ptr<FileWriter> file, std::shared_ptr<std::int64_t> written)
      : file_(std::move(file)), written_(std::move(written)) {}

  std::int64_t write_some(std::string_view bytes) override {
    const std::int64_t count = file_->write_some(bytes);
    *written_ += count;
    return count;
  }
  void sync() override { file_->sync(); }

 private:
  std::unique_ptr<FileWriter> file_;
  std::shared_ptr<std::int64_t> written_;
};

}  // namespace

std::unique_ptr<FileReader> FileWatch::open(const std::string& path) {
  FileAccess& access = note("opens", path);
  std::unique_ptr<FileReader> file = files_.open(path);
  if (file && written_.contains(path)) {
    access.size = file->size();
    access.written = *written_[path];
  }
  return file;
}

std::vector<std::string> FileWatch::list(const std::string& directory) {
  note("lists", directory);
  return files_.list(directory);
}

std::unique_ptr<FileWriter> FileWatch::create(const std::string& path) {
  note("creates", path);
  return std::make_unique<CountingWriter>(files_.create(path),
                                          written_[path] = std::make_shared<std::int64_t>());
}

void FileWatch::rename(const std::string& from, const std::string& to) {
  note("removes", from);
  note("replaces", to);
  files_.rename(from, to);
}

void FileWatch::remove(const std::string& path) {
  note("removes", path);
  files_.remove(path);
}

void FileWatch::enqueue(Stream& stream, Collective collective) {
  const bool is_barrier = collective.kind == CollectiveKind::Barrier;
  world_.enqueue(stream, std::move(collective));
  if (!is_barrier) return;
  ++entered_;
  stream.enqueue({.label = "note a barrier", .run = [passed = passed_] { ++*passed; }});
}

FileAccess& FileWatch::note(const char* verb, const std::string& path) {
  return log_.emplace_back(FileAccess{world_.rank(), verb, path, entered_, *passed_});
}

}  // namespace shardsim::sim
