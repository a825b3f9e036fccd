#include "src/data/tokenizer_json.hpp"

#include <algorithm>

#include "temper/core/json_field.hpp"

namespace temper {
namespace {

class TokenizerJsonReader final : public nlohmann::json_sax<Json> {
 public:
  TokenizerJsonReader(Json& root, BpeTables& tables) : root_(root), tables_(tables) {}

  bool key(std::string& name) override {
    key_ = name;
    return true;
  }

  bool number_unsigned(uint64_t id) override {
    if (section() != Section::vocabulary || id > kMaxTokenId) return add(id);
    if (id >= tables_.tokens.size()) tables_.tokens.resize(id + 1);
    if (!tables_.tokens[id].empty()) return add(id);
    tables_.tokens[id] = key_;
    return true;
  }

  // Older files write a merge as "a b", newer ones as ["a", "b"].
  bool string(std::string& text) override {
    if (section() == Section::merges && std::ranges::count(text, ' ') == 1) {
      const size_t space = text.find(' ');
      return add_merge(std::string_view(text).substr(0, space), std::string_view(text).substr(space + 1));
    }
    if (section() != Section::merge_pair) return add(text);
    pair_.push_back(text);
    return true;
  }

  bool start_array(size_t /*size*/) override {
    if (section() != Section::merges) return open(Json::array(), in_model("merges") ? Section::merges : Section::other);
    open_.push_back({open_.back().value, Section::merge_pair});
    pair_.clear();
    return true;
  }

  bool end_array() override {
    const bool was_pair = section() == Section::merge_pair;
    open_.pop_back();
    if (!was_pair) return true;
    return pair_.size() == 2 ? add_merge(pair_[0], pair_[1]) : add(pair_);
  }

  bool start_object(size_t /*size*/) override {
    if (open_.size() == 1 && key_ == "model") return open(Json::object(), Section::model);
    return open(Json::object(), in_model("vocab") ? Section::vocabulary : Section::other);
  }

  bool end_object() override {
    open_.pop_back();
    return true;
  }

  bool null() override { return add(nullptr); }
  bool boolean(bool value) override { return add(value); }
  bool number_integer(int64_t value) override { return add(value); }
  bool number_float(double value, const std::string& /*text*/) override { return add(value); }
  bool binary(Json::binary_t& /*value*/) override { return false; }
  bool parse_error(size_t /*read*/, const std::string& /*token*/, const Json::exception& /*error*/) override {
    return false;
  }

 private:
  enum class Section : uint8_t { other, model, vocabulary, merges, merge_pair };

  struct OpenValue {
    Json* value;
    Section section;
  };

  Section section() const { return open_.empty() ? Section::other : open_.back().section; }
  bool in_model(std::string_view name) const { return section() == Section::model && key_ == name; }

  Json& next_place() {
    if (open_.empty()) return root_;
    Json& parent = *open_.back().value;
    return parent.is_array() ? parent.emplace_back() : parent[key_];
  }

  bool add(Json value) {
    next_place() = std::move(value);
    return true;
  }

  bool open(Json container, Section kind) {
    open_.push_back({&(next_place() = std::move(container)), kind});
    return open_.size() <= kMaxJsonDepth;
  }

  bool add_merge(std::string_view left, std::string_view right) {
    tables_.add_merge(left, right);
    return true;
  }

  Json& root_;
  BpeTables& tables_;
  std::vector<OpenValue> open_;
  std::string key_;
  std::vector<std::string> pair_;
};

}  // namespace

Json read_tokenizer_json(const fs::path& path, BpeTables& tables) {
  const std::string text = read_text_file(path);
  Json root;
  TokenizerJsonReader reader(root, tables);
  if (Json::sax_parse(text, &reader)) return root;
  parse_json(text, path.string());  // throws, saying where
  throw InputError("{}: invalid JSON", path.string());
}

}  // namespace temper
