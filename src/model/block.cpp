#include "temper/model/block.hpp"

namespace temper {

const Parameter& declare_norm(ParameterStore& store, const ModelSpec& spec, const std::string& module) {
  const std::string name = module + ".weight";
  return store.declare({name, ParameterKind::norm, spec.trains_base(), spec.llama.hidden, {{name, 1}}});
}

Block::Block(ParameterStore& store, const ModelSpec& spec, const std::string& prefix)
    : config_(spec.llama),
      norm1_(declare_norm(store, spec, prefix + ".input_layernorm")),
      qkv_(store, spec, "qkv_proj", prefix + ".self_attn", config_.hidden,
           {{"q_proj", config_.heads.query_width()},
            {"k_proj", config_.heads.key_width()},
            {"v_proj", config_.heads.key_width()}}),
      proj_(store, spec, "o_proj", prefix + ".self_attn", config_.heads.query_width(), {{"o_proj", config_.hidden}}),
      norm2_(declare_norm(store, spec, prefix + ".post_attention_layernorm")),
      gate_up_(store, spec, "gate_up_proj", prefix + ".mlp", config_.hidden,
               {{"gate_proj", config_.intermediate}, {"up_proj", config_.intermediate}}),
      down_(store, spec, "down_proj", prefix + ".mlp", config_.intermediate, {{"down_proj", config_.hidden}}) {}

Block::Activations Block::allocate(Ops& ops, int64_t rows) const {
  const DType dtype = norm1_.value.dtype();
  return {.x = activation(ops, "x", dtype, {rows, config_.hidden}),
          .rstd1 = activation(ops, "rstd1", DType::f32, {1, rows}),
          .n1 = qkv_.allocate_input(ops, rows),
          .qkv = activation(ops, "qkv", dtype, {rows, config_.heads.qkv_width()}),
          .lse = activation(ops, "lse", DType::f32, {rows, config_.heads.query}),
          .att = proj_.allocate_input(ops, rows),
          .h = activation(ops, "h", dtype, {rows, config_.hidden}),
          .rstd2 = activation(ops, "rstd2", DType::f32, {1, rows}),
          .n2 = gate_up_.allocate_input(ops, rows),
          .gate_up = activation(ops, "gate_up", dtype, {rows, 2 * config_.intermediate}),
          .act = down_.allocate_input(ops, rows)};
}

void Block::forward(Ops& ops, const Pass& pass, ConstTensor angles, Tensor branch, const Activations& a,
                    ConstTensor skip) const {
  const auto eps = static_cast<float>(config_.norm_eps);
  {
    const Range range("self_attn");
    ops.rmsnorm(a.n1.x, a.rstd1, a.x, skip, norm1_.value, eps);
    qkv_.forward(ops, pass, a.qkv, a.n1);
    ops.rope(a.qkv, pass.positions, angles, config_.heads);
    ops.attention(a.att.x, a.lse, a.qkv, pass.sequences, config_.heads);
    proj_.forward(ops, pass, a.h, a.att);
  }
  const Range range("mlp");
  ops.rmsnorm(a.n2.x, a.rstd2, a.h, a.x, norm2_.value, eps);
  gate_up_.forward(ops, pass, a.gate_up, a.n2);
  ops.swiglu(a.act.x, a.gate_up);
  down_.forward(ops, pass, branch, a.act);
}

void Block::backward(Ops& ops, const Pass& pass, ConstTensor angles, Tensor dres, const Activations& a) const {
  if (mlp_backward(ops, pass, dres, a)) attention_backward(ops, pass, angles, dres, a);
}

// Returns whether anything earlier needs dres.
bool Block::mlp_backward(Ops& ops, const Pass& pass, Tensor dres, const Activations& a) const {
  const Range range("mlp");
  const Tensor dgate_up = a.gate_up;  // in place: this is the widest tensor, and nothing reads it again
  {
    const Buffer dact = down_.backward(ops, pass, dres, a.act);
    if (!dact) return false;
    ops.swiglu_backward(dgate_up, dact, a.gate_up);
  }
  const Buffer dn2 = gate_up_.backward(ops, pass, dgate_up, a.n2);
  if (!dn2) return false;
  ops.rmsnorm_backward(dres, norm2_.gradient, dn2, a.h, a.rstd2, norm2_.value);
  return true;
}

void Block::attention_backward(Ops& ops, const Pass& pass, ConstTensor angles, Tensor dres,
                               const Activations& a) const {
  const Range range("self_attn");
  const Heads heads = config_.heads;
  const Buffer datt = proj_.backward(ops, pass, dres, a.att);
  if (!datt) return;
  const Buffer dq = temporary(ops, "dq", dres.dtype(), {pass.rows(), heads.query_width()});
  const Buffer dk = temporary(ops, "dk", dres.dtype(), {pass.rows(), heads.key_width()});
  const Buffer dv = temporary(ops, "dv", dres.dtype(), dk.shape());
  ops.attention_backward({dq, dk, dv}, datt, a.qkv, a.att.x, a.lse, pass.sequences, heads);
  const Buffer dqkv = temporary(ops, "dqkv", dres.dtype(), a.qkv.shape());
  ops.rope_backward(dqkv, {dq, dk, dv}, pass.positions, angles, heads);
  const Buffer dn1 = qkv_.backward(ops, pass, dqkv, a.n1);
  if (!dn1) return;
  ops.rmsnorm_backward(dres, norm1_.gradient, dn1, a.x, a.rstd1, norm1_.value);
}

}  // namespace temper
