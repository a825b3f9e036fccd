#include "temper/formats/hf_model.hpp"

#include <algorithm>
#include <set>

#include "src/formats/family.hpp"
#include "src/formats/folder.hpp"
#include "temper/core/error.hpp"
#include "temper/core/json_field.hpp"
#include "temper/core/text.hpp"

namespace temper {
namespace {

constexpr const char* kWeightsFile = "model.safetensors";
constexpr const char* kIndexFile = "model.safetensors.index.json";

[[noreturn]] void explain_missing_weights(Repository& model) {
  const std::vector<std::string> files = model.list();
  const auto refuse_if_any = [&](std::string_view ending, std::string_view advice) {
    for (const std::string& file : files) {
      if (!file.ends_with(ending) || file.ends_with("training_args.bin")) continue;
      throw InputError("{}: there is no {} or {}, only {}. {}", model.name(), kWeightsFile, kIndexFile, quote(file),
                       advice);
    }
  };
  refuse_if_any("adapter_model.safetensors",
                "That is a LoRA adapter: set model.path to its base model, and lora.init_from to the adapter");
  refuse_if_any(".safetensors", "Shards need the index that was saved with them, and a lone file needs the first name");
  refuse_if_any(".bin", "Temper reads only safetensors: load the model in transformers and call save_pretrained");
  refuse_if_any(".pth", "Temper does not read Meta's original layout: name the model's Hugging Face version");
  refuse_if_any(".gguf", "Temper does not read GGUF: name the Hugging Face model that it was made from");
  throw InputError("{}: there is no {} or {}{}", model.name(), kWeightsFile, kIndexFile, model.absence_note());
}

StoredTensors open_shards(Repository& model, const fs::path& index_path) {
  StoredTensors all{.origin = index_path.string()};
  const Json index = read_json_file(index_path);
  const JsonField weight_map = JsonField(index, all.origin)["weight_map"].object();
  std::map<std::string, std::string> shard_of;
  std::set<std::string> distinct;
  for (const std::string& name : weight_map.names()) {
    const std::string shard = weight_map[name].text();
    if (!is_inner_path(shard)) weight_map[name].refuse("a shard must lie inside the model's folder");
    shard_of[name] = shard;
    distinct.insert(shard);
  }

  const std::vector<std::string> shards(distinct.begin(), distinct.end());
  const std::vector<fs::path> paths = model.get_all(shards);
  for (size_t i = 0; i < shards.size(); ++i) {
    StoredTensors stored = read_safetensors(paths[i]);
    for (const auto& [name, tensor] : stored.by_name) {
      const auto listed = shard_of.find(name);
      if (listed != shard_of.end() && listed->second == shards[i]) continue;
      throw InputError("{}: it holds tensor {}, which {} {}", stored.origin, quote(name), kIndexFile,
                       listed == shard_of.end() ? "does not list" : "places in " + quote(listed->second));
    }
    all.by_name.merge(stored.by_name);
  }
  for (const auto& [name, shard] : shard_of) {
    if (!all.by_name.contains(name)) weight_map[name].refuse("that file has no such tensor");
  }
  return all;
}

// In order. A tensor beyond the limit gets a shard to itself.
std::vector<std::span<const TensorSpec>> cut_into_shards(std::span<const TensorSpec> tensors, int64_t shard_bytes) {
  std::vector<std::span<const TensorSpec>> shards;
  while (!tensors.empty()) {
    size_t count = 1;
    for (int64_t bytes = tensors[0].bytes(); count < tensors.size(); ++count) {
      bytes += tensors[count].bytes();
      if (bytes > shard_bytes) break;
    }
    shards.push_back(tensors.first(count));
    tensors = tensors.subspan(count);
  }
  return shards;
}

Json rope_scaling_of(const RopeConfig& rope) {
  Json scaling;
  if (rope.type == RopeConfig::Type::plain) return scaling;
  scaling["factor"] = rope.factor;
  if (rope.type == RopeConfig::Type::linear) {
    scaling["type"] = "linear";  // the one name that every version 4 reads
    return scaling;
  }
  scaling["rope_type"] = "llama3";
  scaling["low_freq_factor"] = rope.low_freq_factor;
  scaling["high_freq_factor"] = rope.high_freq_factor;
  scaling["original_max_position_embeddings"] = rope.original_max_positions;
  return scaling;
}

void write_biases(Json& json, const LlamaConfig& config) {
  if (config.family == Family::llama || config.family == Family::qwen3) json["attention_bias"] = config.qkv_bias;
  if (config.family == Family::llama) json["mlp_bias"] = config.mlp_bias;
}

// layer_types is written only where the older keys cannot say the same.
void write_windows(Json& json, const LlamaConfig& config) {
  json.erase("layer_types");
  if (config.family == Family::llama) return;
  const auto slides = [](int window) { return window != 0; };
  const auto first = std::ranges::find_if(config.windows, slides);
  const bool any = first != config.windows.end();
  json["sliding_window"] = any ? Json(*first) : Json();
  if (config.family != Family::mistral) {
    json["use_sliding_window"] = any;
    if (any) json["max_window_layers"] = first - config.windows.begin();
  }
  const auto implied_first = config.family == Family::mistral ? config.windows.begin() : first;
  if (!any || std::all_of(implied_first, config.windows.end(), slides)) return;
  for (const int window : config.windows) json["layer_types"].push_back(slides(window) ? kSlidingLayer : kFullLayer);
}

std::string_view torch_name_of(DType dtype) {
  require(dtype == DType::f32 || dtype == DType::bf16 || dtype == DType::f16, "a model in {}", name_of(dtype));
  if (dtype == DType::f32) return "float32";
  return dtype == DType::bf16 ? "bfloat16" : "float16";
}

}  // namespace

StoredTensors open_model_weights(Repository& model) {
  if (const std::optional<fs::path> single = model.find(kWeightsFile)) return read_safetensors(*single);
  if (const std::optional<fs::path> index = model.find(kIndexFile)) return open_shards(model, *index);
  explain_missing_weights(model);
}

void write_model_weights(const fs::path& folder, std::span<const TensorSpec> tensors, const TensorSource& source,
                         int64_t shard_bytes) {
  make_directories(folder);
  const std::vector<std::span<const TensorSpec>> shards = cut_into_shards(tensors, shard_bytes);
  if (shards.size() <= 1) {
    write_safetensors(folder / kWeightsFile, tensors, source);
    return;
  }
  Json index;
  int64_t total = 0;
  for (size_t i = 0; i < shards.size(); ++i) {
    const std::string file = fmt::format("model-{:05}-of-{:05}.safetensors", i + 1, shards.size());
    write_safetensors(folder / file, shards[i], source);
    for (const TensorSpec& tensor : shards[i]) {
      index["weight_map"][tensor.name] = file;
      total += tensor.bytes();
    }
  }
  index["metadata"]["total_size"] = total;
  write_json_file(folder / kIndexFile, index);
}

void write_llama_config(const fs::path& folder, const LlamaConfig& config, DType dtype,
                        const std::optional<fs::path>& original) {
  Json json = original ? read_json_file(*original) : Json::object();
  // Version 5 would prefer the first two to the spelling below. The others describe the original's files.
  for (const char* stale :
       {"rope_parameters", "dtype", "transformers_version", "_name_or_path", "quantization_config"}) {
    json.erase(stale);
  }

  json["architectures"] = Json::array({facts_of(config.family).architecture});
  json["model_type"] = facts_of(config.family).model_type;
  json["hidden_act"] = "silu";
  json["num_hidden_layers"] = config.layers;
  json["hidden_size"] = config.hidden;
  json["intermediate_size"] = config.intermediate;
  json["num_attention_heads"] = config.heads.query;
  json["num_key_value_heads"] = config.heads.key_value;
  json["head_dim"] = config.heads.dim;
  json["vocab_size"] = config.vocabulary;
  json["max_position_embeddings"] = config.max_positions;
  json["rms_norm_eps"] = config.norm_eps;
  json["tie_word_embeddings"] = config.tied_embeddings;
  json["rope_theta"] = config.rope.theta;
  json["rope_scaling"] = rope_scaling_of(config.rope);
  json["torch_dtype"] = torch_name_of(dtype);
  write_biases(json, config);
  write_windows(json, config);
  Json& eos = json["eos_token_id"] = nullptr;
  if (config.eos_ids.size() == 1) eos = config.eos_ids[0];
  if (config.eos_ids.size() > 1) eos = config.eos_ids;

  make_directories(folder);
  write_json_file(folder / "config.json", json);
}

}  // namespace temper
