#include "shardsim/report/html/html_report.h"

#include "shardsim/report/data_summary.h"
#include "shardsim/report/terminal.h"

namespace shardsim::sim::html {
namespace {

// These keep a page to a few megabytes.
constexpr std::size_t kMostFindingsWithCapture = 500;
constexpr std::size_t kMostFindingsWithShards = 15;
constexpr std::size_t kMostFindingsUndrawn = 4;
constexpr std::size_t kMostOutputBytes = 8192;

Json first_of(const Json& list, std::size_t most) {
  if (list.size() <= most) return list;
  return Json::array_t(list.begin(), list.begin() + static_cast<std::ptrdiff_t>(most));
}

}  // namespace

std::string page_of(Json document, Json extras, const Page& plain) {
  Page data(Style{});
  add_data_summary(data, document.value("data", Json()));
  extras["data_summary"] = data.text();
  document["page"] = std::move(extras);

  // With no "<" in them, neither the data nor the text can close its element or open another.
  std::string content = R"(<pre id="plain">)";
  for (const char c : plain.text()) {
    content += c == '<' ? "&lt;" : c == '&' ? "&amp;" : std::string_view(&c, 1);
  }
  content += "</pre>\n<script type=\"application/json\" id=\"data\">";
  for (const char c : json_line(document))
    content += c == '<' ? "\\u003c" : std::string_view(&c, 1);
  content += "</script>";
  constexpr std::string_view kPlace = "<!--content-->";
  std::string page(page_template());
  return page.replace(page.find(kPlace), kPlace.size(), content);
}

Json drawn_run(const Json& run, Json drawing, std::string_view program) {
  const std::size_t most = drawing.contains("remark")   ? kMostFindingsWithCapture
                           : drawing.contains("tables") ? kMostFindingsWithShards
                                                        : kMostFindingsUndrawn;
  Json shown;
  for (const auto& [key, value] : run.items()) {
    // The drawing has the tables in a smaller form.
    if (key == "tables" || key == "activity" || key == "outputs") continue;
    const bool is_cut = key == "findings" || key == "warnings" || key == "unchecked";
    shown[key] = is_cut ? first_of(value, most) : value;
  }
  if (const std::string output = run.value("output", ""); output.size() > kMostOutputBytes) {
    shown["output"] = output.substr(output.size() - kMostOutputBytes);
  }
  if (drawing.contains("places")) drawing["places"] = first_of(drawing["places"], most);
  drawing["finding_count"] = run.at("findings").size();
  drawing["replay"] = replay_command(run, program);
  shown["drawing"] = std::move(drawing);
  return shown;
}

std::string run_page(const RunDocument& document, std::vector<Json> drawings,
                     std::string_view program) {
  Page plain(Style{});
  add_run_report(plain, document, program);
  const Json& runs = document.json.at("runs");
  Json shown;
  for (const auto& [key, value] : document.json.items()) {
    if (key != "runs") shown[key] = value;
  }
  for (std::size_t i = 0; i < runs.size(); ++i) {
    shown["runs"].push_back(drawn_run(runs[i], std::move(drawings.at(i)), program));
  }
  return page_of(std::move(shown),
                 {{"command", "run"},
                  {"subject", document.json.at("scenario")},
                  {"seed", runs.front().at("seed").dump()},
                  {"implementation", describe_implementation(runs.front())},
                  {"seconds", document.seconds}},
                 plain);
}

}  // namespace shardsim::sim::html
