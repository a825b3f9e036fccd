#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "temper/core/error.hpp"
#include "temper/core/json.hpp"

namespace temper {

// A value in a JSON file that knows where it is. A null counts as absent, and a read with no fallback needs a value.
// Every refusal is an InputError that names the file, the key and the value.
class JsonField {
 public:
  // `value` must outlive this and all that come from it. `key` names it, if it is not the whole file.
  JsonField(const Json& value, std::string file, std::string key = "");

  JsonField operator[](std::string_view name) const;  // absent if this is
  explicit operator bool() const { return !value_->is_null(); }
  const Json& json() const { return *value_; }
  const std::string& file() const { return file_; }

  JsonField object() const;  // itself, if it is one
  const std::string& text() const;
  std::string text(std::string_view fallback) const { return *this ? text() : std::string(fallback); }
  bool flag(bool fallback = false) const;
  int64_t integer(int64_t low, int64_t high, std::optional<int64_t> fallback = {}) const;
  double number(std::optional<double> fallback = {}) const;
  double positive(std::optional<double> fallback = {}) const;
  std::vector<JsonField> items() const;    // of a list; none if absent
  std::vector<std::string> names() const;  // of an object; none if absent

  // For a key that has a default, but whose null is a lost value rather than a wish for it.
  JsonField not_null() const;

  [[noreturn]] void fail(std::string_view problem) const;  // "file: key problem"
  [[noreturn]] void refuse(std::string_view why) const;    // "file: key is VALUE: why"
  [[noreturn]] void unsupported(std::string_view supported) const;

 private:
  const Json* value_;
  std::string file_;
  std::string key_;
};

// The value, if it is a whole number from `low` to `high`. 8.0 is one: some writers have only floats.
std::optional<int64_t> whole_number(const Json& value, int64_t low, int64_t high);

// Whether it is null, false, or an empty list or object: how Python's configs spell a feature that is off.
bool is_switched_off(const Json& value);

}  // namespace temper
