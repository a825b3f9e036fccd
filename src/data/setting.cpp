#include "src/data/setting.hpp"

#include "temper/core/text.hpp"

namespace temper {

Setting::Setting(const Json& value, std::string file, std::string key)
    : value_(&value), file_(std::move(file)), key_(std::move(key)) {}

Setting Setting::operator[](const std::string& name) const {
  static const Json kMissing;
  if (*this && !value_->is_object()) reject("it must be an object");
  const auto found = value_->find(name);
  return {found != value_->end() ? *found : kMissing, file_, (key_.empty() ? "" : key_ + ".") + printable(name)};
}

const std::string& Setting::text() const {
  if (!value_->is_string()) reject("it must be a string");
  return value_->get_ref<const std::string&>();
}

bool Setting::flag_or(bool fallback) const {
  if (!*this) return fallback;
  if (!value_->is_boolean()) reject("it must be true or false");
  return value_->get<bool>();
}

int32_t Setting::token_id() const {
  if (!is_token_id(*value_)) reject(fmt::format("it must be an id from 0 to {}", kMaxTokenId));
  return value_->get<int32_t>();
}

std::vector<Setting> Setting::items() const {
  if (*this && !value_->is_array()) reject("it must be a list");
  std::vector<Setting> out;
  for (const Json& item : *value_) out.emplace_back(item, file_, fmt::format("{}[{}]", key_, out.size()));
  return out;
}

std::vector<std::string> Setting::names() const {
  if (*this && !value_->is_object()) reject("it must be an object");
  std::vector<std::string> out;
  for (auto member = value_->begin(); member != value_->end(); ++member) out.push_back(member.key());
  return out;
}

void Setting::fail(std::string_view problem) const {
  throw InputError("{}: {} {}", file_, key_.empty() ? "the content" : key_, problem);
}

void Setting::reject(std::string_view why) const {
  fail(fmt::format("is {}: {}", *this ? describe_json(*value_) : "missing", why));
}

void Setting::unsupported(std::string_view supported) const {
  reject(fmt::format("that is not supported, only {}", supported));
}

}  // namespace temper
