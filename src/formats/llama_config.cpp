#include "temper/formats/llama_config.hpp"

#include <limits>

#include "src/formats/json_fields.hpp"
#include "temper/core/error.hpp"
#include "temper/core/text.hpp"

namespace temper {
namespace {

// Far beyond any real model, and small enough that its bytes can be counted in 64 bits.
constexpr int64_t kMaxLayers = 1 << 12;
constexpr int64_t kMaxWidth = 1 << 20;
constexpr int64_t kMaxVocabulary = 1 << 24;
constexpr int64_t kMaxPositions = std::numeric_limits<int32_t>::max();

void check_architecture(const JsonFields& fields) {
  constexpr std::string_view kOnlyLlama = "Temper trains only Llama models (LlamaForCausalLM, model_type \"llama\")";
  if (const Json* names = fields.find("architectures")) {
    if (!names->is_array()) fields.refuse("architectures", "expected a list of names");
    for (const Json& name : *names) {
      // The first conversions spell it LLaMAForCausalLM.
      const bool ours = name.is_string() && lowercase(name.get<std::string>()) == "llamaforcausallm";
      if (!ours) fields.refuse("architectures", kOnlyLlama);
    }
  }
  if (fields.text("model_type", "") != "llama") fields.refuse("model_type", kOnlyLlama);
}

void check_whole_heads_rotate(const JsonFields& fields) {
  if (fields.number("partial_rotary_factor", 1) != 1) {
    fields.refuse("partial_rotary_factor", "only RoPE over the whole head is supported");
  }
}

void check_plain_llama(const JsonFields& fields) {
  for (const char* key : {"attention_bias", "mlp_bias"}) {
    if (fields.flag(key)) fields.refuse(key, "biases are not supported");
  }
  const std::string activation = fields.text("hidden_act", "silu");
  if (activation != "silu" && activation != "swish") fields.refuse("hidden_act", "only \"silu\" is supported");
  if (fields.number("attention_dropout", 0) != 0) fields.refuse("attention_dropout", "only 0 is supported");
  if (fields.flag("rope_interleaved")) fields.refuse("rope_interleaved", "interleaved RoPE is not supported");
  check_whole_heads_rotate(fields);
  if (const Json* value = fields.find("quantization_config"); value != nullptr && !is_switched_off(*value)) {
    fields.refuse("quantization_config", "quantized checkpoints are not supported; name the unquantized model");
  }
}

Heads read_heads(const JsonFields& fields, int64_t hidden) {
  const int64_t query = fields.integer("num_attention_heads", 1, kMaxWidth);
  const int64_t key_value = fields.integer("num_key_value_heads", 1, kMaxWidth, query);
  if (query % key_value != 0) {
    fields.refuse("num_key_value_heads", fmt::format("it must divide num_attention_heads, which is {}", query));
  }
  if (fields.find("head_dim") == nullptr && hidden % (2 * query) != 0) {
    fields.refuse("num_attention_heads",
                  fmt::format("with no head_dim, it must cut hidden_size {} into heads of one even size", hidden));
  }
  const int64_t dim = fields.integer("head_dim", 2, kMaxWidth / query, hidden / query);
  if (dim % 2 != 0) fields.refuse("head_dim", "RoPE needs an even size");
  return {static_cast<int>(query), static_cast<int>(key_value), static_cast<int>(dim)};
}

// As in transformers 5: rope_scaling replaces rope_parameters, and a theta inside either beats the one outside.
RopeConfig read_rope(const JsonFields& fields, int64_t max_positions) {
  RopeConfig rope;
  rope.theta = fields.positive("rope_theta", rope.theta);
  const Json* scaling = fields.find("rope_scaling");
  const char* key = scaling != nullptr && !is_switched_off(*scaling) ? "rope_scaling" : "rope_parameters";
  if (fields.find(key) == nullptr) return rope;

  const JsonFields inner = fields.object(key);
  for (const Json& value : fields.get(key)) {
    if (value.is_object()) fields.refuse(key, "RoPE settings for each layer type are not supported");
  }
  check_whole_heads_rotate(inner);
  rope.theta = inner.positive("rope_theta", rope.theta);

  const char* type_key = inner.find("rope_type") == nullptr && inner.find("type") != nullptr ? "type" : "rope_type";
  if (inner.find(type_key) == nullptr && inner.find("factor") != nullptr) {
    inner.refuse(type_key, "a factor needs a type, \"linear\" or \"llama3\"");
  }
  const std::string type = inner.text(type_key, "default");
  if (type == "default") return rope;
  if (type != "linear" && type != "llama3") {
    inner.refuse(type_key, R"(the supported RoPE types are "default", "linear" and "llama3")");
  }
  rope.type = type == "linear" ? RopeConfig::Type::linear : RopeConfig::Type::llama3;
  rope.factor = inner.positive("factor");
  if (rope.type == RopeConfig::Type::linear) return rope;

  rope.low_freq_factor = inner.positive("low_freq_factor");
  rope.high_freq_factor = inner.positive("high_freq_factor");
  if (rope.high_freq_factor <= rope.low_freq_factor) {
    inner.refuse("high_freq_factor", fmt::format("it must exceed low_freq_factor, which is {}", rope.low_freq_factor));
  }
  constexpr std::string_view kOriginal = "original_max_position_embeddings";
  rope.original_max_positions = inner.integer(kOriginal, 1, kMaxPositions, max_positions);
  if (fields.integer(kOriginal, 1, kMaxPositions, rope.original_max_positions) != rope.original_max_positions) {
    fields.refuse(kOriginal, fmt::format("it contradicts {}, where it is {}", key, rope.original_max_positions));
  }
  return rope;
}

std::vector<int32_t> read_eos_ids(const Json& json, const JsonFields& fields, int64_t vocabulary) {
  constexpr int32_t kDefaultEos = 2;
  if (!json.contains("eos_token_id") && kDefaultEos < vocabulary) return {kDefaultEos};
  const Json* value = fields.find("eos_token_id");
  if (value == nullptr) return {};
  std::vector<int32_t> ids;
  for (const Json& item : *value) {  // a lone number is a range of one
    const std::optional<int64_t> id = whole_number(item, 0, vocabulary - 1);
    if (!id || value->is_object()) {
      fields.refuse("eos_token_id", fmt::format("expected a token id from 0 to {}, or a list of them", vocabulary - 1));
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
  const JsonFields fields(json, config_json.string());
  check_architecture(fields);
  check_plain_llama(fields);
  fields.refuse_null({"max_position_embeddings", "rms_norm_eps"});

  LlamaConfig config;
  config.layers = static_cast<int>(fields.integer("num_hidden_layers", 1, kMaxLayers));
  config.hidden = fields.integer("hidden_size", 1, kMaxWidth);
  config.intermediate = fields.integer("intermediate_size", 1, kMaxWidth);
  config.heads = read_heads(fields, config.hidden);
  config.vocabulary = fields.integer("vocab_size", 1, kMaxVocabulary);
  config.max_positions = fields.integer("max_position_embeddings", 1, kMaxPositions, 2048);
  config.norm_eps = fields.positive("rms_norm_eps", config.norm_eps);
  config.tied_embeddings = fields.flag("tie_word_embeddings");
  config.rope = read_rope(fields, config.max_positions);
  config.eos_ids = read_eos_ids(json, fields, config.vocabulary);
  return config;
}

}  // namespace temper
