#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "temper/core/json.hpp"

namespace temper {

// Typed reads from a JSON object. A null counts as absent, and a read with no fallback needs its key.
// Every refusal is an InputError that names the file, the key and its value.
class JsonFields {
 public:
  // `object` must outlive this. `path` names it within the file, if it is not the whole file.
  JsonFields(const Json& object, std::string origin, std::string path = "");

  const std::string& origin() const { return origin_; }
  const Json* find(std::string_view key) const;
  const Json& get(std::string_view key) const;

  JsonFields object(std::string_view key) const;
  int64_t integer(std::string_view key, int64_t low, int64_t high, std::optional<int64_t> fallback = {}) const;
  double number(std::string_view key, std::optional<double> fallback = {}) const;
  double positive(std::string_view key, std::optional<double> fallback = {}) const;
  bool flag(std::string_view key) const;  // false if absent
  std::string text(std::string_view key, const std::optional<std::string>& fallback = {}) const;

  // For keys that have a default, but whose null is a lost value rather than a wish for it.
  void refuse_null(std::initializer_list<std::string_view> keys) const;

  // "origin: key is VALUE: reason"
  [[noreturn]] void refuse(std::string_view key, std::string_view reason) const;

 private:
  std::string path_to(std::string_view key) const;

  const Json* object_;
  std::string origin_;
  std::string path_;
};

// The value, if it is a whole number from `low` to `high`. 8.0 is one: some writers have only floats.
std::optional<int64_t> whole_number(const Json& value, int64_t low, int64_t high);

// Whether it is null, false, or an empty list or object: how Python's configs spell a feature that is off.
bool is_switched_off(const Json& value);

// Indented and with a final newline, as Python's libraries write them.
void write_json_file(const fs::path& path, const Json& value);

}  // namespace temper
