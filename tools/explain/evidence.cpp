#include "tools/explain/evidence.h"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "shardsim/comm/matching.h"
#include "shardsim/core/text.h"

namespace shardsim::explain {
namespace {

/// Keeps a name from a dump or a log to a fraction of a line.
constexpr std::size_t kMostNameBytes = 120;

bool has(std::string_view text, std::string_view part) { return text.find(part) != text.npos; }

enum class Owner : std::uint8_t { User, Package, Platform };

Owner owner_of(std::string_view file) {
  if (!file.ends_with(".py") || has(file, "/torch/") || has(file, "/torchrec/")) {
    return Owner::Platform;
  }
  if (has(file, "-packages/")) return Owner::Package;
  return has(file, "/lib/python") || has(file, "/lib64/python") ? Owner::Platform : Owner::User;
}

std::string text_of(const Frame& frame) {
  const std::size_t cut = frame.file.size() - std::min(frame.file.size(), kMostNameBytes);
  return fmt::format("{}{}:{} in {}", cut > 0 ? "…" : "", printable(frame.file.substr(cut)),
                     frame.line, printable(frame.function.substr(0, kMostNameBytes)));
}

}  // namespace

const Entry* Track::find(std::int64_t number) const {
  const auto found = std::ranges::lower_bound(entries, number, {}, &Entry::number);
  return found != entries.end() && found->number == number ? &*found : nullptr;
}

const Call* Evidence::shared(Call call) {
  call.name = printable(call.name.substr(0, kMostNameBytes));
  std::string key = call.name;
  for (const sim::runtime::CallPart& part : call.parts) {
    key += '\n' + part.dtype;
    if (part.common)
      fmt::format_to(std::back_inserter(key), "[{}]", fmt::join(part.common->shape, ","));
  }
  return &calls_.try_emplace(std::move(key), std::move(call)).first->second;
}

const SourcePlace* Evidence::place_of(std::span<const Frame> frames) {
  // The outermost frame of the longest stack, since a thread's or a cut one ends elsewhere.
  if (frames.size() > deepest_stack_) {
    for (const Frame& frame : frames) {
      spawns |= frame.file.ends_with("multiprocessing/spawn.py");
      if (owner_of(frame.file) != Owner::User) continue;
      script = frame.file;
      deepest_stack_ = frames.size();
    }
  }
  // A program that is itself installed has no other frames than a package's.
  for (const Owner owner : {Owner::User, Owner::Package}) {
    const auto is_own = [&](const Frame& frame) { return owner_of(frame.file) == owner; };
    const auto inner = std::ranges::find_if(frames, is_own);
    if (inner == frames.end()) continue;
    // Many programs make all their calls through one helper.
    const auto caller = std::find_if(inner + 1, frames.end(), is_own);
    std::string text = text_of(*inner);
    if (caller != frames.end()) text += ", from " + text_of(*caller);
    const auto [known, is_new] = places_.try_emplace(text);
    if (is_new) {
      known->second = {-1, std::string(inner->file), inner->line, std::string(inner->function),
                       text};
    }
    return &known->second;
  }
  return nullptr;
}

Group& Evidence::group(bool is_gloo, bool is_default, const std::string& name,
                       std::vector<Rank> listed) {
  // The parts of a split group can share a name.
  const std::string key = is_default ? "" : fmt::format("{:?} {}", name, fmt::join(listed, ","));
  Group& group = groups[(is_gloo ? "gloo " : "device ") + key];
  if (group.title.empty()) {
    group = {.name = name, .is_gloo = is_gloo, .is_default = is_default};
    std::vector<Rank> sorted = listed;
    std::ranges::sort(sorted);
    group.title = is_default     ? "the default group"
                  : name.empty() ? "an unnamed group"
                                 : "group " + excerpt(name);
    if (!is_default && !sorted.empty()) group.title += " (" + describe_ranks(sorted) + ")";
  }
  if (!listed.empty()) {
    least_world_size = std::max(least_world_size, std::ranges::max(listed) + 1);
    is_world_certain |= is_default;
    group.listed = std::move(listed);
  }
  return group;
}

RankEvidence& Evidence::rank(Rank rank) {
  least_world_size = std::max(least_world_size, rank + 1);
  return ranks[rank];
}

void Evidence::note_gap(const std::string& kind, std::string message) {
  if (std::ranges::count(gaps, kind, &sim::Unchecked::kind) == 0) {
    gaps.push_back({kind, std::move(message)});
  }
}

std::vector<Rank> Evidence::members_of(const Group& group) const {
  if (group.is_default || (group.is_gloo && group.least_size == least_world_size)) {
    std::vector<Rank> all(least_world_size);
    std::iota(all.begin(), all.end(), 0);
    return all;
  }
  std::set<Rank> members(group.listed.begin(), group.listed.end());
  for (const auto& track : group.tracks) members.insert(track.first);
  return {members.begin(), members.end()};
}

bool Evidence::knows_members_of(const Group& group) const {
  const std::int64_t count = count_of(members_of(group));
  return !group.listed.empty() || group.least_size == count ||
         (is_world_certain && count == least_world_size);
}

sim::runtime::CallPart part_of(std::string_view c10_dtype,
                               std::optional<std::vector<std::int64_t>> shape) {
  static const std::map<std::string_view, std::string_view> torch_names = {
      {"Float", "float32"}, {"Double", "float64"}, {"Half", "float16"}, {"Long", "int64"},
      {"Int", "int32"},     {"Short", "int16"},    {"Char", "int8"},    {"Byte", "uint8"}};
  const auto known = torch_names.find(c10_dtype);
  sim::runtime::CallPart part{.dtype =
                                  known != torch_names.end()
                                      ? std::string(known->second)
                                      : printable(lower_case(c10_dtype.substr(0, kMostNameBytes)))};
  if (shape) part.common = sim::runtime::Piece{std::move(*shape)};
  return part;
}

std::optional<Rank> peer_of(const Transfer& transfer, const Group& group) {
  if (transfer.peer < count_of(group.listed)) return group.listed[transfer.peer];
  return group.is_default && group.listed.empty() ? std::optional(transfer.peer) : std::nullopt;
}

std::string describe(const Transfer& transfer) {
  const std::string text = transfer.entry.call->describe();
  return text.substr(0, text.rfind(transfer.entry.call->name == "send" ? " to " : " from "));
}

bool has_root(const Call& call) {
  return has(call.name, "broadcast") || call.name.starts_with("gather") || call.name == "scatter" ||
         call.name == "reduce" || call.name == "_reduce_oop";
}

std::string describe(const Entry& entry, const Group& group) {
  return fmt::format("{}call {} of {}", entry.call != nullptr ? entry.call->describe() + ", " : "",
                     entry.number, group.title);
}

SourcePlace place_on(Rank rank, const SourcePlace* place) {
  SourcePlace own = place != nullptr ? *place : SourcePlace{};
  own.rank = rank;
  return own;
}

}  // namespace shardsim::explain
