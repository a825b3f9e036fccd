#pragma once

#include "temper/model/linear.hpp"

namespace temper {

// The weight of an RMSNorm module such as "model.norm".
const Parameter& declare_norm(ParameterStore& store, const ModelSpec& spec, const std::string& module);

// One transformer layer:  h = x + proj(attention(rope(qkv(norm1(x)))));   y = h + down(swiglu(gate_up(norm2(h)))).
//
// Each residual sum is made by the norm that reads it. So a block leaves its MLP's branch in the next block's `x`,
// and that block's first norm adds this one's `h` to it.
class Block {
 public:
  // N rows, C = hidden, F = intermediate.
  struct Activations {
    Buffer x;           // [N, C]
    Buffer rstd1;       // [N]
    Linear::Input n1;   // [N, C]
    Buffer qkv;         // [N, qkv_width], rotated
    Buffer lse;         // [N, query heads]
    Linear::Input att;  // [N, query_width]
    Buffer h;           // [N, C]
    Buffer rstd2;       // [N]
    Linear::Input n2;   // [N, C]
    Buffer gate_up;     // [N, 2F]
    Linear::Input act;  // [N, F]
  };

  // `prefix` is the layer's module: "model.layers.0".
  Block(ParameterStore& store, const ModelSpec& spec, const std::string& prefix);

  Activations allocate(Ops& ops, int64_t rows) const;

  // a.x += skip, if given; fills the rest of `a`; branch = y - h.
  void forward(Ops& ops, const Pass& pass, ConstTensor angles, Tensor branch, const Activations& a,
               ConstTensor skip) const;

  // dres arrives as dL/dy and leaves as dL/dx: each norm adds its branch's gradient to it. Spoils a.gate_up.
  // It stops below the model's first trainable weight, and dres then means nothing.
  void backward(Ops& ops, const Pass& pass, ConstTensor angles, Tensor dres, const Activations& a) const;

 private:
  bool mlp_backward(Ops& ops, const Pass& pass, Tensor dres, const Activations& a) const;
  void attention_backward(Ops& ops, const Pass& pass, ConstTensor angles, Tensor dres, const Activations& a) const;

  const LlamaConfig& config_;
  // In the order of the forward pass, which is the order in which they are declared to the store.
  const Parameter& norm1_;
  Linear qkv_;
  Linear proj_;
  const Parameter& norm2_;
  Linear gate_up_;
  Linear down_;
};

}  // namespace temper
