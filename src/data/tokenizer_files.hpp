#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "src/data/added_tokens.hpp"
#include "src/data/tokenizer_json.hpp"
#include "temper/core/json_field.hpp"
#include "temper/formats/repository.hpp"

namespace temper {

// A model's tokenizer as AutoTokenizer in transformers 5 puts it together. That is not always what tokenizer.json
// says: some values of tokenizer_class keep only its vocabulary, merges and post-processor.
class TokenizerFiles {
 public:
  explicit TokenizerFiles(Repository& model);

  // tokenizer.json, with what the class replaces replaced.
  JsonField pipeline() const { return tokenizer_.root(); }
  BpeTables take_tables() { return std::move(tables_); }

  // In the order in which those outside the vocabulary get their ids, which are not yet set.
  std::vector<AddedToken> added_tokens() const;

  // The named ones, from bos_token and the like to their text.
  std::map<std::string, std::string> special_tokens() const;
  // What config.json says, if it names just one.
  std::optional<int32_t> model_eos_id() const;

 private:
  struct JsonFile {
    Json json;  // null if there is no such file
    std::string name;

    JsonField root() const { return {json, name}; }
  };

  static JsonFile read(Repository& model, const std::string& file);
  void apply_class();
  JsonField special(const std::string& key) const;
  std::vector<std::pair<std::string, JsonField>> named_special() const;

  BpeTables tables_;
  JsonFile tokenizer_;
  JsonFile config_;
  JsonFile special_tokens_map_;
  JsonFile model_config_;
  Json class_defaults_;  // special tokens; null if the class takes tokenizer.json as it is
};

}  // namespace temper
