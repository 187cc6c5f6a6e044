#include "shardsim/readers/columns.h"

#include <arrow/extension_type.h>
#include <arrow/scalar.h>
#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "shardsim/readers/cells.h"

namespace shardsim::sim::readers {
namespace {

constexpr const char* kIdOrBagRemedy =
    "If it is a bag, say what joins its ids in data.bag_separator (--bag-separator). If it is one "
    "id, name the column in data.text_columns (--text-column).";

[[noreturn]] void refuse_cell(std::string fault, std::string remedy) {
  throw CellError{0, std::move(fault), std::move(remedy)};
}

/// Calls `action` with the array as its own class, if that is one of these.
template <typename... Types>
bool visit_as(const arrow::Array& array, const auto& action) {
  return (
      (array.type_id() == Types::type_id &&
       (action(static_cast<const typename arrow::TypeTraits<Types>::ArrayType&>(array)), true)) ||
      ...);
}

bool visit_integers(const arrow::Array& array, const auto& action) {
  using namespace arrow;
  return visit_as<Int8Type, Int16Type, Int32Type, Int64Type, UInt8Type, UInt16Type, UInt32Type,
                  UInt64Type>(array, action);
}

/// The values inside any lists, and where each row's begin.
Column flatten(Column values, std::vector<std::int64_t>& offsets) {
  offsets.resize(values->length() + 1);
  if (values->type_id() == arrow::Type::LIST && values->null_count() == 0 &&
      values->type()->field(0)->type()->num_fields() == 0) {
    // The commonest kind of bag has its offsets ready.
    const auto& lists = static_cast<const arrow::ListArray&>(*values);
    const std::int32_t* const given = lists.raw_value_offsets();
    const std::int32_t first = given[0];
#pragma omp simd
    for (std::size_t i = 0; i < offsets.size(); ++i) offsets[i] = given[i] - first;
    return checked(lists.Flatten(pool()));
  }
  std::iota(offsets.begin(), offsets.end(), std::int64_t{0});
  const auto open_lists = [&](const auto& lists) {
    std::int64_t list = 0;
    std::int64_t count = 0;
    for (std::int64_t& offset : offsets) {
      for (; list < offset; ++list) count += lists.IsNull(list) ? 0 : lists.value_length(list);
      offset = count;
    }
    values = checked(lists.Flatten(pool()));
  };
  using namespace arrow;
  for (Column held = values; visit_as<ListType, LargeListType, FixedSizeListType, ListViewType,
                                      LargeListViewType, MapType>(*held, open_lists);)
    held = values;
  return values;
}

/// Calls `take` with value `i`: nullptr, an integer, a float, a double or text.
void visit_value(const arrow::Array& array, std::int64_t i, const auto& take) {
  using namespace arrow;
  const auto take_view = [&](const auto& typed) { take(typed.GetView(i)); };
  if (array.IsNull(i) || array.type_id() == Type::NA) return take(nullptr);
  if (visit_as<BinaryType, StringType, FloatType, DoubleType, LargeStringType, LargeBinaryType,
               StringViewType, BinaryViewType, FixedSizeBinaryType>(array, take_view) ||
      visit_integers(array,
                     [&](const auto& typed) { take(static_cast<std::int64_t>(typed.Value(i))); })) {
    return;
  }
  if (array.type_id() == Type::DICTIONARY) {
    const auto& coded = static_cast<const DictionaryArray&>(array);
    return visit_value(*coded.dictionary(), coded.GetValueIndex(i), take);
  }
  if (array.type_id() == Type::EXTENSION)
    return visit_value(*static_cast<const ExtensionArray&>(array).storage(), i, take);
  if (array.num_fields() > 0 || is_nested(array.type_id())) {
    refuse_cell("of the type " + excerpt(array.type()->ToString()),
                "Give ids, weights and numbers in columns of their own.");
  }
  std::string text = checked(array.GetScalar(i))->ToString();
  // Arrow pads a time with zeros to its column's unit.
  if (array.type_id() == Type::TIMESTAMP) text = iso_date_of(text).value_or(text);
  take(std::string_view(text));
}

template <typename... Forms>
struct Overloaded : Forms... {
  using Forms::operator()...;
};
template <typename... Forms>
Overloaded(Forms...) -> Overloaded<Forms...>;

/// Calls `take` with each value of each `row`, and makes `offsets` count `taken` instead.
void visit_rows(const Column& values, std::vector<std::int64_t>& offsets, const auto& taken,
                std::int64_t& row, const auto& take) try {
  std::int64_t i = 0;
  for (row = 0; row + 1 < count_of(offsets); offsets[++row] = count_of(taken)) {
    for (; i < offsets[row + 1]; ++i) visit_value(*values, i, take);
  }
} catch (CellError& error) {
  error.row = row;
  throw;
}

Cells items_of(std::string_view text, std::string_view separator) {
  auto items = split_items(text, separator);
  if (!items)
    refuse_cell("which is not a whole, flat list",
                "Write a bag as [1, 2, 3]. Name a key inside an object as in \"user.id\".");
  return std::move(*items);
}

/// NumPy parts numbers, and quoted words, with spaces alone. In other text, a space is part of an
/// item.
Cells items_of_list(std::string_view inside) {
  if (inside.find(',') == inside.npos && inside.find(';') != inside.npos)
    return items_of(inside, ";");
  return items_of(inside,
                  inside.find_first_not_of("0123456789+-.ena \t\n") == inside.npos ? " " : ",");
}

/// What joins the cell, if it can only be several numbers.
std::string mark_between_numbers(std::string_view cell) {
  if (is_number_cell(cell) || has_grouped_digits(cell, false)) return "";
  for (const char* mark : {"\x02", "|", "^", ";", ",", " ", "\t"}) {
    if (cell.find(mark) == cell.npos) continue;
    const auto is_number = [](std::string_view item) { return is_number_cell(trim_blanks(item)); };
    return std::ranges::all_of(split_at(cell, mark), is_number) ? mark : "";
  }
  return "";
}

/// Text such as "a,b" or "i1 i2", but not "Paris, France" or "New York".
bool may_be_bag(std::string_view text) {
  if (text.find_first_of("\x02|^") != text.npos) return true;
  if (text.find_first_of(",; ") == text.npos) return false;
  const auto words = split_at(text, ",; \n");
  const auto marks = std::ranges::count_if(text, [](char c) { return c == ',' || c == ';'; });
  if (marks > 0)
    return marks + 1 >= count_of(words) && count_of(words) > (text.find(' ') == text.npos ? 1 : 2);
  return text.find_first_of("/:") == text.npos &&
         std::ranges::all_of(words, [](auto word) { return std::ranges::any_of(word, is_digit); });
}

/// As Python, Spark and Presto print one.
bool is_map(std::string_view cell) {
  if (cell.find(" -> ") != cell.npos) return std::string_view("])}").find(cell.back()) != cell.npos;
  const std::size_t mark = cell.starts_with('{') ? cell.find_first_of(":=\"'") : cell.npos;
  return mark != cell.npos && cell.ends_with('}') &&
         (cell[mark] == ':' || (cell[mark] == '=' && is_digit(cell[mark + 1])));
}

}  // namespace

std::string text_of_cell(const Column& column, std::int64_t row) try {
  std::vector<std::int64_t> offsets;
  const Column values = flatten(column->Slice(row, 1), offsets);
  Cells items;
  for (std::int64_t i = 0; i < values->length(); ++i) {
    visit_value(*values, i,
                Overloaded{[&](std::nullptr_t) { items.emplace_back(); },
                           [&](std::string_view text) { items.emplace_back(bare_cell(text)); },
                           [&](auto number) { items.push_back(fmt::format("{}", number)); }});
  }
  return values->type_id() == column->type_id() ? items[0] : "[" + joined(items, ", ") + "]";
} catch (const CellError&) {
  return "{...}";
}

Cells Table::preview(std::size_t column) {
  Cells cells;
  const Blocks blocks = read({column}, {0, kPreviewRows});
  for (std::optional<Block> block; count_of(cells) < kPreviewRows && (block = blocks());) {
    for (std::int64_t i = 0; i < std::min(block->rows.size(), kPreviewRows); ++i)
      cells.push_back(text_of_cell(block->columns[0], i));
  }
  return cells;
}

Numbers read_numbers(const Column& column, bool points_group_digits, const BagColumn* bags) {
  Numbers numbers;
  const auto add_text = [&](std::string_view text) {
    if (has_grouped_digits(text, points_group_digits)) {
      refuse_cell("whose mark may or may not group thousands",
                  "Save the numbers without thousands separators.");
    }
    const std::optional<double> number = is_missing_cell(text) ? NAN : parse_truth_cell(text);
    if (!number) refuse_cell("which is not a number", "Correct it.");
    numbers.values.push_back(*number);
  };
  std::int64_t row = 0;
  const auto add_cell = [&](std::string_view cell) {
    cell = bare_cell(cell);
    const auto inside = inside_of_list(cell);
    const bool is_joined = bags != nullptr && bags->offsets[row + 1] - bags->offsets[row] > 1;
    if (!inside && !is_joined) return add_text(cell);
    // A comma is the last choice, since it may be a decimal one.
    const std::size_t mark = std::min(cell.find_first_not_of("0123456789+-.eE, "), cell.size());
    const std::string_view separator = mark < cell.size()            ? cell.substr(mark, 1)
                                       : cell.find(',') == cell.npos ? " "
                                                                     : ",";
    for (const std::string& item : inside ? items_of_list(*inside) : items_of(cell, separator))
      add_text(item);
  };
  visit_rows(
      flatten(column, numbers.offsets), numbers.offsets, numbers.values, row,
      Overloaded{add_cell, [&](std::nullptr_t) { numbers.values.push_back(NAN); },
                 [&](auto number) { numbers.values.push_back(static_cast<double>(number)); }});
  return numbers;
}

BagReader::BagReader(const Cells& preview, std::string separator, bool is_text)
    : separator_(std::move(separator)),
      is_text_(is_text),
      holds_words_(holds_words(preview)),
      is_undecided_(std::ranges::all_of(preview, is_missing_cell)) {
  for (const char* mark : {"\x02", "|", "^"}) {
    // In a few cells of many it may be part of a title, and so it may after a space.
    const auto count = std::ranges::count_if(preview, [&](const std::string& cell) {
      return cell.find(mark) != cell.npos && cell.find(std::string(" ") + mark) == cell.npos;
    });
    if (joined_by_.empty() && 20 * count > count_of(preview) - std::ranges::count(preview, ""))
      joined_by_ = mark;
  }
  for (const std::string& cell : preview) {
    if (joined_by_.empty() && !holds_words_) joined_by_ = mark_between_numbers(cell);
  }
}

void BagReader::describe(FeatureSummary& summary) const {
  summary.kind = base == 16 ? "hexadecimal" : has_text_ ? "hashed text" : "integers";
  if (!joined_by_.empty() && !is_text_) summary.kind += ", joined by " + excerpt(joined_by_);
  summary.holds_words = holds_words_;
  summary.has_missing_words = has_missing_words_;
}

void BagReader::read(const Column& ids, const Column& weights, BagColumn& bags) {
  bags_ = &bags;
  bags.ids.clear();
  bags.weights.clear();
  nulls_.clear();
  doubtful_rows.clear();
  const Column values = flatten(ids, bags.offsets);
  const bool is_listed = values->type_id() != ids->type_id();
  bags.has_one_id_each = !is_listed;
  if (take_codes(*values)) return;
  const auto copy = [&](const auto& typed) {
    bags.ids.assign(typed.raw_values(), typed.raw_values() + typed.length());
  };
  std::int64_t row = 0;
  if (values->null_count() > 0 || !visit_integers(*values, copy)) {
    bags.has_one_id_each = false;
    visit_rows(values, bags.offsets, bags.ids, row,
               Overloaded{[&](std::nullptr_t) { add_null(); },
                          [&](std::int64_t id) { bags.ids.push_back(id); },
                          [&](float id) { add_real(id, 0x1p24); },
                          [&](double id) { add_real(id, 0x1p53); },
                          [&](std::string_view text) {
                            is_listed ? add_text(trim_blanks(text)) : add_cell(bare_cell(text));
                            if (std::exchange(is_doubtful_, false)) doubtful_rows.push_back(row);
                          }});
  }
  if (weights) add_weights(weights);
  if (nulls_.empty()) return;
  // Nulls held their places until now, so that the weights would line up.
  auto null = nulls_.begin();
  std::int64_t i = 0;
  std::int64_t kept = 0;
  for (std::int64_t& offset : bags.offsets) {
    for (; i < offset; ++i) {
      bags.ids[kept] = bags.ids[i];
      if (weights) bags.weights[kept] = bags.weights[i];
      null != nulls_.end() && *null == i ? void(++null) : void(++kept);
    }
    offset = kept;
  }
  bags.ids.resize(kept);
  bags.weights.resize(weights ? kept : 0);
}

bool BagReader::take_codes(const arrow::Array& values) {
  bags_->dictionary = nullptr;
  bags_->codes = {};
  const std::shared_ptr<arrow::ArrayData>& source = values.data()->dictionary;
  if (!keeps_codes || values.type_id() != arrow::Type::DICTIONARY ||
      values.type()->bit_width() != 32 || values.null_count() + source->GetNullCount() > 0) {
    return false;
  }
  const auto copy = [&](const auto& ids) {
    dictionary_source_ = source;
    dictionary_ = std::make_shared<std::vector<std::int64_t>>(ids.raw_values(),
                                                              ids.raw_values() + ids.length());
  };
  if (source != dictionary_source_ && !visit_integers(*arrow::MakeArray(source), copy))
    return false;
  bags_->dictionary = dictionary_;
  bags_->codes = std::span(values.data()->GetValues<std::uint32_t>(1), values.length());
  return true;
}

void BagReader::add_weights(const Column& column) {
  Numbers weights;
  try {
    weights = read_numbers(column, points_group_digits, bags_);
  } catch (CellError& error) {
    error.fault = fmt::format("and its weights hold {}, {}",
                              excerpt(text_of_cell(column, error.row)), error.fault);
    throw;
  }
  for (std::int64_t row = 0; row < column->length(); ++row) {
    const Range bag{bags_->offsets[row], bags_->offsets[row + 1]};
    const Range own{weights.offsets[row], weights.offsets[row + 1]};
    bool fits = bag.size() == own.size() || (bag.size() <= 1 && own.size() <= 1);
    for (std::int64_t i = 0; fits && i < bag.size(); ++i) {
      bags_->weights.push_back(i < own.size() ? static_cast<float>(weights.values[own.begin + i])
                                              : NAN);
      fits =
          std::isfinite(bags_->weights.back()) || std::ranges::binary_search(nulls_, bag.begin + i);
    }
    if (!fits)
      throw CellError{row, "and its weights hold " + excerpt(text_of_cell(column, row)),
                      "Give each id one finite weight."};
  }
}

void BagReader::add_null() {
  nulls_.push_back(count_of(bags_->ids));
  bags_->ids.push_back(0);
}

void BagReader::add_real(double value, double exact_limit) {
  if (std::isnan(value)) return add_null();
  if (value != std::trunc(value)) return add_text(fmt::format("{}", value));
  if (std::abs(value) >= exact_limit)
    refuse_cell("a float that may have lost digits",
                "Export the file again, with the ids as integers.");
  bags_->ids.push_back(static_cast<std::int64_t>(value));
}

void BagReader::add_cell(std::string_view cell) {
  if (is_text_ || cell.empty() || parse_id(cell)) return add_text(cell);
  if (is_missing_cell(cell)) {
    has_missing_words_ = !base;
    return holds_words_ ? add_text(cell) : add_null();
  }
  const auto inside = inside_of_list(cell);
  if (is_map(cell)) {
    refuse_cell("which is a map, and no bag", "Give the ids and their weights in two columns.");
  }
  if (std::exchange(is_undecided_, false) && !has_integers_ && holds_words({std::string(cell)})) {
    if (has_missing_words_) {
      refuse_cell("a word, after cells such as NA that were taken for nulls",
                  "If those are ids, name the column in data.text_columns (--text-column). If not, "
                  "leave them empty.");
    }
    holds_words_ = true;
  }
  if (!separator_.empty() && !inside && cell.find(separator_) != cell.npos) joined_by_ = separator_;
  if (!inside && joined_by_.empty() && !holds_words_) joined_by_ = mark_between_numbers(cell);
  const bool is_joined = !joined_by_.empty() && cell.find(joined_by_) != cell.npos;
  if (is_joined && joined_by_ == "," && has_decimal_commas_)
    refuse_cell("after cells in which a comma was taken for a decimal one", kIdOrBagRemedy);
  if (inside || is_joined) {
    for (const std::string& item : inside ? items_of_list(*inside) : items_of(cell, joined_by_))
      add_text(item);
    return;
  }
  if (!is_number_cell(cell) && !has_grouped_digits(cell, false) && may_be_bag(cell))
    refuse_cell("which may be one id or several", kIdOrBagRemedy);
  add_text(cell);
}

void BagReader::add_text(std::string_view text) {
  if (text.empty() || (base && is_missing_cell(text))) return add_null();
  std::optional<std::int64_t> id = base == 16 ? parse_hex_cell(text) : parse_id(text);
  if (id && is_text_ && text.size() > 1 && (text[0] == '0' || text[0] == '+')) id.reset();
  std::optional<std::string> date;
  if (!id && !is_text_) {
    if (date = iso_date_of(text); date) text = *date;
    if (is_date_of_unknown_order(text)) {
      refuse_cell("a date whose day or month may come first",
                  "Write dates as 2024-01-31, or name the column in data.text_columns "
                  "(--text-column) to hash them as they are spelled.");
    }
    // Python writes True, spreadsheets TRUE, and JSON and Arrow true.
    if (text == "True" || text == "TRUE") text = "true";
    if (text == "False" || text == "FALSE") text = "false";
    if (has_lost_digits(text))
      refuse_cell("a number that has lost digits", "Export the file again, with the ids as text.");
    if (has_grouped_digits(text, points_group_digits)) {
      refuse_cell("whose mark may or may not group thousands",
                  std::string("Save numbers without thousands separators. ") + kIdOrBagRemedy);
    }
    if (base != 16) id = parse_integer_cell(text);
    has_decimal_commas_ = has_decimal_commas_ || (id && text.find(',') != text.npos);
    if (!id && base) {
      refuse_cell(base == 16 ? "which is not a hexadecimal id"
                             : "which is not a decimal id, as those of the first rows are",
                  "Correct it, or name the column in data.text_columns (--text-column).");
    }
    // Among words a fraction is a name, and "1234e567" is a hash that only looks like a number.
    const std::string_view last = text.substr(text.find(':') + 1);
    const bool is_name =
        last == text && (holds_words_ || (text.size() >= 8 && parse_hex_cell(text)));
    if (!id && !is_name && is_number_cell(last) && (last == text || last.find('.') != last.npos)) {
      refuse_cell("which is a fraction or too large, and so no id",
                  std::string("If the column is a dense feature, name it in data.dense (--dense). "
                              "Give weights a column of their own. ") +
                      kIdOrBagRemedy);
    }
  }
  // Addresses all have one count of numbers. Bags do not, nor do "7" and "$7".
  if (!is_text_ && !holds_words_ &&
      (id || (!date && !has_letter(text) && std::ranges::any_of(text, is_digit) &&
              !parse_time_cell(text)))) {
    const std::size_t count = id ? 0 : split_at(text, " !#$%&*+,-./:;<=>?@\\_~").size();
    if (std::exchange(number_count_, count).value_or(count) != count) {
      refuse_cell("unlike the cells before it, so its marks may or may not join ids",
                  kIdOrBagRemedy);
    }
  }
  is_doubtful_ = is_doubtful_ || (!id && !is_text_ && has_integers_ && !parse_hex_cell(text));
  (id ? has_integers_ : has_text_) = true;
  bags_->ids.push_back(id ? *id : id_of_text(text));
}

}  // namespace shardsim::sim::readers
