#include "shardsim/embedding/row_cache.h"

#include <algorithm>

namespace shardsim {
namespace {

void append_row(const RowValues& from, std::size_t index, RowValues& to) {
  to.rows.push_back(from.rows[index]);
  for (const auto field : {&RowValues::weights, &RowValues::momentum1, &RowValues::exp_avg_sq}) {
    const std::size_t width = (from.*field).size() / from.rows.size();
    const auto row = std::span(from.*field).subspan(index * width, width);
    (to.*field).insert((to.*field).end(), row.begin(), row.end());
  }
}

std::int64_t count_missing(std::span<const std::int64_t> rows, const RowStore& store) {
  return std::ranges::count_if(rows, [&](std::int64_t row) { return !store.holds(row); });
}

}  // namespace

RowCache::RowCache(Stream& stream, const EmbeddingsConfig& config, TableConfig table, Range rows,
                   Range columns)
    : directory_(stream, "cache directory"),
      capacity_(
          static_cast<std::int64_t>(table.cache_load_factor * static_cast<double>(rows.size()))) {
  table.storage = RowStorage::Sparse;
  store_ = std::make_shared<RowStore>(stream, config, table, rows, columns);
}

RowCache::Swap RowCache::prefetch(std::span<const std::int64_t> rows, const RowStore& backing) {
  directory_.note_write();
  std::vector<std::int64_t> missing;
  for (const std::int64_t row : rows) {
    const auto entry = entries_.find(row);
    if (entry != entries_.end()) {
      by_age_.splice(by_age_.end(), by_age_, entry->second);
    } else {
      entries_.emplace(row, by_age_.insert(by_age_.end(), row));
      missing.push_back(row);
    }
  }
  Swap swap{.arriving = backing.read(missing)};
  while (count_of(by_age_) > std::max(capacity_, count_of(rows))) {
    swap.leaving.push_back(by_age_.front());
    entries_.erase(by_age_.front());
    by_age_.pop_front();
  }
  return swap;
}

void RowCache::install(const Swap& swap, RowStore& backing) {
  unbacked_row_count_ +=
      count_missing(swap.arriving.rows, backing) - count_missing(swap.leaving, backing);
  backing.write(store_->read(swap.leaving));
  store_->erase(swap.leaving);
  store_->write(swap.arriving);
}

RowValues RowCache::read(std::span<const std::int64_t> rows, const RowStore& backing) const {
  const RowValues cached = store_->read(rows);
  const RowValues backed = backing.read(rows);
  RowValues merged;
  for (std::size_t i = 0; i < rows.size(); ++i) {
    append_row(store_->holds(rows[i]) ? cached : backed, i, merged);
  }
  return merged;
}

void RowCache::write(const RowValues& values, RowStore& backing) {
  RowValues cached;
  RowValues backed;
  for (std::size_t i = 0; i < values.rows.size(); ++i) {
    append_row(values, i, store_->holds(values.rows[i]) ? cached : backed);
  }
  store_->write(cached);
  backing.write(backed);
}

}  // namespace shardsim
