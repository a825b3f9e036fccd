#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "temper/train/engine.hpp"
#include "temper/train/job.hpp"

namespace temper {

struct TrainingData {
  std::unique_ptr<Dataset> train;
  std::unique_ptr<Dataset> eval;  // none without eval.path or eval.fraction
};

// Which examples eval.fraction holds out follows from the seed and their number alone.
TrainingData load_training_data(const Config& config, const BaseModel& model);

// Of either set. Warns if that is beyond what the model was made for.
int64_t longest_example(const TrainingData& data, const LlamaConfig& model);

struct Evaluation {
  double loss;     // the mean over the tokens
  int64_t tokens;  // that are predicted
};

// Takes each example once, forward only and without dropout. Every rank calls it, and gets the same result.
// The engine's plan must have covered the data set. Steps, queued or to come, are as they would be without it.
Evaluation evaluate(Engine& engine, const Dataset& dataset);

// Gives up as soon as `stop` says so, which every rank must do alike.
std::optional<Evaluation> evaluate_unless(Engine& engine, const Dataset& dataset, const std::function<bool()>& stop);

}  // namespace temper
