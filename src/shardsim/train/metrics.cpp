#include "shardsim/train/metrics.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "shardsim/comm/tensor_collectives.h"

namespace shardsim {
namespace {

// A float's bits ascend with its magnitude. Both zeros get one key.
std::int64_t ordered_key(float logit) {
  const std::int64_t magnitude = std::bit_cast<std::int32_t>(std::abs(logit));
  return (std::int64_t{1} << 31) + (logit < 0 ? -magnitude : magnitude);
}

}  // namespace

double log_loss(double logit, double label) {
  return std::max(logit, 0.0) - logit * label + std::log1p(std::exp(-std::abs(logit)));
}

MetricsAccumulator::MetricsAccumulator(std::int64_t most_bins) : most_bins_(most_bins) {
  SHARDSIM_ASSERT(most_bins > 0);
}

void MetricsAccumulator::add(std::span<const float> logits, std::span<const float> labels) {
  require_size("labels", count_of(labels), count_of(logits));
  for (std::size_t i = 0; i < logits.size(); ++i) {
    SHARDSIM_ASSERT(labels[i] == 0 || labels[i] == 1);
    loss_sum_ += log_loss(logits[i], labels[i]);
    const std::int64_t positives = labels[i] == 1 ? 1 : 0;
    bins_.push_back({ordered_key(logits[i]), 1 - positives, positives});
    if (count_of(bins_) / 2 > most_bins_) compact();
  }
}

void MetricsAccumulator::compact() {
  std::ranges::sort(bins_, {}, &Bin::key);
  for (;; ++dropped_bits_) {
    std::size_t kept = 0;
    for (const Bin bin : bins_) {
      if (kept > 0 && bins_[kept - 1].key >> dropped_bits_ == bin.key >> dropped_bits_) {
        bins_[kept - 1].negatives += bin.negatives;
        bins_[kept - 1].positives += bin.positives;
      } else {
        bins_[kept++] = bin;
      }
    }
    bins_.resize(kept);
    if (count_of(bins_) <= most_bins_) return;
  }
}

Metrics MetricsAccumulator::over_all_ranks(Stream& stream, Communicator& world) const {
  MetricsAccumulator own = *this;
  own.compact();
  std::vector<std::int64_t> message = {own.dropped_bits_, std::bit_cast<std::int64_t>(loss_sum_)};
  for (const Bin& bin : own.bins_) {
    message.insert(message.end(), {bin.key, bin.negatives, bin.positives});
  }
  MetricsAccumulator all(most_bins_);
  for (const auto& theirs : gather_from_all(stream, world, {"metrics"}, message)) {
    all.dropped_bits_ = std::max(all.dropped_bits_, theirs[0]);
    all.loss_sum_ += std::bit_cast<double>(theirs[1]);
    for (std::size_t i = 2; i < theirs.size(); i += 3) {
      all.bins_.push_back({theirs[i], theirs[i + 1], theirs[i + 2]});
    }
  }
  all.compact();
  return all.metrics();
}

Metrics MetricsAccumulator::metrics() const {
  Metrics result;
  double ordered_pairs = 0;
  double tied_pairs = 0;
  for (const Bin& bin : bins_) {
    const auto positives = static_cast<double>(bin.positives);
    ordered_pairs += positives * static_cast<double>(result.samples - result.positives);
    tied_pairs += positives * static_cast<double>(bin.negatives);
    result.samples += bin.negatives + bin.positives;
    result.positives += bin.positives;
  }
  if (result.samples == 0) return result;
  const auto samples = static_cast<double>(result.samples);
  const auto positives = static_cast<double>(result.positives);
  result.loss = loss_sum_ / samples;
  const double pairs = positives * (samples - positives);
  if (pairs == 0) return result;
  result.auc = (ordered_pairs + tied_pairs / 2) / pairs;
  result.auc_error_bound = dropped_bits_ == 0 ? 0 : tied_pairs / 2 / pairs;
  const double rate = positives / samples;
  result.normalized_entropy =
      *result.loss / -(rate * std::log(rate) + (1 - rate) * std::log1p(-rate));
  return result;
}

}  // namespace shardsim
