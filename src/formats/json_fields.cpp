#include "src/formats/json_fields.hpp"

#include <cmath>
#include <limits>

#include "temper/core/error.hpp"
#include "temper/core/text.hpp"

namespace temper {

JsonFields::JsonFields(const Json& object, std::string origin, std::string path)
    : object_(&object), origin_(std::move(origin)), path_(std::move(path)) {
  if (object.is_object()) return;
  throw InputError("{}: {} is {}: expected a JSON object", origin_, path_.empty() ? "its content" : path_,
                   describe_json(object));
}

std::string JsonFields::path_to(std::string_view key) const {
  return fmt::format("{}{}{}", path_, path_.empty() ? "" : ".", printable(key));
}

const Json* JsonFields::find(std::string_view key) const {
  const auto found = object_->find(key);
  return found == object_->end() || found->is_null() ? nullptr : &*found;
}

const Json& JsonFields::get(std::string_view key) const {
  const Json* value = find(key);
  if (value == nullptr) refuse(key, "it is required");
  return *value;
}

JsonFields JsonFields::object(std::string_view key) const { return {get(key), origin_, path_to(key)}; }

int64_t JsonFields::integer(std::string_view key, int64_t low, int64_t high, std::optional<int64_t> fallback) const {
  if (fallback && find(key) == nullptr) return *fallback;
  const std::optional<int64_t> value = whole_number(get(key), low, high);
  if (!value) refuse(key, fmt::format("expected a whole number from {} to {}", low, format_count(high)));
  return *value;
}

double JsonFields::number(std::string_view key, std::optional<double> fallback) const {
  if (fallback && find(key) == nullptr) return *fallback;
  const Json& value = get(key);
  if (!value.is_number()) refuse(key, "expected a number");
  if (std::abs(value.get<double>()) > std::numeric_limits<float>::max()) refuse(key, "it is too large for fp32");
  return value.get<double>();
}

double JsonFields::positive(std::string_view key, std::optional<double> fallback) const {
  const double value = number(key, fallback);
  if (static_cast<float>(value) <= 0) refuse(key, "expected a number above 0");
  return value;
}

bool JsonFields::flag(std::string_view key) const {
  const Json* value = find(key);
  if (value != nullptr && !value->is_boolean()) refuse(key, "expected true or false");
  return value != nullptr && value->get<bool>();
}

std::string JsonFields::text(std::string_view key, const std::optional<std::string>& fallback) const {
  if (fallback && find(key) == nullptr) return *fallback;
  const Json& value = get(key);
  if (!value.is_string()) refuse(key, "expected a string");
  return value.get<std::string>();
}

void JsonFields::refuse_null(std::initializer_list<std::string_view> keys) const {
  for (const std::string_view key : keys) {
    if (object_->contains(key) && find(key) == nullptr) refuse(key, "give a value, or leave the key out");
  }
}

void JsonFields::refuse(std::string_view key, std::string_view reason) const {
  const auto found = object_->find(key);
  throw InputError("{}: {} is {}: {}", origin_, path_to(key),
                   found == object_->end() ? "missing" : describe_json(*found), reason);
}

std::optional<int64_t> whole_number(const Json& value, int64_t low, int64_t high) {
  if (!value.is_number()) return std::nullopt;
  const double approximate = value.get<double>();
  if (std::abs(approximate) >= 0x1p63 || approximate != std::floor(approximate)) return std::nullopt;
  const auto exact = value.get<int64_t>();
  return exact >= low && exact <= high ? std::optional(exact) : std::nullopt;
}

bool is_switched_off(const Json& value) { return value.is_boolean() ? !value.get<bool>() : value.empty(); }

void write_json_file(const fs::path& path, const Json& value) { write_file(path, dump_json(value, 2) + "\n"); }

}  // namespace temper
