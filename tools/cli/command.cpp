#include "tools/cli/command.h"

#include <fmt/core.h>

#include <algorithm>
#include <charconv>

#include "shardsim/core/error.h"
#include "shardsim/scenario/suggest.h"

namespace shardsim::cli {

ExitStatus exit_status_of(sim::Judgement judgement) {
  if (judgement == sim::Judgement::Pass) return ExitStatus::Held;
  return judgement == sim::Judgement::Fail ? ExitStatus::CheckFailed : ExitStatus::Lacking;
}

Flag file_flag(FileRole role, Flag flag) {
  flag.role = role;
  if (role == FileRole::SavedCheckpoint) flag.replaces = {"manifest.json", "shardsim-save"};
  return flag;
}

void Arguments::add(const std::string& flag, std::string value) {
  values_[flag].push_back(std::move(value));
}

bool Arguments::has(std::string_view flag) const { return values_.contains(flag); }

std::vector<std::string> Arguments::all(std::string_view flag) const {
  const auto found = values_.find(flag);
  return found == values_.end() ? std::vector<std::string>() : found->second;
}

std::optional<std::string> Arguments::text(std::string_view flag) const {
  if (!has(flag)) return std::nullopt;
  return all(flag).back();
}

std::optional<std::uint64_t> Arguments::number(std::string_view flag, std::uint64_t least,
                                               std::uint64_t most) const {
  const std::optional<std::string> value = text(flag);
  if (!value) return std::nullopt;
  return parse_number(flag, *value, least, most);
}

std::uint64_t parse_number(std::string_view flag, std::string_view text, std::uint64_t least,
                           std::uint64_t most) {
  std::uint64_t value = 0;
  const char* const end = text.data() + text.size();
  const std::from_chars_result read = std::from_chars(text.data(), end, value);
  if (read.ec != std::errc() || read.ptr != end || value < least || value > most) {
    throw InputError(fmt::format("{} cannot be \"{}\"", flag, text),
                     fmt::format("Give a whole number from {} to {}.", least, most));
  }
  return value;
}

std::vector<std::string> comma_separated(std::string_view text) {
  std::vector<std::string> parts(1);
  for (const char c : text) {
    if (c == ',') {
      parts.emplace_back();
    } else {
      parts.back() += c;
    }
  }
  return parts;
}

void require_choice(std::string_view noun, const std::string& value,
                    const std::vector<std::string>& choices) {
  if (std::ranges::find(choices, value) != choices.end()) return;
  throw InputError(fmt::format("unknown {} \"{}\"", noun, value),
                   sim::suggest_name(value, std::span<const std::string>(choices)));
}

}  // namespace shardsim::cli
