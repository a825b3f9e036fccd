#include "src/data/tokenizer_files.hpp"

#include <algorithm>
#include <charconv>
#include <map>

#include "src/data/stages.hpp"

namespace temper {
namespace {

// What a tokenizer class puts in place of the file's entries, and its special tokens unless the config names others.
constexpr std::string_view kTokenizerClasses = R"json({
  "LlamaTokenizer": {
    "normalizer": null,
    "pre_tokenizer": {"type": "Metaspace", "replacement": "\u2581", "split": false},
    "byte_fallback": true,
    "special": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
  },
  "CodeLlamaTokenizer": {
    "normalizer": null,
    "pre_tokenizer": {"type": "Metaspace", "replacement": "\u2581", "split": false},
    "byte_fallback": true,
    "special": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>",
                "additional_special_tokens": ["\u2581<PRE>", "\u2581<MID>", "\u2581<SUF>", "\u2581<EOT>"]}
  },
  "GPT2Tokenizer": {
    "normalizer": null,
    "pre_tokenizer": {"type": "ByteLevel"},
    "byte_fallback": false,
    "special": {"bos_token": "<|endoftext|>", "eos_token": "<|endoftext|>", "unk_token": "<|endoftext|>"}
  }
})json";

// A string, or an object with flags.
AddedToken read_added_token(const JsonField& entry, bool special) {
  if (entry.json().is_string()) return {.content = entry.text(), .special = special};
  return {.content = entry["content"].text(),
          .special = special || entry["special"].flag(false),
          .normalized = entry["normalized"].flag(!entry["special"].flag(special)),
          .lstrip = entry["lstrip"].flag(false),
          .rstrip = entry["rstrip"].flag(false),
          .single_word = entry["single_word"].flag(false)};
}

std::vector<JsonField> in_id_order(const JsonField& tokens_by_id) {
  std::map<int32_t, JsonField> sorted;
  for (const std::string& name : tokens_by_id.names()) {
    int32_t id = 0;
    const auto [end, error] = std::from_chars(name.data(), name.data() + name.size(), id);
    if (error != std::errc() || end != name.data() + name.size()) tokens_by_id[name].refuse("its key must be an id");
    sorted.emplace(id, tokens_by_id[name]);
  }
  std::vector<JsonField> tokens;
  tokens.reserve(sorted.size());
  for (const auto& [id, token] : sorted) tokens.push_back(token);
  return tokens;
}

}  // namespace

TokenizerFiles::JsonFile TokenizerFiles::read(Repository& model, const std::string& file) {
  const std::optional<fs::path> path = model.find(file);
  if (!path) return {};
  JsonFile result{.json = read_json_file(*path), .name = path->string()};
  if (!result.json.is_object()) result.root().refuse("it must be an object");
  return result;
}

TokenizerFiles::TokenizerFiles(Repository& model) {
  const std::optional<fs::path> path = model.find("tokenizer.json");
  if (!path) {
    throw InputError(
        "{0} has no tokenizer.json. Copy it from the model that this one was made from. If there is a tokenizer.model "
        "or "
        "vocab.json, this writes one: python -c \"from transformers import AutoTokenizer as T; "
        "T.from_pretrained('{0}').save_pretrained('{0}')\"",
        model.name());
  }
  tokenizer_ = {.json = read_tokenizer_json(*path, tables_), .name = path->string()};
  config_ = read(model, "tokenizer_config.json");
  model_config_ = read(model, "config.json");
  if (!config_.root()["added_tokens_decoder"]) special_tokens_map_ = read(model, "special_tokens_map.json");
  if (const JsonField split = config_.root()["split_special_tokens"]; split.flag(false)) split.unsupported("false");
  apply_class();
}

