#include "test/support/tiny_tokenizer.hpp"

#include <fmt/core.h>

#include "temper/core/json.hpp"
#include "test/support/support.hpp"

namespace temper::testing {

void TinyTokenizer::write(const fs::path& folder) const {
  Json file = parse_json(R"({
    "added_tokens": [{"id": 1, "content": "<s>", "special": true}, {"id": 2, "content": "</s>", "special": true}],
    "post_processor": {"type": "TemplateProcessing", "special_tokens": {"<s>": {"ids": [1]}, "</s>": {"ids": [2]}},
                       "single": [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {"id": "A"}}]},
    "model": {"type": "BPE", "byte_fallback": true, "vocab": {}, "merges": []}})",
                         "tiny tokenizer");
  Json& vocabulary = file["model"]["vocab"];
  const auto add = [&](const std::string& token) { vocabulary.emplace(token, vocabulary.size()); };
  for (const char* token : {"<unk>", "<s>", "</s>"}) add(token);
  for (int byte = 0; byte < 256; ++byte) add(fmt::format("<0x{:02X}>", byte));
  for (char c = ' '; c <= '~'; ++c) add({c});
  for (const char* token : {"▁", "Ġ", "Ċ"}) add(token);
  for (std::string merge : merges) {
    file["model"]["merges"].push_back(merge);
    add(merge.erase(merge.find(' '), 1));
  }
  file.merge_patch(parse_json(patch, "patch"));
  make_directories(folder);
  File::create(folder / "tokenizer.json").write(dump_json(file));
  File::create(folder / "tokenizer_config.json").write(config);
}

Tokenizer TinyTokenizer::load() const {
  const TempDir folder;
  write(folder.path());
  return load_tokenizer(folder.path());
}

Tokenizer load_tokenizer(const fs::path& folder) {
  return Tokenizer(*open_repository(folder.string(), RepositoryKind::model, "model.path"));
}

}  // namespace temper::testing
