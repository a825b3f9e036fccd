#pragma once

#include <algorithm>

#include "temper/model/linear.hpp"
#include "temper/model/tensor_split.hpp"

namespace temper {

// What a block computes again for its backward pass, and so need not keep.
enum class Recompute : uint8_t {
  none,
  selective,  // the norms and SwiGLU
  full,       // everything but its input
};

// The range around work that is done a second time.
inline constexpr std::string_view kRecomputeRange = "recompute";

// The weight of an RMSNorm module such as "model.norm".
const Parameter& declare_norm(ParameterStore& store, const ModelSpec& spec, const std::string& module);

// One transformer layer:  h = x + proj(attention(rope(qkv(norm1(x)))));   y = h + down(swiglu(gate_up(norm2(h)))).
//
// Each residual sum is made by the norm that reads it. So a block leaves its MLP's branch in the next block's `x`,
// and that block's first norm adds this one's `h` to it.
class Block {
 public:
  // N rows, C = hidden, F = intermediate. F and the heads are this rank's.
  struct Activations {
    Tensor x;           // [N, C]
    Tensor rstd1;       // [N]
    Linear::Input n1;   // [N, C]
    Tensor raw_qk;      // [N, query_width + key_width]; only with head norms
    Tensor qkv;         // [N, qkv_width], rotated
    Tensor lse;         // [N, query heads]
    Linear::Input att;  // [N, query_width]
    Tensor h;           // [N, C]
    Tensor rstd2;       // [N]
    Linear::Input n2;   // [N, C]
    Tensor gate_up;     // [N, 2F]
    Linear::Input act;  // [N, F]
    // Only in generating: [T, cache_width()], the keys and values of the tokens so far. Forward fills the last N rows.
    Tensor cache;
  };

  Block(ParameterStore& store, const ModelSpec& spec, int layer);

  int64_t cache_width() const { return 2 * heads_.key_width(); }

  // The spare elements that backward needs after each row of dres.
  int64_t dres_margin() const { return std::max(proj_.dy_margin(), down_.dy_margin()); }

  // `layer` labels the memory.
  Buffer allocate_input(Ops& ops, int64_t rows, int layer) const;
  // Given a.x, gives memory to each tensor that `mode` keeps and `a` lacks. It lasts while the result does.
  std::vector<Buffer> allocate(Ops& ops, Activations& a, Recompute mode, int layer) const;

  // a.x += skip, if given; fills the rest of `a`; branch = y - h, if given.
  void forward(Ops& ops, const Pass& pass, ConstTensor angles, Tensor branch, const Activations& a,
               ConstTensor skip) const;

  // Fills what `mode` did not keep, with the bits that forward gave it.
  void recompute(Ops& ops, const Pass& pass, ConstTensor angles, const Activations& a, Recompute mode) const;

  // dres arrives as dL/dy and leaves as dL/dx: each norm adds its branch's gradient to it. Spoils a.gate_up.
  // It stops below the model's first trainable weight, and dres then means nothing.
  void backward(Ops& ops, const Pass& pass, ConstTensor angles, Tensor dres, const Activations& a) const;

 private:
  Block(ParameterStore& store, const ModelSpec& spec, int layer, const std::string& module, const TensorSplit& own);

  void attend(Ops& ops, const Pass& pass, const Activations& a) const;
  bool mlp_backward(Ops& ops, const Pass& pass, Tensor dres, const Activations& a) const;
  void attention_backward(Ops& ops, const Pass& pass, ConstTensor angles, Tensor dres, const Activations& a) const;

  DType dtype_;
  Cut hidden_;
  int64_t intermediate_;
  Heads heads_;
  float eps_;
  // In the order of the forward pass, which is the order in which they are declared to the store.
  const Parameter& norm1_;
  Linear qkv_;
  const Parameter* q_norm_;  // none without head norms
  const Parameter* k_norm_;
  Linear proj_;
  const Parameter& norm2_;
  Linear gate_up_;
  Linear down_;
};

}  // namespace temper
