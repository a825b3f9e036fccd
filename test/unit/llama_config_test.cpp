#include "temper/core/json.hpp"
#include "temper/formats/hf_model.hpp"
#include "test/support/support.hpp"

namespace temper {
namespace {

// A config.json with only the required keys, then `more`, whose keys win.
fs::path write_config_with(const testing::TempDir& folder, std::string_view more) {
  return folder.write("config.json", fmt::format(R"({{"model_type": "llama", "num_hidden_layers": 3, "hidden_size": 48,
      "intermediate_size": 80, "num_attention_heads": 4, "vocab_size": 100{}{}}})",
                                                 more.empty() ? "" : ", ", more));
}

LlamaConfig llama_config_with(std::string_view more) {
  return read_llama_config(write_config_with(testing::TempDir(), more));
}

std::string describe_rope(const RopeConfig& rope) {
  return fmt::format("{} theta {} factor {} {} {} {}", std::array{"plain", "linear", "llama3"}.at(size_t(rope.type)),
                     rope.theta, rope.factor, rope.low_freq_factor, rope.high_freq_factor, rope.original_max_positions);
}

}  // namespace

TEST_CASE("llama config: absent keys take transformers' defaults") {
  for (const char* more : {"", R"("head_dim": null, "num_key_value_heads": null, "rope_scaling": null)"}) {
    const LlamaConfig config = llama_config_with(more);
    CHECK(config.layers == 3);
    CHECK(config.hidden == 48);
    CHECK(config.intermediate == 80);
    CHECK(config.vocabulary == 100);
    CHECK(config.heads == Heads{4, 4, 12});
    CHECK(config.max_positions == 2048);
    CHECK(config.norm_eps == 1e-6);
    CHECK(!config.tied_embeddings);
    CHECK(describe_rope(config.rope) == "plain theta 10000 factor 1 1 4 0");
    CHECK(config.eos_ids == std::vector{2});
  }
}

TEST_CASE("llama config: heads and end tokens") {
  CHECK(llama_config_with(R"("num_key_value_heads": 2, "head_dim": 10)").heads == Heads{4, 2, 10});
  CHECK(llama_config_with(R"("eos_token_id": 0)").eos_ids == std::vector{0});
  CHECK(llama_config_with(R"("eos_token_id": [7, 99])").eos_ids == std::vector{7, 99});
  CHECK(llama_config_with(R"("eos_token_id": null)").eos_ids.empty());
}

TEST_CASE("llama config: RoPE is read in both spellings, and written in version 4's") {
  const struct {
    const char *why, *keys, *rope;
  } cases[] = {{"version 4, with a whole theta", R"("rope_theta": 100000)", "plain theta 100000 factor 1 1 4 0"},
               {"version 5", R"("rope_parameters": {"rope_type": "default", "rope_theta": 5e5})",
                "plain theta 500000 factor 1 1 4 0"},
               {"the older name of the type", R"("rope_scaling": {"type": "linear", "factor": 2.5})",
                "linear theta 10000 factor 2.5 1 4 0"},
               {"the inner theta wins", R"("rope_theta": 7, "rope_parameters": {"rope_theta": 9})",
                "plain theta 9 factor 1 1 4 0"},
               {"rope_scaling replaces rope_parameters whole",
                R"("rope_scaling": {"rope_type": "linear", "factor": 2}, "rope_parameters": {"rope_theta": 9})",
                "linear theta 10000 factor 2 1 4 0"},
               {"Llama 3 in version 5", R"("rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5, "factor": 32,
          "low_freq_factor": 2, "high_freq_factor": 5, "original_max_position_embeddings": 64})",
                "llama3 theta 500000 factor 32 2 5 64"}};
  for (const auto& row : cases) {
    INFO(row.why);
    const testing::TempDir folder;
    const fs::path original = write_config_with(folder, row.keys + std::string(R"(, "dtype": "float16", "ours": 5)"));
    const LlamaConfig config = read_llama_config(original);
    CHECK(describe_rope(config.rope) == row.rope);

    write_llama_config(folder / "out", config, DType::bf16, original);
    CHECK(describe_rope(read_llama_config(folder / "out/config.json").rope) == row.rope);
    const Json written = read_json_file(folder / "out/config.json");
    CHECK(!written.contains("rope_parameters"));
    CHECK(!written.contains("dtype"));
    CHECK(dump_json(written.at("torch_dtype")) == "\"bfloat16\"");
    CHECK(dump_json(written.at("ours")) == "5");
  }
}

