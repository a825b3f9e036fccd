#include "temper/formats/llama_config.hpp"

#include <limits>

#include "temper/core/error.hpp"
#include "temper/core/json_field.hpp"
#include "temper/core/text.hpp"

namespace temper {
namespace {

// Far beyond any real model, and small enough that its bytes can be counted in 64 bits.
constexpr int64_t kMaxLayers = 1 << 12;
constexpr int64_t kMaxWidth = 1 << 20;
constexpr int64_t kMaxVocabulary = 1 << 24;
constexpr int64_t kMaxPositions = std::numeric_limits<int32_t>::max();

void check_architecture(const JsonField& fields) {
  constexpr std::string_view kOnlyLlama = "Temper trains only Llama models (LlamaForCausalLM, model_type \"llama\")";
  if (const JsonField names = fields["architectures"]) {
    if (!names.json().is_array()) names.refuse("expected a list of names");
    for (const Json& name : names.json()) {
      // The first conversions spell it LLaMAForCausalLM.
      const bool ours = name.is_string() && lowercase(name.get<std::string>()) == "llamaforcausallm";
      if (!ours) names.refuse(kOnlyLlama);
    }
  }
  if (fields["model_type"].text("") != "llama") fields["model_type"].refuse(kOnlyLlama);
}

void check_whole_heads_rotate(const JsonField& fields) {
  if (fields["partial_rotary_factor"].number(1) != 1) {
    fields["partial_rotary_factor"].refuse("only RoPE over the whole head is supported");
  }
}

void check_plain_llama(const JsonField& fields) {
  for (const char* key : {"attention_bias", "mlp_bias"}) {
    if (fields[key].flag()) fields[key].refuse("biases are not supported");
  }
  const std::string activation = fields["hidden_act"].text("silu");
  if (activation != "silu" && activation != "swish") fields["hidden_act"].refuse("only \"silu\" is supported");
  if (fields["attention_dropout"].number(0) != 0) fields["attention_dropout"].refuse("only 0 is supported");
  if (fields["rope_interleaved"].flag()) fields["rope_interleaved"].refuse("interleaved RoPE is not supported");
  check_whole_heads_rotate(fields);
  if (!is_switched_off(fields["quantization_config"].json())) {
    fields["quantization_config"].refuse("quantized checkpoints are not supported; name the unquantized model");
  }
}

Heads read_heads(const JsonField& fields, int64_t hidden) {
  const int64_t query = fields["num_attention_heads"].integer(1, kMaxWidth);
  const int64_t key_value = fields["num_key_value_heads"].integer(1, kMaxWidth, query);
  if (query % key_value != 0) {
    fields["num_key_value_heads"].refuse(fmt::format("it must divide num_attention_heads, which is {}", query));
  }
  if (!fields["head_dim"] && hidden % (2 * query) != 0) {
    fields["num_attention_heads"].refuse(
        fmt::format("with no head_dim, it must cut hidden_size {} into heads of one even size", hidden));
  }
  const int64_t dim = fields["head_dim"].integer(2, kMaxWidth / query, hidden / query);
  if (dim % 2 != 0) fields["head_dim"].refuse("RoPE needs an even size");
  return {static_cast<int>(query), static_cast<int>(key_value), static_cast<int>(dim)};
}

// As in transformers 5: rope_scaling replaces rope_parameters, and a theta inside either beats the one outside.
RopeConfig read_rope(const JsonField& fields, int64_t max_positions) {
  RopeConfig rope;
  rope.theta = fields["rope_theta"].positive(rope.theta);
  const char* key = is_switched_off(fields["rope_scaling"].json()) ? "rope_parameters" : "rope_scaling";
  if (!fields[key]) return rope;

  const JsonField inner = fields[key].object();
  for (const Json& value : fields[key].json()) {
    if (value.is_object()) fields[key].refuse("RoPE settings for each layer type are not supported");
  }
  check_whole_heads_rotate(inner);
  rope.theta = inner["rope_theta"].positive(rope.theta);

  const char* type_key = !inner["rope_type"] && inner["type"] ? "type" : "rope_type";
  if (!inner[type_key] && inner["factor"]) {
    inner[type_key].refuse("a factor needs a type, \"linear\" or \"llama3\"");
  }
  const std::string type = inner[type_key].text("default");
  if (type == "default") return rope;
  if (type != "linear" && type != "llama3") {
    inner[type_key].refuse(R"(the supported RoPE types are "default", "linear" and "llama3")");
  }
  rope.type = type == "linear" ? RopeConfig::Type::linear : RopeConfig::Type::llama3;
  rope.factor = inner["factor"].positive();
  if (rope.type == RopeConfig::Type::linear) return rope;

  rope.low_freq_factor = inner["low_freq_factor"].positive();
  rope.high_freq_factor = inner["high_freq_factor"].positive();
  if (rope.high_freq_factor <= rope.low_freq_factor) {
    inner["high_freq_factor"].refuse(fmt::format("it must exceed low_freq_factor, which is {}", rope.low_freq_factor));
  }
  constexpr std::string_view kOriginal = "original_max_position_embeddings";
  rope.original_max_positions = inner[kOriginal].integer(1, kMaxPositions, max_positions);
  if (fields[kOriginal].integer(1, kMaxPositions, rope.original_max_positions) != rope.original_max_positions) {
    fields[kOriginal].refuse(fmt::format("it contradicts {}, where it is {}", key, rope.original_max_positions));
  }
  return rope;
}

std::vector<int32_t> read_eos_ids(const Json& json, const JsonField& fields, int64_t vocabulary) {
  constexpr int32_t kDefaultEos = 2;
  if (!json.contains("eos_token_id") && kDefaultEos < vocabulary) return {kDefaultEos};
  const Json& value = fields["eos_token_id"].json();
  std::vector<int32_t> ids;
  for (const Json& item : value) {  // a lone number is a range of one, and null of none
    const std::optional<int64_t> id = whole_number(item, 0, vocabulary - 1);
    if (!id || value.is_object()) {
      fields["eos_token_id"].refuse(fmt::format("expected a token id from 0 to {}, or a list of them", vocabulary - 1));
    }
    ids.push_back(static_cast<int32_t>(*id));
  }
  return ids;
}

}  // namespace

int64_t LlamaConfig::parameter_count() const {
  const int64_t layer = hidden * (heads.qkv_width() + heads.query_width() + 3 * intermediate + 2);
  return layers * layer + (tied_embeddings ? 1 : 2) * vocabulary * hidden + hidden;
}

LlamaConfig read_llama_config(const fs::path& config_json) {
  const Json json = read_json_file(config_json);
  const JsonField fields = JsonField(json, config_json.string()).object();
  check_architecture(fields);
  check_plain_llama(fields);

  LlamaConfig config;
  config.layers = static_cast<int>(fields["num_hidden_layers"].integer(1, kMaxLayers));
  config.hidden = fields["hidden_size"].integer(1, kMaxWidth);
  config.intermediate = fields["intermediate_size"].integer(1, kMaxWidth);
  config.heads = read_heads(fields, config.hidden);
  config.vocabulary = fields["vocab_size"].integer(1, kMaxVocabulary);
  config.max_positions = fields["max_position_embeddings"].not_null().integer(1, kMaxPositions, 2048);
  config.norm_eps = fields["rms_norm_eps"].not_null().positive(config.norm_eps);
  config.tied_embeddings = fields["tie_word_embeddings"].flag();
  config.rope = read_rope(fields, config.max_positions);
  config.eos_ids = read_eos_ids(json, fields, config.vocabulary);
  return config;
}

}  // namespace temper
