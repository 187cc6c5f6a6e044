#include "shardsim/data/analyzer/part_manifest.h"

#include <fmt/core.h>

#include <limits>
#include <map>
#include <nlohmann/json.hpp>

#include "shardsim/core/error.h"
#include "shardsim/core/text.h"
#include "shardsim/data/analyzer/measures.h"
#include "shardsim/os/format_error.h"
#include "shardsim/os/json_field.h"

namespace shardsim::analysis {
namespace {

constexpr std::int64_t kPartFormat = 1;
constexpr std::uint64_t kMostWorkers = std::numeric_limits<std::int32_t>::max();

/// What the workers and the merge must agree on, by the words for it in a message.
std::vector<std::pair<const char*, std::string>> settings_of(const Job& job) {
  std::string metrics;
  for (const std::string_view name : kMetricNames) {
    if (job.wants(metric_named(name))) metrics.append(metrics.empty() ? "" : ",").append(name);
  }
  return {{"metrics", metrics},
          {"features", listed_features(job)},
          {"num_embeddings", std::to_string(job.num_embeddings)}};
}

std::string data_of(const Job& job) {
  return fmt::format("{} {} with digest {:016x}", job.samples->size(), unit_of(job),
                     job.samples->digest());
}

void require_same_job(const Job& job, std::int32_t id, const io::JsonField& manifest) {
  for (const auto& [key, ours] : settings_of(job)) {
    const std::string theirs = manifest[key].text();
    if (theirs == ours) continue;
    refuse_part(job, id, fmt::format("was made with {} {}, not {}", key, theirs, ours));
  }
  const std::string data = manifest["data"].text();
  if (data == data_of(job)) return;
  refuse_part(job, id,
              fmt::format("is stale or of other data: it is from {}, and the data is now {}", data,
                          data_of(job)));
}

PartManifest parse_part(const Job& job, std::int32_t id, const io::JsonField& manifest) {
  const std::int64_t format = manifest["format"].count();
  io::refuse_newer_format(format, kPartFormat,
                          {escape_controls(job.workspace.path_of(part_stem(id) + ".json"))});
  io::require_format(format == kPartFormat, "its format is unknown");
  require_same_job(job, id, manifest);
  const std::int64_t count = manifest["num_workers"].count();
  const std::int64_t own_id = manifest["worker_id"].count();
  io::require_format(own_id < count && static_cast<std::uint64_t>(count) <= kMostWorkers,
                     "its worker is out of range");
  if (own_id != id) refuse_part(job, id, fmt::format("is a copy of worker {}'s", own_id));
  PartManifest part{.worker = {id, static_cast<std::int32_t>(count)},
                    .share = {manifest["first_sample"].count(), manifest["end_sample"].count()},
                    .note = manifest["note"].is_given() ? manifest["note"].text() : "",
                    .id_counts = manifest["id_counts"].counts(),
                    .longest_bags = manifest["longest_bags"].counts(),
                    .checksum = manifest["checksum"].unsigned_integer()};
  part.sample_count = part.share.size();
  if (job.samples->is_split_by_file()) {
    part.share = {manifest["first_file"].count(), manifest["end_file"].count()};
    part.share_digest = manifest["files_digest"].unsigned_integer();
  }
  const std::size_t feature_count = job.samples->feature_names().size();
  io::require_format(
      part.id_counts.size() == feature_count && part.longest_bags.size() == feature_count,
      "it does not list every feature");
  return part;
}

std::optional<PartManifest> read_part(const Job& job, std::int32_t id) {
  constexpr std::int64_t kMostBytes = std::int64_t{64} << 20;
  const auto file = job.workspace.files->open(job.workspace.path_of(part_stem(id) + ".json"));
  if (!file) return std::nullopt;
  try {
    io::require_format(file->size() <= kMostBytes, "its manifest is far too long");
    std::string text(file->size(), '\0');
    io::require_format(file->read(0, text), "its manifest is cut short");
    return parse_part(job, id, io::JsonField(io::parse_json_object(text)));
  } catch (const io::FormatError& error) {
    refuse_part(job, id, std::string("is damaged: ") + error.what());
  }
}

/// The workers that have a manifest, in order.
std::map<std::int32_t, PartManifest> read_listed_parts(const Job& job, std::int64_t end_id) {
  const std::string folder = job.workspace.path_of("parts");
  std::vector<std::string> names;
  try {
    names = job.workspace.files->list(folder);
  } catch (const InputError& error) {
    throw InputError("there are no parts to merge: " + error.cause(),
                     "Run every worker first, with --num-workers, --worker-id and the same --out.");
  }
  std::map<std::int32_t, PartManifest> parts;
  for (const std::string& name : names) {
    if (!name.starts_with("worker") || !name.ends_with(".json")) continue;
    const auto id = parse_id(name.substr(6, name.size() - 11));
    if (!id || *id < 0 || *id >= end_id) continue;
    const auto part = read_part(job, static_cast<std::int32_t>(*id));
    if (part) parts[part->worker.id] = *part;
  }
  return parts;
}

void require_every_part(const Job& job, const std::map<std::int32_t, PartManifest>& parts,
                        std::int32_t count) {
  constexpr std::int64_t kMostNamed = 10;
  const std::int64_t missing_count = count - count_of(parts);
  if (missing_count == 0) return;
  std::string ids;
  for (std::int32_t id = 0, named = 0; id < count && named < kMostNamed; ++id) {
    if (!parts.contains(id)) ids += fmt::format("{}{}", named++ == 0 ? "" : ", ", id);
  }
  throw InputError(
      fmt::format("{} of {} parts {} missing: worker {}{}", missing_count, count,
                  missing_count == 1 ? "is" : "are", ids,
                  missing_count > kMostNamed ? ", ..." : ""),
      fmt::format("Wait for them, or run each with --num-workers {} and its --worker-id.", count),
      {escape_controls(job.workspace.path_of("parts"))});
}

}  // namespace

std::string part_stem(std::int32_t worker_id) { return fmt::format("parts/worker{}", worker_id); }

std::uint64_t digest_of_files_read(const Job& job, Range share) {
  return job.samples->digest_of(job.wants(Metric::IdRarity) ? Range{0, job.samples->size()}
                                                            : share);
}

std::string part_manifest_text(const Job& job, const PartManifest& part) {
  nlohmann::json manifest = {{"format", kPartFormat},
                             {"data", data_of(job)},
                             {"worker_id", part.worker.id},
                             {"num_workers", part.worker.count},
                             {"first_sample", part.share.begin},
                             {"end_sample", part.share.end},
                             {"id_counts", part.id_counts},
                             {"longest_bags", part.longest_bags},
                             {"checksum", part.checksum}};
  if (job.samples->is_split_by_file()) {
    // The worker does not know how many samples come before its files.
    manifest.update({{"first_sample", 0},
                     {"end_sample", part.sample_count},
                     {"first_file", part.share.begin},
                     {"end_file", part.share.end},
                     {"files_digest", part.share_digest}});
  }
  if (!part.note.empty()) manifest["note"] = part.note;
  for (const auto& [key, value] : settings_of(job)) manifest[key] = value;
  return manifest.dump() + "\n";
}

std::vector<PartManifest> read_part_manifests(const Job& job,
                                              std::optional<std::int32_t> worker_count) {
  const auto parts = read_listed_parts(job, worker_count.value_or(kMostWorkers));
  const std::int32_t count =
      worker_count.value_or(parts.empty() ? 1 : parts.begin()->second.worker.count);
  for (const auto& [id, part] : parts) {
    if (part.worker.count == count) continue;
    throw InputError(
        fmt::format("the part of worker {} is one of {}, not of {}", id, part.worker.count, count),
        "Run that worker again, or pass over the leftovers of a larger run with --num-workers.",
        {escape_controls(job.workspace.path_of(part_stem(id) + ".json"))});
  }
  require_every_part(job, parts, count);
  std::vector<PartManifest> ordered;
  std::int64_t end = 0;
  for (const auto& [id, part] : parts) {
    const Range share = part.share;
    const std::int64_t size = job.samples->size();
    if (share.begin != end || share.size() < 0 || share.end > size ||
        (id == count - 1 && share.end != size)) {
      refuse_part(job, id,
                  fmt::format("has {} [{}, {}) of {}, but the parts before it end at {}",
                              unit_of(job), share.begin, share.end, size, end));
    }
    if (part.share_digest != digest_of_files_read(job, share)) {
      refuse_part(job, id, "is stale: a file has changed since the worker read it");
    }
    end = share.end;
    ordered.push_back(part);
  }
  return ordered;
}

void refuse_part(const Job& job, std::int32_t worker_id, const std::string& cause) {
  throw InputError(
      escape_controls(fmt::format("the part of worker {} {}", worker_id, cause)),
      "Run that worker again. The workers and the merge need the same files and the same flags.",
      {escape_controls(job.workspace.path_of(part_stem(worker_id) + ".json"))});
}

}  // namespace shardsim::analysis
