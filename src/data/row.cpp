#include "src/data/row.hpp"

#include <algorithm>
#include <cmath>

#include "temper/core/text.hpp"

namespace temper {
namespace {

bool names_field(std::string_view column, std::string_view name) {
  column.remove_prefix(std::min(column.find_first_not_of(" \t"), column.size()));
  column = column.substr(0, column.find_last_not_of(" \t") + 1);
  return std::ranges::equal(lowercase(column), name, [](char given, char c) {
    return given == c || (c == '_' && (given == ' ' || given == '-'));
  });
}

// pandas writes 7.0 for 7 in a column that ever held a gap.
bool is_whole_number(const RowJson& value) {
  constexpr double kLargestExact = 0x1p53;
  if (!value.is_number()) return false;
  const auto number = value.get<double>();
  return std::abs(number) < kLargestExact && number == std::trunc(number);
}

}  // namespace

Row::Row(RowJson fields, std::string place, Values values)
    : fields_(std::move(fields)), place_(std::move(place)), values_(values) {
  if (!fields_.is_object()) reject("a row must be an object with named fields, not {}", describe_json(fields_));
}

bool Row::has_column(std::string_view name) const {
  return std::ranges::any_of(columns_except(), [&](const std::string& column) { return names_field(column, name); });
}

const RowJson* Row::find(std::string_view name) const {
  const RowJson::object_t::value_type* found = nullptr;
  for (const auto& field : fields_.get_ref<const RowJson::object_t&>()) {
    if (field.second.is_null() || !names_field(field.first, name)) continue;
    if (found != nullptr) reject("{} and {} both name the field \"{}\"", quote(found->first), quote(field.first), name);
    found = &field;
  }
  return found != nullptr ? &found->second : nullptr;
}

const RowJson& Row::get(std::string_view name) const {
  if (const RowJson* value = find(name)) return *value;
  if (has_column(name)) reject("\"{}\" is null", name);
  reject("the row has no \"{}\" field; it has {}", name, quote_list(columns_except()));
}

const std::string& Row::text(std::string_view name) const {
  const RowJson& value = get(name);
  if (!value.is_string()) reject("\"{}\" must be a string, not {}", name, describe_json(value));
  return value.get_ref<const std::string&>();
}

std::string_view Row::text_or_empty(std::string_view name) const {
  return find(name) != nullptr ? std::string_view(text(name)) : std::string_view();
}

std::vector<int64_t> Row::integers(std::string_view name) const {
  const RowJson& list = get(name);
  if (!list.is_array()) reject("\"{}\" must be a list of integers, not {}", name, describe_json(list));
  std::vector<int64_t> out;
  out.reserve(list.size());
  for (const RowJson& value : list) {
    if (!is_whole_number(value))
      reject("{}[{}] is {}, which is not an integer, or is too large", name, out.size(), describe_json(value));
    out.push_back(value.get<int64_t>());
  }
  return out;
}

std::vector<std::string> Row::columns_except(std::span<const std::string_view> names) const {
  std::vector<std::string> out;
  for (const auto& field : fields_.get_ref<const RowJson::object_t&>()) {
    if (std::ranges::none_of(names, [&](std::string_view name) { return names_field(field.first, name); })) {
      out.push_back(field.first);
    }
  }
  return out;
}

std::string quote_list(std::span<const std::string> names) {
  constexpr size_t kMostShown = 20;
  if (names.empty()) return "none";
  std::string out;
  for (const std::string& name : names.first(std::min(names.size(), kMostShown))) {
    out += (out.empty() ? "" : ", ") + quote(name);
  }
  return names.size() > kMostShown ? fmt::format("{} and {} more", out, names.size() - kMostShown) : out;
}

}  // namespace temper
