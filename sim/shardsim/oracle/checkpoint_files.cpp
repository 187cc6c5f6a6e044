// The checkpoint format, read straight from the manual with none of the library's code.
#include <cstring>
#include <nlohmann/json.hpp>
#include <stdexcept>

#include "shardsim/core/error.h"
#include "shardsim/core/half.h"
#include "shardsim/core/lookup.h"
#include "shardsim/oracle/checkpoint.h"

namespace shardsim::sim::oracle {
namespace {

using nlohmann::json;

void expect_of_file(bool holds, const std::string& what) {
  if (!holds) throw std::out_of_range(what);
}

class PlainFile {
 public:
  PlainFile(FileSystem& files, const std::string& path) : file_(files.open(path)) {
    expect_of_file(file_ != nullptr, "a file is missing");
  }

  template <typename T>
  std::vector<T> read(std::int64_t offset, std::int64_t count) {
    expect_of_file(count >= 0 && count <= file_->size(), "a tensor is larger than its file");
    std::vector<T> values(count);
    expect_of_file(file_->read(offset, {reinterpret_cast<char*>(values.data()), count * sizeof(T)}),
                   "a file ends early");
    return values;
  }

  json read_json() { return json::parse(read<char>(0, file_->size())); }

 private:
  std::unique_ptr<FileReader> file_;
};

class TensorFile {
 public:
  TensorFile(FileSystem& files, const std::string& path)
      : file_(files, path),
        data_offset_(8 + file_.read<std::int64_t>(0, 1).front()),
        header_(json::parse(file_.read<char>(8, data_offset_ - 8))) {}

  [[nodiscard]] bool has(const std::string& key) const { return header_.contains(key); }

  std::vector<std::int64_t> integers(const std::string& key) {
    return file_.read<std::int64_t>(offset_of(key), header_.at(key).at("shape").at(0));
  }

  /// Appends the `index`-th run of `width` elements.
  void append_floats(const std::string& key, std::int64_t index, std::int64_t width,
                     std::vector<float>& values) {
    if (width == 0) return;
    if (header_.at(key).at("dtype") == "F16") {
      for (const auto half : file_.read<std::uint16_t>(offset_of(key) + 2 * index * width, width)) {
        values.push_back(from_fp16(half));
      }
    } else {
      const auto floats = file_.read<float>(offset_of(key) + 4 * index * width, width);
      values.insert(values.end(), floats.begin(), floats.end());
    }
  }

 private:
  [[nodiscard]] std::int64_t offset_of(const std::string& key) const {
    return data_offset_ + header_.at(key).at("data_offsets").at(0).get<std::int64_t>();
  }

  PlainFile file_;
  std::int64_t data_offset_;
  json header_;
};

std::vector<Range> ranges_between(const json& offsets) {
  std::vector<Range> ranges;
  for (std::size_t i = 1; i < offsets.size(); ++i) ranges.push_back({offsets[i - 1], offsets[i]});
  return ranges;
}

class TableReading {
 public:
  TableReading(const EmbeddingsConfig& config, const TableConfig& table)
      : table_(table),
        initial_(config, table),
        module_(std::string(table.feature_processor ? "_embedding_bag_collection." : "") +
                (table.pooling == Pooling::None ? "embeddings." : "embedding_bags.") + table.name),
        optimizer_("state." + module_ + ".weight." + table.name) {}

  SavedTable read(FileSystem& files, const std::string& directory, const json& entry) {
    saved_ = {.row_shards = ranges_between(entry.at("row_offsets")),
              .column_blocks = ranges_between(entry.at("column_offsets")),
              .slot_counts = entry.at("slot_counts")};
    std::size_t place = 0;
    for (const char* key :
         {"input_hash_size", "total_num_buckets", "max_probe", "percent_reserved_slots"}) {
      saved_.addressing[place++] = std::stoll(entry.at("addressing").value(key, "0"));
    }
    const json& names = entry.at("files");
    for (std::size_t next = 0; next < names.size();) {
      saved_.replicas.emplace_back();
      for (const Range columns : saved_.column_blocks) {
        saved_.replicas.back().emplace_back();
        for (const Range rows : saved_.row_shards) {
          TensorFile file(files, directory + "/" + names.at(next++).get<std::string>());
          read_rows(file, rows, columns);
          if (columns.begin == 0) read_counters(file, rows);
        }
      }
    }
    return std::move(saved_);
  }

