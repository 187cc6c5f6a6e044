// Proves that each rank consumed, in each step, the very batch and gradients that it was given. The
// judge adds that every phase of every loaded step was reported once, and nothing else was.
//
// It leaves out whether the batch loader read its file rightly. The same ids in other bags are a
// finding of shape-invariants, and narrowed ids of lossless-integers.
#include <fmt/core.h>

#include <algorithm>

#include "shardsim/checks/checks.h"

namespace shardsim::sim::checks {
namespace {

template <typename Value>
std::optional<std::string> list_difference(std::string_view what,
                                           const std::vector<Value>& observed,
                                           const std::vector<Value>& inputs) {
  if (observed.size() != inputs.size()) {
    return fmt::format("has {} entries in `{}`, but was dealt {}", observed.size(), what,
                       inputs.size());
  }
  const auto differing = std::ranges::mismatch(observed, inputs);
  if (differing.in1 == observed.end()) return std::nullopt;
  return fmt::format("has {}[{}] = {}, but was dealt {}", what, differing.in1 - observed.begin(),
                     *differing.in1, *differing.in2);
}

std::optional<std::string> structure_difference(const JaggedBatch& batch,
                                                const JaggedBatch& inputs) {
  if (auto found = list_difference("keys", batch.keys, inputs.keys)) return found;
  if (batch.stride != inputs.stride) {
    return fmt::format("has {} samples, but was dealt {}", batch.stride, inputs.stride);
  }
  if (auto found = list_difference("stride_per_key", batch.stride_per_key, inputs.stride_per_key)) {
    return found;
  }
  if (auto found = list_difference("lengths", batch.lengths, inputs.lengths)) return found;
  const std::vector<std::int64_t> none;
  const auto inverse = [&](const JaggedBatch& of, std::size_t key) -> const auto& {
    return key < of.inverse_indices.size() ? of.inverse_indices[key] : none;
  };
  for (std::size_t key = 0; key < inputs.keys.size(); ++key) {
    if (auto found =
            list_difference("inverse_indices", inverse(batch, key), inverse(inputs, key))) {
      return fmt::format("{}, for key {:?}", *found, inputs.keys[key]);
    }
  }
  return std::nullopt;
}

}  // namespace

void check_batch_identity(const RankStep& at, const BatchReceived& received,
                          CheckResults& results) {
  const JaggedBatch& batch = received.batch;
  const JaggedBatch& inputs = at.step.inputs->ranks[at.rank].features;
  const StepInfo& info = at.step.inputs->info;
  const auto fail = [&](Check check, const std::string& message) {
    results.fail(check, at.site(), fmt::format("the batch of rank {} {}", at.rank, message));
  };
  results.count(Check::ExactlyOnce, 1);
  results.count(Check::LosslessIntegers, count_of(inputs.values));
  if (received.info.training != info.training) {
    return fail(Check::ExactlyOnce, info.training ? "was dealt for training, but is evaluated"
                                                  : "was dealt for evaluation, but is trained on");
  }
  if (received.info.clock != info.clock) {
    return fail(Check::ExactlyOnce,
                fmt::format("has clock {}, but was dealt {}", received.info.clock, info.clock));
  }
  if (const auto found = structure_difference(batch, inputs)) {
    return fail(batch.values == inputs.values ? Check::ShapeInvariants : Check::ExactlyOnce,
                *found);
  }
  if (const auto found = list_difference("values", batch.values, inputs.values)) {
    // Equal lengths mean equally many values.
    const auto differing = std::ranges::mismatch(inputs.values, batch.values);
    if (check_narrowing(at.site(), *differing.in1, *differing.in2, results)) return;
    return fail(Check::ExactlyOnce, *found);
  }
  if (const auto found = list_difference("weights", batch.weights, inputs.weights)) {
    fail(
        batch.weights.size() == inputs.weights.size() ? Check::ExactlyOnce : Check::ShapeInvariants,
        *found);
  }
}

void check_gradient_identity(const RankStep& at, const GradientReceived& received,
                             CheckResults& results) {
  const std::vector<Vectors>& inputs = at.step.inputs->ranks[at.rank].gradients;
  for (std::int32_t lookup = 0; lookup < count_of(received.gradients); ++lookup) {
    const std::vector<float>& values = received.gradients[lookup].values;
    const auto wild = std::ranges::find_if(values, [](float x) { return !std::isfinite(x); });
    if (wild != values.end()) {
      results.fail(
          Check::ReferenceUpdate, at.site(lookup),
          fmt::format("rank {} has gradient[{}] = {}", at.rank, wild - values.begin(), *wild));
    } else if (lookup < count_of(inputs)) {
      if (const auto found = list_difference("gradient", values, inputs[lookup].values)) {
        results.fail(Check::ExactlyOnce, at.site(lookup),
                     fmt::format("rank {} {}", at.rank, *found));
      }
    }
  }
}

}  // namespace shardsim::sim::checks
