#include "temper/core/json_field.hpp"

#include <cmath>
#include <limits>

#include "temper/core/text.hpp"

namespace temper {
namespace {

// The null that stands for a missing key. Its address tells it from a null in a file.
const Json& missing_value() {
  static const Json kMissing;
  return kMissing;
}

}  // namespace

JsonField::JsonField(const Json& value, std::string file, std::string key)
    : value_(&value), file_(std::move(file)), key_(std::move(key)) {}

JsonField JsonField::operator[](std::string_view name) const {
  if (*this) object();
  const auto found = value_->find(name);
  return {found != value_->end() ? *found : missing_value(), file_, (key_.empty() ? "" : key_ + ".") + printable(name)};
}

JsonField JsonField::object() const {
  if (!value_->is_object()) refuse("expected a JSON object");
  return *this;
}

const std::string& JsonField::text() const {
  if (!value_->is_string()) refuse("expected a string");
  return value_->get_ref<const std::string&>();
}

bool JsonField::flag(bool fallback) const {
  if (!*this) return fallback;
  if (!value_->is_boolean()) refuse("expected true or false");
  return value_->get<bool>();
}

int64_t JsonField::integer(int64_t low, int64_t high, std::optional<int64_t> fallback) const {
  const std::optional<int64_t> value = !*this ? fallback : whole_number(*value_, low, high);
  if (!value) refuse(fmt::format("expected a whole number from {} to {}", low, format_count(high)));
  return *value;
}

double JsonField::number(std::optional<double> fallback) const {
  if (fallback && !*this) return *fallback;
  if (!value_->is_number()) refuse("expected a number");
  if (std::abs(value_->get<double>()) > std::numeric_limits<float>::max()) refuse("it is too large for fp32");
  return value_->get<double>();
}

double JsonField::positive(std::optional<double> fallback) const {
  const double value = number(fallback);
  if (static_cast<float>(value) <= 0) refuse("expected a number above 0");
  return value;
}

std::vector<JsonField> JsonField::items() const {
  if (*this && !value_->is_array()) refuse("expected a list");
  std::vector<JsonField> out;
  for (const Json& item : *value_) out.emplace_back(item, file_, fmt::format("{}[{}]", key_, out.size()));
  return out;
}

std::vector<std::string> JsonField::names() const {
  if (*this) object();
  std::vector<std::string> out;
  for (auto member = value_->begin(); member != value_->end(); ++member) out.push_back(member.key());
  return out;
}

JsonField JsonField::not_null() const {
  if (!*this && value_ != &missing_value()) refuse("give a value, or leave the key out");
  return *this;
}

void JsonField::fail(std::string_view problem) const {
  throw InputError("{}: {} {}", file_, key_.empty() ? "its content" : key_, problem);
}

void JsonField::refuse(std::string_view why) const {
  fail(fmt::format("is {}: {}", value_ == &missing_value() ? "missing" : describe_json(*value_), why));
}

void JsonField::unsupported(std::string_view supported) const {
  refuse(fmt::format("that is not supported, only {}", supported));
}

std::optional<int64_t> whole_number(const Json& value, int64_t low, int64_t high) {
  if (!value.is_number()) return std::nullopt;
  const double approximate = value.get<double>();
  if (std::abs(approximate) >= 0x1p63 || approximate != std::floor(approximate)) return std::nullopt;
  const auto exact = value.get<int64_t>();
  return exact >= low && exact <= high ? std::optional(exact) : std::nullopt;
}

bool is_switched_off(const Json& value) { return value.is_boolean() ? !value.get<bool>() : value.empty(); }

}  // namespace temper
