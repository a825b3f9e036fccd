#pragma once

#include <vector>

#include "temper/model/saved_activations.hpp"

namespace temper {

inline constexpr const char* kEmbeddingTensor = "model.embed_tokens.weight";
inline constexpr const char* kHeadTensor = "lm_head.weight";

// The logits that exist at once, of `rows` in all. Columns past the vocabulary are padding.
Shape logits_chunk_shape(const DeviceTraits& traits, int64_t rows, int64_t vocabulary, DType dtype);

// The whole model. It never asks which device it is on.
class Llama {
 public:
  // Declares and allocates the parameters, which are then to be loaded.
  Llama(Ops& ops, ModelSpec spec, const Mesh& mesh, const StoreOptions& weights, const ActivationPolicy& activations);

  const ModelSpec& spec() const { return spec_; }
  const ParameterStore& store() const { return store_; }

  // The rest of loading, which a dry run has no need to wait for.
  void fill_rope_table() const;

  // Forward and backward. With L the sum of the pass's token losses, and summed over the tensor group:
  // loss_sum ([1] fp32) += L, and each trainable parameter's gradient += gradient_scale · dL/dparameter.
  void accumulate_gradients(const Pass& pass, Tensor loss_sum, float gradient_scale, bool last_of_step);

  // Forward alone. losses ([N] fp32) gets the loss of each of this rank's targets; returns that part of it.
  // A tensor group shares out the targets.
  ConstTensor token_losses(const Pass& pass, Tensor losses);

  // Each layer's keys and values for so many tokens.
  Buffer allocate_cache(int64_t tokens) const;

  // Forward alone, for tokens that follow the `past` ones in the cache, and join them there.
  // logits ([vocabulary] fp32) = those of the token after the last.
  void next_logits(const Pass& pass, Tensor logits, Tensor cache, int64_t past);

 private:
  // A residual stream whose last sum is yet to be made.
  struct Residual {
    Tensor branch;
    ConstTensor skip;
  };

  std::vector<Visit> tour() const;
  Residual forward(const Pass& pass, Tensor carry);
  Buffer infer(const Pass& pass, Tensor cache, int64_t past);
  Cut own_targets(const Pass& pass) const;
  Shape logits_chunk(const Pass& pass) const;
  void head(const Pass& pass, Tensor loss_sum, Tensor dres, const Residual& residual, float gradient_scale);
  void backward(const Pass& pass, Tensor dres, Tensor carry);

  Ops& ops_;
  ModelSpec spec_;
  ActivationPolicy policy_;
  ParameterStore store_;
  const Parameter* embedding_;
  std::vector<Block> blocks_;
  const Parameter* final_norm_;
  const Parameter* head_;  // the embedding, if they are tied
  int head_unit_;          // likewise
  Buffer angles_;          // [positions, head_dim]
  std::unique_ptr<SavedActivations> saved_;
};

}  // namespace temper
