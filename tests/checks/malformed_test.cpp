// Damages each integer and each list of a real run's observations in turn. The judge must notice,
// and must survive: under the sanitizers this also shows any index that it trusted.
#include <gtest/gtest.h>

#include <limits>
#include <type_traits>

#include "tests/checks/tape.h"

namespace shardsim::sim {
namespace {

/// Walks observations, and applies the `target`-th of all the damages that they allow.
class Damage {
 public:
  explicit Damage(std::int64_t target) : countdown_(target) {}

  [[nodiscard]] bool is_done() const { return countdown_ < 0; }

  template <typename... Fields>
  void operator()(Fields&... fields) {
    (visit(fields), ...);
  }

 private:
  bool is_due() { return countdown_-- == 0; }

  template <std::integral Integer>
  void visit(Integer& value) {
    if (is_due()) value = std::numeric_limits<Integer>::max();
    if (is_due()) value = std::numeric_limits<Integer>::min();
    if (is_due()) ++value;
  }

  template <typename Element>
  void visit(std::vector<Element>& list) {
    if (list.empty()) return;
    if (is_due()) return list.clear();
    if (is_due()) return list.push_back(Element(list.back()));
    if constexpr (std::is_class_v<Element>) {
      visit(list.front());
      if (list.size() > 1) visit(list.back());
    } else if constexpr (std::is_integral_v<Element>) {
      visit(list.back());
    }
  }

  void visit(std::array<std::int64_t, 2>& pair) { (*this)(pair[0], pair[1]); }
  void visit(Range& range) { (*this)(range.begin, range.end); }
  void visit(Tile& tile) { (*this)(tile.rank, tile.offsets, tile.sizes); }
  void visit(HeldTile& tile) { (*this)(tile.shard, tile.sizes); }
  void visit(TensorLayout& t) { (*this)(t.table, t.global_size, t.shards, t.held); }
  void visit(LayoutPublished& layout) { (*this)(layout.sharding_group, layout.tensors); }
  void visit(JaggedBatch& b) { (*this)(b.stride, b.stride_per_key, b.lengths, b.values); }
  void visit(BatchReceived& b) { (*this)(b.info.step, b.info.clock, b.batch, b.offsets); }
  void visit(ArrivedRun& run) { (*this)(run.source, run.lookup, run.shard, run.bags, run.ids); }
  void visit(Arrivals& a) { (*this)(a.runs, a.lengths, a.offsets, a.ids, a.rows); }
  void visit(RowValues& values) { (*this)(values.rows, values.weights, values.momentum1); }
  void visit(Eviction& eviction) { (*this)(eviction.table, eviction.shard, eviction.reset); }
  void visit(LookupDone& done) { (*this)(done.step, done.exchanges, done.evictions); }
  void visit(Vectors& vectors) { (*this)(vectors.count, vectors.width, vectors.values); }
  void visit(OutputProduced& output) { (*this)(output.step, output.outputs); }
  void visit(GradientReceived& received) { (*this)(received.step, received.gradients); }
  void visit(Resident& r) { (*this)(r.id, r.row, r.count, r.time); }
  void visit(ShardState& s) { (*this)(s.table, s.shard, s.values, s.optimizer_steps, s.residents); }
  void visit(StateReported& state) { (*this)(state.shards, state.position_weights); }
  void visit(PoolPublished& pool) { (*this)(pool.shards, pool.held_row_count); }
  void visit(PoolCalled& call) { (*this)(call.call, call.ids, call.values, call.bags); }

  std::int64_t countdown_;
};

Tape one_step() { return Tape(kCollisionRun, {"steps=1", "eval_steps=[]"}); }

TEST(Malformed, no_damage_to_an_observation_goes_unnoticed) {
  Tape tape = one_step();
  Record record;
  const JudgeOptions options{.has_unfused = true, .record = &record};
  ASSERT_EQ(findings_of(tape.judge(options)), "");
  std::int64_t damage_count = 0;
  for (Tape::Entry& entry : tape.entries) {
    const Observation sound = entry.observation;
    const bool has_parity = std::holds_alternative<OutputProduced>(sound) ||
                            std::holds_alternative<StateReported>(sound);
    if (entry.rank != 1 || (entry.unfused && !has_parity)) continue;
    for (std::int64_t target = 0;; ++target, ++damage_count) {
      Damage damage(target);
      std::visit(damage, entry.observation);
      if (!damage.is_done()) break;
      EXPECT_FALSE(tape.judge(options).findings.empty())
          << "kind " << sound.index() << ", twin " << entry.unfused << ", damage " << target;
      entry.observation = sound;
    }
  }
  EXPECT_GT(damage_count, 400);
}

TEST(Malformed, no_observation_can_be_left_out) {
  const Tape clean = one_step();
  for (std::int64_t index = 0; index < count_of(clean.entries); ++index) {
    if (clean.entries[index].unfused) continue;
    Tape tape = clean;
    tape.entries.erase(tape.entries.begin() + index);
    EXPECT_NE(findings_of(tape.judge()).find(" never "), std::string::npos) << index;
  }
}

}  // namespace
}  // namespace shardsim::sim
