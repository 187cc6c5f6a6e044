#include "shardsim/report/data_summary.h"

#include <fmt/core.h>

#include <algorithm>

#include "shardsim/core/text.h"
#include "shardsim/report/document.h"

namespace shardsim::sim {
namespace {

constexpr std::size_t kMostColumnsNamed = 8;
constexpr std::size_t kMostFeatureGroups = 6;

const char* layout_name(FileFormat format) {
  if (format == FileFormat::Criteo) return "criteo";
  return format == FileFormat::MovieLens ? "movielens" : "columns";
}

std::string some_columns(const std::vector<std::string>& names) {
  if (names.size() <= kMostColumnsNamed) return joined(names, ", ");
  return fmt::format("{}, ..., {} ({} in all)", joined(std::span(names).first(3), ", "),
                     names.back(), with_commas(count_of(names)));
}

FeatureSummary feature_in(const Json& json) {
  FeatureSummary feature;
  json.at("name").get_to(feature.name);
  json.at("kind").get_to(feature.kind);
  feature.weights = text_or_empty(json.at("weights"));
  json.at("ids").get_to(feature.id_count);
  json.at("shortest_bag").get_to(feature.shortest_bag);
  json.at("longest_bag").get_to(feature.longest_bag);
  json.at("wrapped_ids").get_to(feature.wrapped_count);
  return feature;
}

/// Features that were read alike, which share a line.
struct FeatureGroup {
  std::vector<std::string> names;
  FeatureSummary sum;
};

std::vector<FeatureGroup> groups_of(const std::vector<FeatureSummary>& features) {
  std::vector<FeatureGroup> groups;
  for (const FeatureSummary& feature : features) {
    const auto group = std::ranges::find_if(groups, [&](const FeatureGroup& other) {
      return other.sum.kind == feature.kind &&
             other.sum.weights.empty() == feature.weights.empty() &&
             (other.sum.longest_bag > 1) == (feature.longest_bag > 1);
    });
    if (group == groups.end()) {
      groups.push_back({{feature.name}, feature});
      continue;
    }
    group->names.push_back(feature.name);
    group->sum.shortest_bag = std::min(group->sum.shortest_bag, feature.shortest_bag);
    group->sum.longest_bag = std::max(group->sum.longest_bag, feature.longest_bag);
    if (!feature.weights.empty()) group->sum.weights += ", " + feature.weights;
  }
  return groups;
}

std::string group_text(const FeatureGroup& group) {
  const FeatureSummary& sum = group.sum;
  std::string text = fmt::format("{}: {}; ", some_columns(group.names), sum.kind);
  text += sum.shortest_bag == sum.longest_bag
              ? counted(sum.longest_bag, "id") + " a sample"
              : fmt::format("{} to {} ids a sample", sum.shortest_bag, sum.longest_bag);
  if (sum.weights.empty()) return text;
  return text + (group.names.size() > 3 ? "; weighted" : "; weights from " + sum.weights);
}

std::string wrapped_text(std::vector<FeatureSummary> features) {
  std::erase_if(features, [](const FeatureSummary& feature) { return feature.wrapped_count == 0; });
  if (features.empty()) return "";
  std::vector<std::string> names;
  std::vector<std::string> each;
  std::int64_t wrapped_count = 0;
  std::int64_t id_count = 0;
  for (const FeatureSummary& feature : features) {
    names.push_back(feature.name);
    each.push_back(fmt::format("{} of {} ids of {}", with_commas(feature.wrapped_count),
                               with_commas(feature.id_count), feature.name));
    wrapped_count += feature.wrapped_count;
    id_count += feature.id_count;
  }
  if (features.size() > 3) {
    each = {fmt::format("{} of {} ids of {}", with_commas(wrapped_count), with_commas(id_count),
                        some_columns(names))};
  }
  return joined(each, "; ") + ", modulo the table's rows";
}

}  // namespace

void add_data_summary(Page& page, const Json& data) {
  if (data.is_null()) return;
  const auto add = [&](const char* title, const std::string& text, Tone tone = Tone::Plain) {
    if (!text.empty()) page.paragraph({fmt::format("{:<10}", title), Tone::Quiet}, {text, tone}, 2);
  };
  const auto columns = [&](const char* key) {
    return some_columns(data.at(key).get<std::vector<std::string>>());
  };
  const char* layout = data.at("layout") == "criteo"      ? ", in Criteo's layout"
                       : data.at("layout") == "movielens" ? ", in MovieLens's layout"
                                                          : "";
  const auto rows = data.at("rows").get<std::int64_t>();
  page.heading(
      "Data", fmt::format("{} {} read from {}: {}{}", with_commas(rows), rows == 1 ? "row" : "rows",
                          counted(data.at("files").get<std::int64_t>(), "file"),
                          text_or_empty(data.at("encoding")), layout));
  add("header", data.at("header").empty() ? "none" : columns("header"));
  std::vector<FeatureSummary> features;
  for (const Json& feature : data.at("features")) features.push_back(feature_in(feature));
  const std::vector<FeatureGroup> groups = groups_of(features);
  std::int64_t left_count = count_of(features);
  for (std::size_t i = 0; i < std::min(groups.size(), kMostFeatureGroups); ++i) {
    add(i == 0 ? "features" : "", group_text(groups[i]));
    left_count -= count_of(groups[i].names);
  }
  if (left_count > 0) add("", fmt::format("and {} more, which --json lists", left_count));
  add("wrapped", wrapped_text(features), Tone::Caution);
  add("label", text_or_empty(data.at("label")));
  const bool are_counts = data.at("dense_are_counts") == true && !data.at("dense").empty();
  add("dense", columns("dense") + (are_counts ? ", as log(1 + x)" : ""));
  add("not used", columns("unused"));
}

Json data_summary_json(const DataSummary& summary) {
  const auto feature_json = [](const FeatureSummary& feature) -> Json {
    return {{"name", feature.name},
            {"column", feature.column},
            {"kind", feature.kind},
            {"weights", text_or_null(feature.weights)},
            {"ids", feature.id_count},
            {"shortest_bag", feature.shortest_bag},
            {"longest_bag", feature.longest_bag},
            {"wrapped_ids", feature.wrapped_count}};
  };
  return {{"files", summary.file_count},
          {"encoding", summary.encoding},
          {"layout", layout_name(summary.format)},
          {"header", summary.header},
          {"rows", summary.row_count},
          {"features", array_of(summary.features, feature_json)},
          {"label", text_or_null(summary.label)},
          {"dense", summary.dense},
          {"dense_are_counts", summary.dense_are_counts},
          {"unused", summary.unused}};
}

}  // namespace shardsim::sim
