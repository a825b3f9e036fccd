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

}  // namespace

DatasetFormat detect_format(const Row& row) {
  const auto has = [&](std::string_view field) { return row.find(field) != nullptr; };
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
  if (format != DatasetFormat::tokens) throw InputError("dataset.format: only tokens and synthetic can be read");
  return std::make_unique<TokensFormat>(options.vocabulary);
}

}  // namespace temper
