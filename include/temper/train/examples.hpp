#pragma once

#include <memory>

#include "temper/data/dataset.hpp"
#include "temper/formats/safetensors.hpp"
#include "temper/train/job.hpp"

namespace temper {

// Reads and tokenizes the data set, and says how many rows were cut or dropped.
std::unique_ptr<Dataset> load_examples(const Config& config, const BaseModel& model);

// Warns if adapters are asked to learn special tokens whose frozen embeddings look untrained.
void warn_of_untrained_tokens(const Config& config, const BaseModel& model, const Dataset& dataset,
                              const StoredTensors& weights);

}  // namespace temper