void TokenizerFiles::apply_class() {
  const JsonField config = config_.root();
  const JsonField declared =
      config["tokenizer_class"] ? config["tokenizer_class"] : model_config_.root()["tokenizer_class"];
  std::string name = declared.text("TokenizersBackend");
  if (name.ends_with("Fast")) name.resize(name.size() - 4);
  const std::string model_type = model_config_.root()["model_type"].text("");
  // transformers overrules the class for Mistral's models, and where a byte-level file is declared to be Llama 2's.
  if (name == "TokenizersBackend" || name == "PreTrainedTokenizer" || model_type == "mistral" ||
      model_type == "mixtral" || (name == "LlamaTokenizer" && is_byte_level(pipeline()["pre_tokenizer"]))) {
    return;
  }
  Json recipe = std::move(parse_json(kTokenizerClasses, "tokenizer classes")[name]);
  if (recipe.is_null())
    declared.unsupported(
        "LlamaTokenizer, CodeLlamaTokenizer, GPT2Tokenizer, PreTrainedTokenizerFast and TokenizersBackend");

  if (name != "GPT2Tokenizer") {
    const char* scheme = name == "LlamaTokenizer" && config["legacy"].flag(false) ? "always" : "first";
    recipe["pre_tokenizer"]["prepend_scheme"] = config["add_prefix_space"].flag(true) ? scheme : "never";
  } else {
    recipe["pre_tokenizer"]["add_prefix_space"] = config["add_prefix_space"].flag(false);
  }
  if (pipeline()["model"]["type"].text("BPE") != "BPE") pipeline()["model"]["type"].unsupported("BPE");
  Json& file = tokenizer_.json;
  Json bpe;
  bpe["vocab"] = std::move(file["model"]["vocab"]);
  bpe["merges"] = std::move(file["model"]["merges"]);
  bpe["byte_fallback"] = std::move(recipe["byte_fallback"]);
  file["model"] = std::move(bpe);
  file["normalizer"] = std::move(recipe["normalizer"]);
  file["pre_tokenizer"] = std::move(recipe["pre_tokenizer"]);
  class_defaults_ = std::move(recipe["special"]);
}

JsonField TokenizerFiles::special(const std::string& key) const {
  if (special_tokens_map_.json.contains(key)) return special_tokens_map_.root()[key];
  if (config_.json.contains(key)) return config_.root()[key];
  return JsonField(class_defaults_, config_.name)[key];
}

std::vector<AddedToken> TokenizerFiles::added_tokens() const {
  std::vector<AddedToken> tokens;
  std::map<std::string, size_t> places;
  const auto add = [&](const JsonField& entry, bool named_special) {
    AddedToken token = read_added_token(entry, named_special);
    if (token.content.empty()) return;
    const auto [place, is_new] = places.try_emplace(token.content, tokens.size());
    if (is_new) {
      tokens.push_back(std::move(token));
    } else if (!named_special) {
      tokens[place->second] = std::move(token);
    }
  };

  const JsonField in_config = config_.root()["added_tokens_decoder"];
  if (!in_config || class_defaults_.is_null()) {
    for (const JsonField& entry : pipeline()["added_tokens"].items()) add(entry, false);
  }
  for (const JsonField& entry : in_id_order(in_config)) add(entry, false);
  for (const auto& [key, entry] : named_special()) add(entry, true);
  for (const char* key : {"extra_special_tokens", "additional_special_tokens"}) {
    if (special(key).json().is_object()) continue;
    for (const JsonField& entry : special(key).items()) add(entry, true);
  }
  return tokens;
}

std::vector<std::pair<std::string, JsonField>> TokenizerFiles::named_special() const {
  std::vector<std::pair<std::string, JsonField>> named;
  for (const char* key : {"bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"}) {
    if (const JsonField entry = special(key)) named.emplace_back(key, entry);
  }
  for (const std::string& key : config_.root().names()) {
    if (key.ends_with("_token") && special(key).json().is_string()) named.emplace_back(key, special(key));
  }
  if (const JsonField extra = special("extra_special_tokens"); extra.json().is_object()) {
    for (const std::string& key : extra.names()) named.emplace_back(key, extra[key]);
  }
  return named;
}

std::map<std::string, std::string> TokenizerFiles::special_tokens() const {
  std::map<std::string, std::string> tokens;
  for (const auto& [key, entry] : named_special()) tokens[key] = read_added_token(entry, true).content;
  return tokens;
}

std::optional<int32_t> TokenizerFiles::model_eos_id() const {
  const JsonField id = model_config_.root()["eos_token_id"];
  return whole_number(id.json(), 0, kMaxTokenId) ? std::optional(token_id(id)) : std::nullopt;
}

}  // namespace temper