TEST_CASE("llama config: what is not ours is refused by key and value") {
  const std::pair<const char*, const char*> cases[] = {
      {R"("architectures": ["MistralForCausalLM"])", R"(architectures is ["MistralForCausalLM"])"},
      {R"("architectures": ["LlamaForSequenceClassification"])", "LlamaForSequenceClassification"},
      {R"("model_type": "qwen2")", R"(model_type is "qwen2")"},
      {R"("rope_scaling": {"type": "dynamic", "factor": 2})", R"(rope_scaling.type is "dynamic")"},
      {R"("rope_parameters": {"rope_type": "yarn"})", R"(rope_parameters.rope_type is "yarn")"},
      {R"("rope_parameters": {"full_attention": {"rope_theta": 5}})", "each layer type"},
      {R"("rope_parameters": {"partial_rotary_factor": 0.5})", "rope_parameters.partial_rotary_factor is 0.5"},
      {R"("rope_scaling": {"factor": 2})", "rope_scaling.rope_type is missing"},
      {R"("rope_scaling": {"type": "linear"})", "rope_scaling.factor is missing"},
      {R"("rope_scaling": "linear")", R"(rope_scaling is "linear")"},
      {R"("rope_scaling": {"type": "llama3", "factor": 8, "low_freq_factor": 4, "high_freq_factor": 4})",
       "high_freq_factor is 4"},
      {R"("partial_rotary_factor": 0.25)", "partial_rotary_factor is 0.25"},
      {R"("rope_interleaved": true)", "rope_interleaved is true"},
      {R"("rope_theta": 0)", "rope_theta is 0"},
      {R"("rope_theta": 1e300)", "rope_theta is 1e+300"},
      {R"("attention_bias": true)", "attention_bias is true"},
      {R"("mlp_bias": true)", "mlp_bias is true"},
      {R"("hidden_act": "gelu")", R"(hidden_act is "gelu")"},
      {R"("attention_dropout": 0.1)", "attention_dropout is 0.1"},
      {R"("quantization_config": {"quant_method": "gptq"})", "gptq"},
      {R"("tie_word_embeddings": "false")", R"(tie_word_embeddings is "false")"},
      {R"("rms_norm_eps": "1e-5")", R"(rms_norm_eps is "1e-5")"},
      {R"("rms_norm_eps": null)", "rms_norm_eps is null"},
      {R"("hidden_size": null)", "hidden_size is null"},
      {R"("hidden_size": 48.5)", "hidden_size is 48.5"},
      {R"("hidden_size": 50)", "hidden_size 50"},
      {R"("num_hidden_layers": 4294967299)", "num_hidden_layers is 4294967299"},
      {R"("vocab_size": 18446744073709551615)", "vocab_size is 18446744073709551615"},
      {R"("num_attention_heads": 0)", "num_attention_heads is 0"},
      {R"("num_key_value_heads": 3)", "num_key_value_heads is 3"},
      {R"("head_dim": 7)", "head_dim is 7"},
      {R"("eos_token_id": [2, 100])", "eos_token_id is [2,100]"}};
  for (const auto& row : cases) {
    testing::check_input_error([&] { llama_config_with(row.first); }, {row.second, "config.json: "});
  }
}

TEST_CASE("llama config: presets have the published parameter counts, and survive writing") {
  const std::pair<const char*, int64_t> cases[] = {{"llama2-7b", 6'738'415'616},
                                                   {"llama2-13b", 13'015'864'320},
                                                   {"llama2-70b", 68'976'648'192},
                                                   {"llama3.1-8b", 8'030'261'248},
                                                   {"llama3.1-70b", 70'553'706'496},
                                                   {"llama3.1-405b", 405'853'388'800},
                                                   {"llama3.2-1b", 1'235'814'400},
                                                   {"llama3.2-3b", 3'212'749'824},
                                                   {"tinyllama-1.1b", 1'100'048'384},
                                                   {"smollm2-135m", 134'515'008},
                                                   {"tiny", 426'624}};
  const testing::TempDir folder;
  for (const auto& [name, parameters] : cases) {
    const LlamaConfig preset = llama_preset(name);
    CHECK(preset.parameter_count() == parameters);
    write_llama_config(folder.path(), preset, DType::f32, std::nullopt);
    const LlamaConfig read = read_llama_config(folder / "config.json");
    CHECK(read.parameter_count() == parameters);
    CHECK(read.max_positions == preset.max_positions);
    CHECK(read.norm_eps == 1e-5);
    CHECK(read.eos_ids == preset.eos_ids);
    CHECK(describe_rope(read.rope) == describe_rope(preset.rope));
  }
  CHECK(describe_rope(llama_preset("llama3.2-1b").rope) == "llama3 theta 500000 factor 32 1 4 8192");
  testing::check_input_error([] { llama_preset("llama-7b"); }, {"\"llama-7b\"", "llama2-7b, llama2-13b"});
}

}  // namespace temper
