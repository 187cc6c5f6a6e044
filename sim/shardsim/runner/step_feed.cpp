#include "shardsim/runner/step_feed.h"

#include <utility>

namespace shardsim::sim {

StepFeed::StepFeed(Dealer& dealer, std::int64_t reader_count, Listener on_dealt)
    : dealer_(&dealer), reader_count_(reader_count), on_dealt_(std::move(on_dealt)) {}

std::shared_ptr<const DealtStep> StepFeed::take(std::int64_t index) {
  SHARDSIM_ASSERT(index >= first_kept_);
  while (index - first_kept_ >= count_of(kept_)) {
    std::optional<DealtStep> dealt = ended_ ? std::nullopt : dealer_->next();
    ended_ = !dealt;
    if (!dealt) return nullptr;
    kept_.push_back({std::make_shared<const DealtStep>(std::move(*dealt)), reader_count_});
    on_dealt_(kept_.back().step);
  }
  Kept& kept = kept_[index - first_kept_];
  std::shared_ptr<const DealtStep> step = kept.step;
  --kept.readers_left;
  for (; !kept_.empty() && kept_.front().readers_left == 0; ++first_kept_) kept_.pop_front();
  return step;
}

}  // namespace shardsim::sim
