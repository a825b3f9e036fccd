#include "test/support/tiny_run.hpp"

#include <fmt/ranges.h>

#include <cmath>
#include <cstring>
#include <sstream>

#include "temper/core/error.hpp"
#include "temper/core/json.hpp"
#include "temper/core/random.hpp"
#include "temper/formats/safetensors.hpp"

namespace temper::testing {
namespace {

constexpr int64_t kHidden = 48;
constexpr int64_t kIntermediate = 80;
constexpr int64_t kVocabulary = 101;

std::map<std::string, std::vector<int64_t>> tiny_shapes() {
  std::map<std::string, std::vector<int64_t>> shapes{{"model.embed_tokens.weight", {kVocabulary, kHidden}},
                                                     {"model.norm.weight", {kHidden}},
                                                     {"lm_head.weight", {kVocabulary, kHidden}}};
  for (const std::string layer : {"model.layers.0.", "model.layers.1."}) {
    shapes[layer + "input_layernorm.weight"] = shapes[layer + "post_attention_layernorm.weight"] = {kHidden};
    shapes[layer + "self_attn.q_proj.weight"] = {64, kHidden};
    shapes[layer + "self_attn.k_proj.weight"] = shapes[layer + "self_attn.v_proj.weight"] = {32, kHidden};
    shapes[layer + "self_attn.o_proj.weight"] = {kHidden, 64};
    shapes[layer + "mlp.gate_proj.weight"] = shapes[layer + "mlp.up_proj.weight"] = {kIntermediate, kHidden};
    shapes[layer + "mlp.down_proj.weight"] = {kHidden, kIntermediate};
  }
  return shapes;
}

// Exact in bf16, so that runs in either dtype start from the same model.
Weights tiny_weights() {
  Weights weights;
  uint64_t index = 0;
  for (const auto& [name, shape] : tiny_shapes()) {
    for (int64_t i = 0; i < shape[0] * (shape.size() == 2 ? shape[1] : 1); ++i) {
      const float value = 0.2F * RandomKey(1, RandomUse::tests).uniform(index++) + (shape.size() == 1 ? 1.0F : 0.0F);
      weights[name].push_back(widen(round_to_bf16(value)));
    }
  }
  return weights;
}

std::string tiny_rows() {
  std::string rows;
  for (const int length : {37, 2, 70, 19, 41, 9}) {
    std::vector<int> ids(length);
    for (int i = 0; i < length; ++i)
      ids[i] = static_cast<int>(RandomKey(length, RandomUse::tests).bits(i) % kVocabulary);
    std::vector<int> labels = ids;
    std::fill_n(labels.begin(), length / 3, -100);
    rows += fmt::format("{{\"input_ids\": {}, \"labels\": {}}}\n", ids, labels);
  }
  return rows;
}

template <class Element>
std::vector<float> read_widened(const StoredTensor& tensor) {
  std::vector<Element> stored(tensor.bytes / sizeof(Element));
  tensor.read(0, std::as_writable_bytes(std::span(stored)));
  std::vector<float> values(stored.size());
  for (size_t i = 0; i < stored.size(); ++i) values[i] = widen(stored[i]);
  return values;
}

}  // namespace

Weights read_weights(const fs::path& folder) {
  Weights weights;
  for (const fs::directory_entry& file : fs::directory_iterator(folder)) {
    if (file.path().extension() != ".safetensors") continue;
    for (const auto& [name, tensor] : read_safetensors(file.path()).by_name) {
      switch (tensor.float_dtype()) {
        case DType::bf16: weights[name] = read_widened<BFloat16>(tensor); break;
        case DType::f16: weights[name] = read_widened<Float16>(tensor); break;
        default: weights[name] = read_widened<float>(tensor);
      }
    }
  }
  REQUIRE(!weights.empty());
  return weights;
}

double worst_update_error(const Weights& start, const Weights& a, const Weights& b) {
  REQUIRE(a.size() == b.size());
  double worst = 0;
  for (const auto& [name, want] : b) {
    const std::vector<float>& got = a.at(name);
    REQUIRE(got.size() == want.size());
    const std::vector<float> from = start.contains(name) ? start.at(name) : std::vector<float>(want.size());
    double difference = 0;
    double change = 0;
    for (size_t i = 0; i < want.size(); ++i) {
      difference += std::pow(got[i] - want[i], 2);
      change += std::pow(want[i] - from[i], 2);
    }
    require(change > 0 && std::isfinite(difference), "{} did not change, or is not finite", name);
    worst = std::max(worst, std::sqrt(difference / change));
  }
  return worst;
}

std::vector<double> RunResult::metric(const std::string& key) const {
  std::vector<double> values;
  std::istringstream lines(read_file(folder / "metrics.jsonl"));
  for (std::string line; std::getline(lines, line);) {
    const Json value = parse_json(line, "metrics.jsonl").at(key);
    values.push_back(value.is_null() ? std::nan("") : value.get<double>());
  }
  return values;
}

TinyRun::TinyRun(bool tied_embeddings) {
  dir_.write("model/config.json",
             fmt::format(R"({{"architectures": ["LlamaForCausalLM"], "model_type": "llama", "num_hidden_layers": 2,
  "hidden_size": {}, "intermediate_size": {}, "vocab_size": {}, "num_attention_heads": 4, "num_key_value_heads": 2,
  "head_dim": 16, "max_position_embeddings": 128, "tie_word_embeddings": {}}})",
                         kHidden, kIntermediate, kVocabulary, tied_embeddings));
  Weights weights = tiny_weights();
  if (tied_embeddings) weights.erase("lm_head.weight");
  write_model(weights);
  dir_.write("tiny.toml", fmt::format(R"(device = "cpu"
batch_size = 3
model.path = '{}'
dataset.path = '{}'
dataset.shuffle = false
optimizer.lr = 1e-2
lr_scheduler.name = "constant"
)",
                                      model().string(), dir_.write("rows.jsonl", tiny_rows()).string()));
}

void TinyRun::write_model(const Weights& weights) const {
  auto shapes = tiny_shapes();
  std::vector<TensorSpec> tensors;
  for (const auto& [name, values] : weights) {
    TensorSpec& tensor = tensors.emplace_back(TensorSpec{name, DType::f32, shapes[name]});
    if (tensor.bytes() != std::ssize(values) * size_of(DType::f32)) tensor.shape = {std::ssize(values)};
  }
  write_safetensors(model() / "model.safetensors", tensors,
                    [&](const TensorSpec& tensor, int64_t first_byte, std::span<std::byte> out) {
                      std::memcpy(out.data(), &weights.at(tensor.name)[first_byte / sizeof(float)], out.size());
                    });
}

RunResult TinyRun::run(const Words& overrides, const std::string& program) {
  constexpr std::string_view kKey = "output_dir=";
  fs::path folder = dir_ / fmt::format("run-{}", ++runs_);
  for (const std::string& word : overrides) {
    if (word.starts_with(kKey)) folder = word.substr(kKey.size());
  }
  return {run_program(Words{program, config(), fmt::format("{}{}", kKey, folder.string())} + overrides), folder};
}

RunResult TinyRun::train(const Words& overrides, const std::string& program) {
  RunResult result = run(overrides, program);
  REQUIRE_MESSAGE(result.status == 0, result.err);
  return result;
}

Words operator+(Words a, const Words& b) {
  a.insert(a.end(), b.begin(), b.end());
  return a;
}

}  // namespace temper::testing
