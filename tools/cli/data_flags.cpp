#include "tools/cli/data_flags.h"

#include <fmt/core.h>

#include <charconv>
#include <cmath>

#include "shardsim/core/error.h"

namespace shardsim::cli {
namespace {

std::optional<double> label_threshold_from(const Arguments& arguments) {
  const std::optional<std::string> text = arguments.text("--label-threshold");
  if (!text) return std::nullopt;
  double value = 0;
  const char* const end = text->data() + text->size();
  const std::from_chars_result read = std::from_chars(text->data(), end, value);
  if (read.ec != std::errc() || read.ptr != end || !std::isfinite(value)) {
    throw InputError(fmt::format("--label-threshold cannot be \"{}\"", *text),
                     "Give a number, such as 4 or 0.5.");
  }
  return value;
}

std::vector<std::string> columns_named_by(const Arguments& arguments, const char* flag) {
  std::vector<std::string> columns;
  for (const std::string& list : arguments.all(flag)) {
    for (std::string& name : comma_separated(list)) {
      if (name.empty()) {
        throw InputError(fmt::format("{} has an empty name", flag), "Name a column.");
      }
      columns.push_back(std::move(name));
    }
  }
  return columns;
}

}  // namespace

Flag data_files_flag() {
  return file_flag(FileRole::Data, {"FILE", "", "Data files, folders or globs; - is standard input",
                                    Occurs::AtLeastOnce});
}

std::vector<Flag> column_flags() {
  return {
      {"--label", "COLUMN", "The label, which is no feature"},
      {"--label-threshold", "X", "Labels from this value up are positive"},
      {"--dense", "COLUMN", "Holds values, not ids; repeatable, or with commas", Occurs::Repeated},
      {"--bag-separator", "TEXT", "What joins the ids in a cell, if the file cannot tell"},
      {"--text-column", "COLUMN", "Each of its cells is one id; repeatable, or with commas",
       Occurs::Repeated}};
}

sim::ColumnOptions column_options_from(const Arguments& arguments) {
  return {.label = arguments.text("--label").value_or(""),
          .label_threshold = label_threshold_from(arguments),
          .dense = columns_named_by(arguments, "--dense"),
          .bag_separator = arguments.text("--bag-separator").value_or(""),
          .text_columns = columns_named_by(arguments, "--text-column")};
}

}  // namespace shardsim::cli
