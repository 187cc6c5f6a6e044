#include "tools/analyze/analysis_notes.h"

#include <fmt/core.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "shardsim/core/error.h"
#include "shardsim/core/text.h"
#include "shardsim/os/json_field.h"
#include "shardsim/plan/arithmetic.h"

namespace shardsim::sim {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(FeatureSummary, name, column, kind, weights, id_count,
                                   shortest_bag, longest_bag, wrapped_count, holds_words,
                                   has_missing_words)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(DataSummary, file_count, encoding, format, header, row_count,
                                   features, label, dense, dense_are_counts, unused)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(ReadingNote, summary, warnings)

namespace {

// One kind may only add to the other, as "integers, joined by |" does for a share that had no bag
// of several ids.
bool are_read_alike(const FeatureSummary& a, const FeatureSummary& b,
                    const ColumnOptions& options) {
  return a.kind.starts_with(b.kind) || b.kind.starts_with(a.kind) ||
         std::ranges::any_of(options.text_columns, [&](const std::string& name) {
           return name == a.name || name == a.column;
         });
}

void add_feature_summary(const FeatureSummary& more, std::size_t worker,
                         const ColumnOptions& options, FeatureSummary& sum) {
  if (sum.id_count > 0 && more.id_count > 0 && !are_read_alike(more, sum, options)) {
    throw InputError(
        escape_controls(fmt::format("worker {} read {} as {}, but those before it as {}", worker,
                                    excerpt(sum.name), more.kind, sum.kind)),
        "Settle it with --bag-separator or --text-column, or leave the work undivided.");
  }
  // A share that has nothing but NA cannot tell that the others have words.
  if (more.holds_words != sum.holds_words &&
      (more.has_missing_words || (sum.has_missing_words && more.holds_words))) {
    throw InputError(escape_controls(fmt::format(
                         "worker {} takes NA and the like in {} for {}, unlike those before it",
                         worker, excerpt(sum.name), more.holds_words ? "ids" : "nulls")),
                     "Make them ids with --text-column, or leave the work undivided.");
  }
  if (sum.id_count == 0) sum.holds_words = more.holds_words;
  sum.has_missing_words = sum.has_missing_words || more.has_missing_words;
  if (more.id_count > 0 && (sum.id_count == 0 || more.kind.size() > sum.kind.size())) {
    sum.kind = more.kind;
  }
  sum.id_count = saturating_add(sum.id_count, more.id_count);
  sum.wrapped_count = saturating_add(sum.wrapped_count, more.wrapped_count);
  sum.shortest_bag = std::min(sum.shortest_bag, more.shortest_bag);
  sum.longest_bag = std::max(sum.longest_bag, more.longest_bag);
}

void add_reading_note(const ReadingNote& more, std::size_t worker, const ColumnOptions& options,
                      ReadingNote& sum) {
  require_size("features in a worker's note", count_of(more.summary.features),
               count_of(sum.summary.features));
  sum.summary.row_count = saturating_add(sum.summary.row_count, more.summary.row_count);
  for (std::size_t i = 0; i < more.summary.features.size(); ++i) {
    add_feature_summary(more.summary.features[i], worker, options, sum.summary.features[i]);
  }
}

}  // namespace

std::string write_reading_note(const ReadingNote& note) {
  return nlohmann::json(note).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

ReadingNote parse_reading_note(const std::string& text) {
  try {
    return io::parse_json_object(text).get<ReadingNote>();
  } catch (const std::exception& error) {
    throw InputError("a worker's note on its data is damaged: " + excerpt(error.what()),
                     "Run the workers again.");
  }
}

ReadingNote join_reading_notes(const std::vector<std::string>& texts,
                               const ColumnOptions& options) {
  ReadingNote sum;
  std::vector<std::string> warnings;
  for (std::size_t worker = 0; worker < texts.size(); ++worker) {
    if (texts[worker].empty()) continue;
    const ReadingNote note = parse_reading_note(texts[worker]);
    for (const std::string& warning : note.warnings) {
      if (std::ranges::count(warnings, warning) == 0) warnings.push_back(warning);
    }
    if (sum.summary.row_count == 0) {
      sum = note;
    } else if (note.summary.row_count > 0) {
      add_reading_note(note, worker, options, sum);
    }
  }
  sum.warnings = warnings;
  return sum;
}

}  // namespace shardsim::sim
