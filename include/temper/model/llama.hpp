#pragma once

#include <vector>

#include "temper/model/block.hpp"

namespace temper {

inline constexpr const char* kEmbeddingTensor = "model.embed_tokens.weight";
inline constexpr const char* kHeadTensor = "lm_head.weight";

// The whole model. It never asks which device it is on.
class Llama {
 public:
  // Declares and allocates the parameters, as zeros.
  Llama(Ops& ops, ModelSpec spec);

  const ModelSpec& spec() const { return spec_; }
  const ParameterStore& store() const { return store_; }

  // Forward and backward. With L the sum of the pass's token losses:
  // loss_sum ([1] fp32) += L, and each trainable parameter's gradient += gradient_scale · dL/dparameter.
  void accumulate_gradients(const Pass& pass, Tensor loss_sum, float gradient_scale) const;

 private:
  void head(const Pass& pass, Tensor loss_sum, Tensor dres, Tensor x, ConstTensor skip, float gradient_scale) const;

  Ops& ops_;
  ModelSpec spec_;
  ParameterStore store_;
  const Parameter* embedding_;
  std::vector<Block> blocks_;
  const Parameter* final_norm_;
  const Parameter* head_;  // the embedding, if they are tied
  Buffer angles_;          // [positions, head_dim]
};

}  // namespace temper
