#pragma once

#include "temper/data/dataset.hpp"
#include "temper/model/model_spec.hpp"
#include "temper/train/job.hpp"
#include "temper/train/weights.hpp"

// From the config and the model's files to a ModelSpec, which each in turn settles more of.
namespace temper {

std::optional<Adapter> open_initial_adapter(const Config& config);

ModelSpec choose_model(const Config& config, const LlamaConfig& llama, DType dtype,
                       const std::optional<Adapter>& initial);

// Warns if that is beyond what the model was made for.
int64_t longest_example(const Dataset& dataset, const LlamaConfig& model);

// Fetches the checkpoint. Where it is not as config.json said, changes `spec` to match, and sets `changed`.
StoredWeights open_base_weights(Repository& model, ModelSpec& spec, bool& changed);

}  // namespace temper
