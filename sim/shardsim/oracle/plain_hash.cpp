#include <set>

#include "shardsim/oracle/collision.h"

// Plain hashing. Residents decide nothing here: they are only the first id to train each row.
namespace shardsim::sim::oracle {
namespace {

class PlainHashModel final : public CollisionModel {
 public:
  PlainHashModel(std::int64_t first_row, std::int64_t row_count)
      : first_row_(first_row), row_count_(row_count) {}

  Admissions train(std::span<const WrittenId> ids, std::int64_t /*clock*/) override {
    for (const WrittenId& written : ids)
      remember({.id = written.id, .row = fallback_row(written.id)});
    return {.open = true};
  }

  [[nodiscard]] std::int64_t fallback_row(std::int64_t id) const override {
    const std::uint64_t row =
        static_cast<std::uint64_t>(id) % static_cast<std::uint64_t>(row_count_);
    return static_cast<std::int64_t>(row) - first_row_;
  }

  [[nodiscard]] std::int64_t step_count() const override { return 0; }

  [[nodiscard]] CollisionState state() const override { return {listed(residents_)}; }

  void restore(const CollisionState& state) override {
    for (const Resident& resident : state.residents) remember(resident);
  }

  std::map<std::int64_t, std::int64_t> fit(const CollisionState& arriving) override {
    std::map<std::int64_t, std::int64_t> rows;
    for (const Resident& resident : arriving.residents)
      rows[resident.id] = fallback_row(resident.id);
    return rows;
  }

 private:
  void remember(const Resident& resident) {
    if (owned_rows_.insert(resident.row).second) residents_[resident.id] = resident;
  }

  std::int64_t first_row_;
  std::int64_t row_count_;
  std::set<std::int64_t> owned_rows_;
};

}  // namespace

std::unique_ptr<CollisionModel> make_plain_hash_model(std::int64_t first_row,
                                                      std::int64_t row_count) {
  return std::make_unique<PlainHashModel>(first_row, row_count);
}

}  // namespace shardsim::sim::oracle
