#pragma once

#include <vector>

#include "temper/config/config.hpp"
#include "temper/parallel/parameter_store.hpp"

namespace temper {

// The rate of update `step` (from 0) of `steps`, as in transformers: with a warm-up, the first update's is 0.
double learning_rate(const Config& config, int64_t step, int64_t steps);

// AdamW with gradient clipping, over a store's flat buffers.
class Optimizer {
 public:
  Optimizer(Ops& ops, const ParameterStore& store, const Config& config);

  // Adds the gradient's squared norm to `squared_norm` ([1] fp32, zero), updates the weights unless that is not
  // finite, and clears the gradient. The device decides all this; the host does not wait.
  void update(int64_t step, double rate, Tensor squared_norm) const;

 private:
  struct Moments {
    const ParameterGroup* group;
    Buffer m;
    Buffer v;
  };

  Ops& ops_;
  AdamWSettings settings_;
  RandomKey rounding_;
  std::vector<Moments> moments_;
};

}  // namespace temper
