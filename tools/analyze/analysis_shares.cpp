#include "tools/analyze/analysis_shares.h"

#include <algorithm>
#include <filesystem>
#include <utility>

#include "shardsim/core/error.h"
#include "shardsim/core/hash.h"
#include "shardsim/core/text.h"
#include "shardsim/readers/sample_reader.h"

namespace shardsim::sim {
namespace {

std::uint64_t chain_digest(std::uint64_t digest, std::uint64_t more) {
  return hash_id(static_cast<std::int64_t>(more), digest);
}

std::uint64_t digest_of_file(const std::string& path) {
  constexpr std::int64_t kReadBytes = std::int64_t{1} << 18;
  const std::unique_ptr<FileReader> file = local_file_system().open(path);
  const std::int64_t size = file ? file->size() : 0;
  std::string bytes;
  std::uint64_t digest = hash_id(size, 0);
  for (std::int64_t offset = 0; offset == 0 || offset < size; offset += kReadBytes) {
    bytes.resize(std::min(size - offset, kReadBytes));
    if (!file || !file->read(offset, bytes)) {
      throw InputError("the file is missing, or is being changed",
                       "Keep the data as it is until the parts are merged.",
                       {escape_controls(path)});
    }
    digest = chain_digest(digest, hash_text(bytes));
  }
  return digest;
}

}  // namespace

FileShares::FileShares(std::vector<DataFile> files, analysis::Worker worker)
    : files_(std::move(files)), file_digests_(files_.size()) {
  has_pipe_ = std::ranges::any_of(files_, [](const DataFile& file) {
    std::error_code left_to_the_reader;
    return file.path == kStandardInput || std::filesystem::is_other(file.path, left_to_the_reader);
  });
  const bool has_footers =
      !has_pipe_ && read_footers(analysis::split_evenly(count_of(files_), worker).begin);
  for (const DataFile& file : files_) {
    // Hosts may keep the files in different folders.
    std::string name = has_footers ? "" : std::filesystem::path(file.path).filename();
    for (const auto& [column, value] : file.partitions) {
      name.append("/").append(column).append("=").append(value);
    }
    digest_ = chain_digest(digest_, hash_text(name));
  }
}

bool FileShares::read_footers(std::int64_t own_file) {
  const std::optional<ParquetFooter> own = read_parquet_footer(files_[own_file].path);
  if (!own) return false;
  std::vector<std::int64_t> ends;
  std::uint64_t digest = 0;
  for (const DataFile& file : files_) {
    const auto footer = count_of(ends) == own_file ? own : read_parquet_footer(file.path);
    if (!footer) return false;
    ends.push_back((ends.empty() ? 0 : ends.back()) + footer->row_count);
    digest = chain_digest(digest, footer->digest);
  }
  row_ends_ = std::move(ends);
  digest_ = digest;
  return true;
}

std::int64_t FileShares::size() const { return is_by_file() ? count_of(files_) : row_ends_.back(); }

bool FileShares::is_divisible() const { return !has_pipe_ && (!is_by_file() || files_.size() > 1); }

FileShares::Share FileShares::locate(Range share) const {
  Range files = share;
  std::optional<Range> rows;
  if (!is_by_file()) {
    // Files without rows at either end are read too, since they must have the same columns.
    const auto file_of = [&](std::int64_t row) {
      return std::ranges::upper_bound(row_ends_, row) - row_ends_.begin();
    };
    files = {share.begin == 0 ? 0 : file_of(share.begin),
             share.end == size() ? count_of(files_) : file_of(share.end - 1) + 1};
    const std::int64_t rows_before = files.begin == 0 ? 0 : row_ends_[files.begin - 1];
    rows = {share.begin - rows_before, share.end - rows_before};
  }
  SHARDSIM_ASSERT(files.begin < count_of(files_));
  return {{files_.begin() + files.begin, files_.begin() + std::max(files.end, files.begin + 1)},
          rows};
}

std::uint64_t FileShares::digest_of(Range share) const {
  std::uint64_t digest = 0;
  for (std::int64_t i = share.begin; is_by_file() && i < share.end; ++i) {
    std::optional<std::uint64_t>& known = file_digests_[i];
    if (!known) {
      std::uint64_t own = digest_of_file(files_[i].path);
      for (const std::string& path : files_[i].companions) {
        own = chain_digest(own, digest_of_file(path));
      }
      known = own;
    }
    digest = chain_digest(digest, *known);
  }
  return digest;
}

}  // namespace shardsim::sim
