#include "src/data/row_format.hpp"

#include <algorithm>
#include <array>

#include "temper/core/text.hpp"

namespace temper {
namespace {

class TokensFormat : public RowFormat {
 public:
  explicit TokensFormat(int64_t vocabulary) : vocabulary_(vocabulary) {}

  std::span<const std::string_view> fields() const override { return kFields; }
  std::string_view why_no_targets() const override {
    return "every label after the first is -100, or there are fewer than two tokens";
  }

  Example encode(const Row& row) const override {
    const std::vector<int64_t> ids = row.integers("input_ids");
    const bool labelled = row.find("labels") != nullptr;
    const std::vector<int64_t> labels = labelled ? per_token(row, "labels", ids.size()) : ids;
    const std::vector<int64_t> mask = attention_mask(row, ids.size());
    Example example;
    for (size_t i = 0; i < ids.size(); ++i) {
      if (mask[i] == 0) {
        if (labelled && labels[i] != kNoLabel) {
          row.reject("labels[{}] is {} where attention_mask is 0; padding must be labelled -100", i, labels[i]);
        }
        continue;
      }
      example.ids.push_back(token_id(row, "input_ids", i, ids[i]));
      example.labels.push_back(labels[i] == kNoLabel ? kNoLabel : token_id(row, "labels", i, labels[i]));
    }
    return example;
  }

 private:
  static constexpr std::array<std::string_view, 3> kFields{"input_ids", "labels", "attention_mask"};

  static std::vector<int64_t> per_token(const Row& row, std::string_view field, size_t tokens) {
    std::vector<int64_t> values = row.integers(field);
    if (values.size() != tokens) {
      row.reject("\"{}\" has {} values, but \"input_ids\" has {}", field, values.size(), tokens);
    }
    return values;
  }

  // Padding at either end can be removed. A gap, or the numbered documents of a packed row, has no such meaning.
  static std::vector<int64_t> attention_mask(const Row& row, size_t tokens) {
    std::vector<int64_t> mask(tokens, 1);
    if (row.find("attention_mask") != nullptr) mask = per_token(row, "attention_mask", tokens);
    bool started = false;
    for (size_t i = 0; i < tokens; ++i) {
      if (mask[i] != 0 && mask[i] != 1) row.reject("attention_mask[{}] is {}; it must be 0 or 1", i, mask[i]);
      if (mask[i] == 1 && started && mask[i - 1] == 0) {
        row.reject("attention_mask[{}] is 0 between tokens; only padding at the ends can be masked", i - 1);
      }
      started = started || mask[i] == 1;
    }
    return mask;
  }

  int32_t token_id(const Row& row, std::string_view field, size_t index, int64_t value) const {
    if (value < 0 || value >= vocabulary_) {
      row.reject("{}[{}] is {}, outside the model's vocabulary (0 to {})", field, index, value, vocabulary_ - 1);
    }
    return static_cast<int32_t>(value);
  }

  int64_t vocabulary_;
};

// The part that text formats share: one text becomes the tokenizer's usual BOS, its tokens and EOS.
class TextEncoder {
 public:
  explicit TextEncoder(const DatasetOptions& options)
      : tokenizer_(options.tokenizer()), vocabulary_(options.vocabulary) {
    const std::optional<int32_t> eos = tokenizer_.eos_id();
    if (!eos) throw InputError("the tokenizer has no token to end a text: set eos_token in its tokenizer_config.json");
    eos_id_ = *eos;
  }

  // Tokens wholly inside the text's first `prompt_bytes` are not learnt.
  Example encode(const Row& row, std::string_view text, size_t prompt_bytes) const {
    std::vector<Token> tokens = tokenizer_.encode(text, /*add_special_tokens=*/true);
    // The post-processor's tokens are the empty ones. The text may spell out the same BOS or EOS itself.
    const auto is_added = [](const Token& token) { return token.begin == token.end; };
    if (tokens.size() > 1 && is_added(tokens[0]) && tokens[1].id == tokens[0].id) tokens.erase(tokens.begin());
    if (!tokens.empty() && is_added(tokens.back()) && tokens.back().id == eos_id_) tokens.pop_back();
    if (tokens.empty() || tokens.back().id != eos_id_) tokens.push_back({eos_id_, UINT32_MAX, UINT32_MAX});

    Example example;
    for (const Token& token : tokens) {
      if (token.id >= vocabulary_) {
        row.reject("the tokenizer gives id {} for {}, outside the model's vocabulary (0 to {})", token.id,
                   quote(tokenizer_.token_text(token.id)), vocabulary_ - 1);
      }
      example.ids.push_back(token.id);
      example.labels.push_back(prompt_bytes > 0 && token.end <= prompt_bytes ? kNoLabel : token.id);
    }
    return example;
  }

