#include "shardsim/verify/step_feed.h"

#include <utility>

namespace shardsim::sim {

StepFeed::StepFeed(BatchLoader& loader, std::int64_t reader_count, Listener on_loaded)
    : loader_(&loader), reader_count_(reader_count), on_loaded_(std::move(on_loaded)) {}

std::shared_ptr<const StepInputs> StepFeed::take(std::int64_t index) {
  SHARDSIM_ASSERT(index >= first_kept_);
  while (index - first_kept_ >= count_of(kept_)) {
    std::optional<StepInputs> inputs = ended_ ? std::nullopt : loader_->next();
    ended_ = !inputs;
    if (!inputs) return nullptr;
    kept_.push_back({std::make_shared<const StepInputs>(std::move(*inputs)), reader_count_});
    on_loaded_(kept_.back().step);
  }
  Kept& kept = kept_[index - first_kept_];
  std::shared_ptr<const StepInputs> step = kept.step;
  --kept.readers_left;
  for (; !kept_.empty() && kept_.front().readers_left == 0; ++first_kept_) kept_.pop_front();
  return step;
}

}  // namespace shardsim::sim
