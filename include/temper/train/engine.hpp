#pragma once

#include <vector>

#include "temper/config/config.hpp"
#include "temper/model/llama.hpp"
#include "temper/train/feed.hpp"
#include "temper/train/optimizer.hpp"

namespace temper {

// The largest that a run's data gets, which is all of it that memory depends on.
struct DataExtent {
  int64_t pass_tokens = 0;
  int64_t step_tokens = 0;
  int64_t step_passes = 0;
};

// What the device found in one step.
struct StepSums {
  float loss = 0;  // over its targets
  float squared_gradient_norm = 0;
};

// Everything that a run keeps on its device, and the step. A plan runs this same class on the dry back end.
class Engine {
 public:
  static constexpr int64_t kMaxUncollected = 256;

  Engine(Backend& backend, int64_t arena_bytes, const Config& config, const ModelSpec& model, const DataExtent& data);

  Ops& ops() { return ops_; }
  Arena& arena() { return arena_; }
  const Llama& model() const { return model_; }

  // Queues optimizer step `index`: each pass, then the update.
  void step(int64_t index, const Batch& batch, double learning_rate);

  // Waits for the device. Returns the sums of the steps since the last call, which are at most kMaxUncollected.
  std::vector<StepSums> collect();

 private:
  Arena arena_;
  Ops ops_;
  Llama model_;
  Optimizer optimizer_;
  Feed feed_;
  Buffer sums_;  // [kMaxUncollected, 2] fp32, a StepSums each
  int64_t uncollected_ = 0;
  RandomKey dropout_;
};

}  // namespace temper
