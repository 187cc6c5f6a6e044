#include <algorithm>
#include <bit>
#include <utility>

#include "shardsim/core/random.h"
#include "shardsim/oracle/collision.h"
#include "shardsim/oracle/geometry.h"

// Multi-probe ZCH. An id can only ever be stored in its own window, so finding it by id is the same
// as probing for it.
namespace shardsim::sim::oracle {
namespace {

std::uint64_t murmur_finish(std::uint64_t x) {
  x = (x ^ (x >> 33U)) * 0xff51afd7ed558ccd;
  x = (x ^ (x >> 33U)) * 0xc4ceb9fe1a85ec53;
  return x ^ (x >> 33U);
}

class MpzchModel final : public CollisionModel {
 public:
  MpzchModel(ManagedCollisionConfig config, std::uint64_t seed, std::int64_t first_row,
             std::int64_t row_count, std::int64_t bucket_count)
      : config_(std::move(config)),
        draws_(Random(seed).at(Purpose::Admission)),
        first_row_(first_row),
        row_count_(row_count),
        bucket_count_(bucket_count) {}

  Admissions train(std::span<const WrittenId> ids, std::int64_t clock) override {
    Admissions admissions{.open = true};
    for (const WrittenId& written : ids) {
      const std::int64_t expiry = expiry_of(written, clock);
      if (const auto resident = residents_.find(written.id); resident != residents_.end()) {
        resident->second.time = std::max(resident->second.time, expiry);
        continue;
      }
      if (is_refused(written.id, clock)) continue;
      const std::int64_t row = free_row(written.id, std::min(clock, expiry));
      if (row == kNoRow) continue;
      if (const auto owner = owners_.find(row); owner != owners_.end()) {
        residents_.erase(owner->second);
        admissions.evicted_rows.push_back(row);
      }
      owners_[row] = written.id;
      residents_[written.id] = {.id = written.id, .row = row, .count = 0, .time = expiry};
    }
    std::ranges::sort(admissions.evicted_rows);
    admissions.reset_rows = admissions.evicted_rows;
    return admissions;
  }

  [[nodiscard]] std::int64_t fallback_row(std::int64_t id) const override {
    if (config_.disable_fallback) return kNoRow;
    const Bucket bucket = bucket_for(id);
    return pick(id, bucket.reserved.size() > 0 ? bucket.reserved : bucket.probed);
  }

  [[nodiscard]] std::int64_t step_count() const override { return 0; }

  [[nodiscard]] CollisionState state() const override { return {listed(residents_)}; }

  void restore(const CollisionState& state) override {
    for (const Resident& resident : state.residents) {
      residents_[resident.id] = resident;
      owners_[resident.row] = resident.id;
    }
  }

  std::map<std::int64_t, std::int64_t> fit(const CollisionState& arriving) override {
    std::vector<Resident> waiting = arriving.residents;
    const bool all_stay = std::ranges::all_of(waiting, [&](const Resident& resident) {
      const Range rows = bucket_for(resident.id).probed;
      const std::int64_t row = resident.row - first_row_;
      const std::int64_t distance = row - pick(resident.id, rows);
      return rows.contains(row) && distance + (distance < 0 ? rows.size() : 0) < config_.max_probe;
    });
    std::ranges::stable_sort(waiting, std::greater{}, &Resident::time);
    std::map<std::int64_t, std::int64_t> rows;
    for (Resident resident : waiting) {
      resident.row = all_stay ? resident.row - first_row_ : free_row(resident.id, INT64_MIN);
      if (resident.row == kNoRow) continue;
      rows[resident.id] = resident.row;
      restore({{resident}});
    }
    return rows;
  }

 private:
  /// Local rows.
  struct Bucket {
    Range probed;
    Range reserved;
  };

  static std::int64_t pick(std::int64_t id, Range rows) {
    return rows.begin +
           static_cast<std::int64_t>(probe_hash(id) % static_cast<std::uint64_t>(rows.size()));
  }

  [[nodiscard]] Bucket bucket_for(std::int64_t id) const {
    const std::int64_t bucket = id_bucket(id, config_.input_hash_size, bucket_count_);
    const std::int64_t begin = bucket_start(bucket, row_count_, bucket_count_) - first_row_;
    const std::int64_t end = bucket_start(bucket + 1, row_count_, bucket_count_) - first_row_;
    const std::int64_t size = end - begin;
    const std::int64_t percent = config_.opt_in_prob < 0 ? 0 : config_.percent_reserved_slots;
    const std::int64_t reserved =
        std::min(size / 100 * percent + size % 100 * percent / 100, size - 1);
    return {.probed = {begin, end - reserved}, .reserved = {end - reserved, end}};
  }

  [[nodiscard]] std::int64_t expiry_of(const WrittenId& written, std::int64_t clock) const {
    if (config_.eviction_policy == EvictionPolicy::None) return 0;
    const bool per_feature = config_.eviction_policy == EvictionPolicy::PerFeatureTtl;
    const std::int64_t ttl =
        per_feature ? config_.per_feature_ttl[written.feature_index] : config_.single_ttl;
    return clock + std::min(ttl, INT64_MAX - clock);
  }

  [[nodiscard]] bool is_refused(std::int64_t id, std::int64_t clock) const {
    return config_.opt_in_prob >= 0 && draws_.at(clock).at(id).unit() * 100 >= config_.opt_in_prob;
  }

  /// The row of its window that a new id takes, or kNoRow. Expiries below `now` have passed.
  [[nodiscard]] std::int64_t free_row(std::int64_t id, std::int64_t now) const {
    const Range rows = bucket_for(id).probed;
    std::int64_t stalest_row = kNoRow;
    std::int64_t stalest_expiry = now;
    std::int64_t row = pick(id, rows);
    for (std::int64_t probe = 0; probe < std::min(config_.max_probe, rows.size()); ++probe) {
      const auto owner = owners_.find(row);
      if (owner == owners_.end()) return row;
      const std::int64_t expiry = residents_.at(owner->second).time;
      if (config_.eviction_policy != EvictionPolicy::None && expiry < stalest_expiry) {
        if (config_.eviction_policy != EvictionPolicy::Lru) return row;
        stalest_row = row;
        stalest_expiry = expiry;
      }
      if (++row == rows.end) row = rows.begin;
    }
    return stalest_row;
  }

  ManagedCollisionConfig config_;
  Random draws_;
  std::int64_t first_row_;
  std::int64_t row_count_;
  std::int64_t bucket_count_;
  std::map<std::int64_t, std::int64_t> owners_;  ///< The id in each occupied row.
};

}  // namespace

std::uint64_t probe_hash(std::int64_t id) {
  constexpr std::uint64_t kLength = 16;
  // One block, whose second word is zero and so mixes to zero.
  const std::uint64_t word =
      std::rotl(static_cast<std::uint64_t>(id) * 0x87c37b91114253d5, 31) * 0x4cf5ad432745937f;
  std::uint64_t first = std::rotl(word, 27) * 5 + 0x52dce729;
  std::uint64_t second = first * 5 + 0x38495ab5;
  first ^= kLength;
  second ^= kLength;
  first += second;
  second += first;
  second = murmur_finish(second);
  first = murmur_finish(first) + second;
  return first ^ (second + first);
}

std::unique_ptr<CollisionModel> make_mpzch_model(const ManagedCollisionConfig& config,
                                                 std::uint64_t seed, std::int64_t first_row,
                                                 std::int64_t row_count,
                                                 std::int64_t bucket_count) {
  return std::make_unique<MpzchModel>(config, seed, first_row, row_count, bucket_count);
}

}  // namespace shardsim::sim::oracle
