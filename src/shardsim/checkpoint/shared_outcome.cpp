#include "shardsim/checkpoint/shared_outcome.h"

#include <memory>
#include <utility>

#include "shardsim/checkpoint/checkpoint_types.h"
#include "shardsim/comm/tensor_collectives.h"
#include "shardsim/device/host_work.h"

namespace shardsim::io {
namespace {

constexpr char kInputMark = 'I';
constexpr char kEnvironmentMark = 'E';

/// Empty, or a mark followed by the error's texts.
std::string outcome_of(const std::function<void()>& action) {
  try {
    action();
    return {};
  } catch (const InputError& error) {
    return kInputMark + error.cause() + '\0' + error.remedy();
  } catch (const EnvironmentError& error) {
    return kEnvironmentMark + std::string(error.what());
  }
}

}  // namespace

void run_on_all_ranks(Stream& stream, Communicator& world, const char* label,
                      std::vector<Region> writes, std::function<void()> action) {
  const auto outcome = std::make_shared<std::string>();
  enqueue_on_host(
      stream, {.label = label, .writes = std::move(writes)},
      [outcome, action = std::move(action)](HostAccess&) { *outcome = outcome_of(action); });
  stream.synchronize();
  const std::vector<char> own(outcome->begin(), outcome->end());
  for (const std::vector<char>& theirs : gather_from_all(stream, world, {label}, own)) {
    if (theirs.empty()) continue;
    const std::string text(theirs.begin() + 1, theirs.end());
    if (theirs.front() == kEnvironmentMark) throw EnvironmentError(text);
    const std::size_t split = text.find('\0');
    throw CheckpointError(text.substr(0, split), text.substr(split + 1));
  }
}

std::vector<std::string> gather_on_first(Stream& stream, Communicator& world, const char* label,
                                         const std::string& text) {
  const std::vector<std::int64_t> sizes = download(
      stream,
      all_gather(stream, world, {label}, upload(stream, std::vector{count_of(text)}, label)));
  Splits splits;
  add_segment(splits.send, 0, -1, count_of(text));
  for (Rank peer = 0; world.rank() == 0 && peer < world.size(); ++peer) {
    add_segment(splits.receive, peer, -1, sizes[peer]);
  }
  const Tensor<char> sent = upload(stream, std::vector<char>(text.begin(), text.end()), label);
  const std::vector<char> joined =
      download(stream, all_to_all(stream, world, {label}, sent, splits));
  std::vector<std::string> texts;
  auto next = joined.begin();
  for (Rank peer = 0; world.rank() == 0 && peer < world.size(); next += sizes[peer++]) {
    texts.emplace_back(next, next + sizes[peer]);
  }
  return texts;
}

}  // namespace shardsim::io