 private:
  void read_rows(TensorFile& file, Range rows, Range columns) {
    const RowShape shape = row_shape(table_.optimizer.type, columns.size());
    const bool sparse = file.has(module_ + ".rows");
    const auto listed = sparse ? file.integers(module_ + ".rows") : std::vector<std::int64_t>();
    std::vector<float> first(shape.size());
    for (std::int64_t i = 0; i < (sparse ? count_of(listed) : rows.size()); ++i) {
      const std::int64_t row = sparse ? listed[i] : rows.begin + i;
      expect_of_file(rows.contains(row), "a row is outside its shard");
      std::vector<float> values;
      file.append_floats(module_ + ".weight", i, shape.weights, values);
      file.append_floats(optimizer_ + ".momentum1", i, shape.momentum1, values);
      file.append_floats(optimizer_ + ".exp_avg_sq", i, shape.exp_avg_sq, values);
      initial_.fill(row, columns.begin, std::span(first).first(shape.weights));
      if (std::memcmp(values.data(), first.data(), first.size() * sizeof(float)) == 0) continue;
      saved_.replicas.back().back()[row] = std::move(values);
    }
  }

  void read_counters(TensorFile& file, Range rows) {
    saved_.training_steps = read_number(file, optimizer_ + ".iter");
    if (table_.managed_collision) return read_collision(file, rows);
    for (const std::int64_t row : file.integers(module_ + ".unsynced")) {
      expect_of_file(rows.contains(row), "an unsynced row is outside its shard");
      saved_.unsynced_rows.insert(row);
    }
  }

  static std::int64_t read_number(TensorFile& file, const std::string& key) {
    return file.integers(key).at(0);
  }

  void read_collision(TensorFile& file, Range rows) {
    const std::string module =
        "_managed_collision_collection._managed_collision_modules." + table_.name + ".";
    const auto read_list = [&](const std::array<const char*, 4>& keys) {
      constexpr std::array kMembers = {&Resident::id, &Resident::row, &Resident::count,
                                       &Resident::time};
      std::vector<Resident> list(file.integers(module + keys[0]).size());
      for (std::size_t key = 0; key < keys.size(); ++key) {
        if (keys[key] == nullptr) continue;
        const std::vector<std::int64_t> values = file.integers(module + keys[key]);
        for (std::size_t i = 0; i < list.size(); ++i) list[i].*kMembers[key] = values.at(i);
      }
      return list;
    };
    CollisionState& state = saved_.collisions.emplace_back();
    if (table_.managed_collision->kind != CollisionKind::Mch) {
      state.residents =
          read_list({"_hash_zch_identities", "_hash_zch_rows", nullptr, "_hash_zch_metadata"});
    } else {
      state = {read_list({"_mch_sorted_raw_ids", "_mch_remapped_ids_mapping", "_mch_counts",
                          "_mch_last_access_iter"}),
               read_number(file, module + "_current_iter_tensor"),
               read_list({"_history_ids", nullptr, "_history_counts", "_history_last_access_iter"}),
               read_number(file, module + "_history_capacity")};
    }
    for (const Resident& resident : state.residents) {
      expect_of_file(rows.contains(resident.row), "a resident's row is outside its shard");
    }
  }

  const TableConfig& table_;
  InitialWeights initial_;
  std::string module_;
  std::string optimizer_;
  SavedTable saved_;
};

SavedState read_tables(FileSystem& files, const std::string& directory,
                       const EmbeddingsConfig& config) {
  const json manifest = PlainFile(files, directory + "/manifest.json").read_json();
  std::map<std::string, const json*> entries;
  for (const json& entry : manifest.at("tables")) entries[entry.at("name")] = &entry;
  SavedState state;
  for (const TableConfig& table : config.tables) {
    state.push_back(TableReading(config, table).read(files, directory, *entries.at(table.name)));
  }
  TensorFile first(files, directory + "/" + manifest.at("files").begin().key());
  for (const Lookup& lookup : lookups_of(config.tables)) {
    const auto& processor = config.tables[lookup.table].feature_processor;
    first.append_floats("_feature_processors.position_weights." + lookup.output_name, 0,
                        processor ? processor->max_length : 0,
                        state[lookup.table].position_weights.emplace_back());
  }
  return state;
}

InputError unreadable_checkpoint(const std::string& directory, const std::exception& error) {
  return {std::string("the checkpoint is not as its format says: ") + error.what(),
          "Load one that shardsim wrote.",
          {directory}};
}

}  // namespace

SavedState read_saved_state(FileSystem& files, const std::string& directory,
                            const EmbeddingsConfig& config) {
  try {
    return read_tables(files, directory, config);
  } catch (const json::exception& error) {
    throw unreadable_checkpoint(directory, error);
  } catch (const std::logic_error& error) {
    throw unreadable_checkpoint(directory, error);
  }
}

}  // namespace shardsim::sim::oracle