 private:
  const Tokenizer& tokenizer_;
  int64_t vocabulary_;
  int32_t eos_id_;
};

class TextFormat : public RowFormat {
 public:
  explicit TextFormat(const DatasetOptions& options) : encoder_(options) {}

  std::span<const std::string_view> fields() const override { return kFields; }
  std::string_view why_no_targets() const override { return "the text is empty, or gives a single token"; }

  Example encode(const Row& row) const override {
    const std::string& text = row.text("text");
    return text.empty() ? Example() : encoder_.encode(row, text, 0);
  }

 private:
  static constexpr std::array<std::string_view, 1> kFields{"text"};

  TextEncoder encoder_;
};

class AlpacaFormat : public RowFormat {
 public:
  explicit AlpacaFormat(const DatasetOptions& options)
      : encoder_(options), train_on_input_(options.config.train_on_input) {}

  std::span<const std::string_view> fields() const override { return kFields; }
  std::string_view why_no_targets() const override { return "the tokenizer gives no tokens"; }

  Example encode(const Row& row) const override {
    const std::string& instruction = row.text("instruction");
    const std::string prompt = make_prompt(instruction, row.text_or_empty("input"));
    return encoder_.encode(row, prompt + row.text("output"), train_on_input_ ? 0 : prompt.size());
  }

 private:
  static constexpr std::array<std::string_view, 3> kFields{"instruction", "input", "output"};

  // The wording is Stanford Alpaca's (Taori et al., 2023; Apache-2.0), with the final newline that torchtune adds.
  static std::string make_prompt(std::string_view instruction, std::string_view input) {
    if (input.empty()) {
      return fmt::format(
          "Below is an instruction that describes a task. Write a response that appropriately completes the "
          "request.\n\n"
          "### Instruction:\n{}\n\n### Response:\n",
          instruction);
    }
    return fmt::format(
        "Below is an instruction that describes a task, paired with an input that provides further context. "
        "Write a response that appropriately completes the request.\n\n"
        "### Instruction:\n{}\n\n### Input:\n{}\n\n### Response:\n",
        instruction, input);
  }

  TextEncoder encoder_;
  bool train_on_input_;
};

}  // namespace

DatasetFormat detect_format(const Row& row) {
  const auto has = [&](std::string_view field) { return row.has_column(field); };
  const std::string columns = quote_list(row.columns_except());
  std::vector<std::string> names;
  DatasetFormat found{};
  const auto consider = [&](DatasetFormat format, const char* name, bool fits) {
    if (!fits) return;
    found = format;
    names.emplace_back(name);
  };
  consider(DatasetFormat::alpaca, "alpaca", has("instruction") && has("output"));
  consider(DatasetFormat::text, "text", has("text"));
  consider(DatasetFormat::tokens, "tokens", has("input_ids"));

  if (has("messages") || has("conversations")) {
    row.reject("the columns are {}, and conversations are not supported yet{}", columns,
               names.empty() ? "" : fmt::format("; to train on the other columns, set dataset.format={}", names[0]));
  }
  if (names.empty()) {
    row.reject(
        "cannot tell the format from the columns {}: alpaca needs \"instruction\" and \"output\", text needs \"text\", "
        "and tokens needs \"input_ids\"",
        columns);
  }
  if (names.size() > 1) {
    row.reject("the columns {} fit more than one format; set dataset.format to one of {}", columns, quote_list(names));
  }
  return found;
}

std::unique_ptr<RowFormat> make_row_format(DatasetFormat format, const DatasetOptions& options) {
  if (format == DatasetFormat::alpaca) return std::make_unique<AlpacaFormat>(options);
  if (format == DatasetFormat::text) return std::make_unique<TextFormat>(options);
  require(format == DatasetFormat::tokens, "format {} does not read rows", static_cast<int>(format));
  return std::make_unique<TokensFormat>(options.vocabulary);
}

}  // namespace temper
