#pragma once

#include <span>

#include "temper/formats/llama_config.hpp"
#include "temper/formats/repository.hpp"
#include "temper/formats/safetensors.hpp"

// A Hugging Face model folder.
namespace temper {

// model.safetensors, or the shards that its index names. This is what downloads the weights.
StoredTensors open_model_weights(Repository& model);

// Writes model.safetensors, or shards of at most `shard_bytes` and their index.
void write_model_weights(const fs::path& folder, std::span<const TensorSpec> tensors, const TensorSource& source,
                         int64_t shard_bytes = 5'000'000'000);

// Writes config.json so that transformers 4 and 5 both read `config` and `dtype` from it.
// The other keys of `original`, the config.json that the model came with, are kept. A preset has none.
// It describes weights in `dtype`, however the original's were stored.
void write_llama_config(const fs::path& folder, const LlamaConfig& config, DType dtype,
                        const std::optional<fs::path>& original);

}  // namespace temper
