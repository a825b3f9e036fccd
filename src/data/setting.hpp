#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "temper/core/error.hpp"
#include "temper/core/json.hpp"

namespace temper {

// A value in one of a tokenizer's JSON files that knows where it is, for messages. A missing one is null.
class Setting {
 public:
  // `value` must outlive the Setting and all that come from it.
  Setting(const Json& value, std::string file, std::string key = "");

  Setting operator[](const std::string& name) const;
  explicit operator bool() const { return !value_->is_null(); }
  const Json& json() const { return *value_; }

  const std::string& text() const;
  std::string text_or(std::string_view fallback) const { return *this ? text() : std::string(fallback); }
  bool flag_or(bool fallback) const;
  int32_t token_id() const;
  std::vector<Setting> items() const;      // of a list; none if null
  std::vector<std::string> names() const;  // of an object; none if null

  // "file: key problem".
  [[noreturn]] void fail(std::string_view problem) const;
  // "file: key is value: why".
  [[noreturn]] void reject(std::string_view why) const;
  [[noreturn]] void unsupported(std::string_view supported) const;

 private:
  const Json* value_;
  std::string file_;
  std::string key_;
};

inline constexpr int32_t kMaxTokenId = (1 << 22) - 1;

inline bool is_token_id(const Json& value) {
  return value.is_number_integer() && value.get<int64_t>() >= 0 && value.get<int64_t>() <= kMaxTokenId;
}

}  // namespace temper
