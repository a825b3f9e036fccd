#include "temper/model/block.hpp"

namespace temper {

namespace {

const Parameter* declare_head_norm(ParameterStore& store, const ModelSpec& spec, const std::string& name) {
  if (!spec.llama.head_norms) return nullptr;
  const Region all{Cut::all(spec.llama.heads.dim)};
  return &store.declare({name, ParameterKind::norm, spec.dtype, spec.trains_base(), {{name, all}}});
}

}  // namespace

const Parameter& declare_norm(ParameterStore& store, const ModelSpec& spec, const std::string& module) {
  const std::string name = module + ".weight";
  const Region all{Cut::all(spec.llama.hidden)};
  return store.declare(
      {name, ParameterKind::norm, spec.dtype, spec.trains_base(), {{name, all}}, /*gradient_repeats=*/true});
}

Block::Block(ParameterStore& store, const ModelSpec& spec, int layer)
    : Block(store, spec, layer, fmt::format("model.layers.{}", layer),
            TensorSplit(spec.llama, store.mesh().tensor.rank(), store.mesh().tensor.size())) {}

Block::Block(ParameterStore& store, const ModelSpec& spec, int layer, const std::string& module, const TensorSplit& own)
    : dtype_(spec.dtype),
      hidden_(Cut::all(spec.llama.hidden)),
      intermediate_(own.intermediate.count),
      heads_{own.heads.query, own.heads.key_value, own.heads.dim, spec.llama.window_of(layer)},
      eps_(static_cast<float>(spec.llama.norm_eps)),
      norm1_(declare_norm(store, spec, module + ".input_layernorm")),
      qkv_(store, spec, "qkv_proj", module + ".self_attn",
           {hidden_, {{"q_proj", own.query}, {"k_proj", own.key}, {"v_proj", own.key}}, spec.llama.qkv_bias}),
      q_norm_(declare_head_norm(store, spec, module + ".self_attn.q_norm.weight")),
      k_norm_(declare_head_norm(store, spec, module + ".self_attn.k_norm.weight")),
      proj_(store, spec, "o_proj", module + ".self_attn", {own.query, {{"o_proj", hidden_}}, spec.llama.output_bias}),
      norm2_(declare_norm(store, spec, module + ".post_attention_layernorm")),
      gate_up_(store, spec, "gate_up_proj", module + ".mlp",
               {hidden_, {{"gate_proj", own.intermediate}, {"up_proj", own.intermediate}}, spec.llama.mlp_bias}),
      down_(store, spec, "down_proj", module + ".mlp",
            {own.intermediate, {{"down_proj", hidden_}}, spec.llama.mlp_bias}) {}

Buffer Block::allocate_input(Ops& ops, int64_t rows, int layer) const {
  return activation(ops, {"x", layer}, dtype_, {rows, hidden_.count});
}

std::vector<Buffer> Block::allocate(Ops& ops, Activations& a, Recompute mode, int layer) const {
  std::vector<Buffer> buffers;
  const int64_t rows = a.x.rows();
  const auto want = [&](Tensor& t, std::string_view name, DType dtype, Shape shape, int64_t margin = 0) {
    if (!t && shape.elements() > 0) t = buffers.emplace_back(activation(ops, {name, layer}, dtype, shape, margin));
  };
  if (mode == Recompute::full) return buffers;
  want(a.qkv, "qkv", dtype_, {rows, heads_.qkv_width()});
  want(a.raw_qk, "q and k before their norms", dtype_,
       {rows, q_norm_ != nullptr ? heads_.query_width() + heads_.key_width() : 0});
  want(a.lse, "attention log-sum-exp", DType::f32, {rows, heads_.query});
  want(a.att.x, "attention output", dtype_, {rows, heads_.query_width()}, proj_.x_margin());
  want(a.h, "h", dtype_, a.x.shape());
  want(a.gate_up, "gate_up", dtype_, {rows, 2 * intermediate_}, gate_up_.dy_margin());  // it becomes its own gradient
  want(a.n1.u, "qkv_proj lora u", dtype_, {rows, qkv_.u_width()});
  want(a.att.u, "o_proj lora u", dtype_, {rows, proj_.u_width()});
  want(a.n2.u, "gate_up_proj lora u", dtype_, {rows, gate_up_.u_width()});
  want(a.act.u, "down_proj lora u", dtype_, {rows, down_.u_width()});
  if (mode == Recompute::selective) return buffers;
  want(a.rstd1, "norm1 rstd", DType::f32, {1, rows});
  want(a.n1.x, "norm1 output", dtype_, a.x.shape(), qkv_.x_margin());
  want(a.rstd2, "norm2 rstd", DType::f32, {1, rows});
  want(a.n2.x, "norm2 output", dtype_, a.x.shape(), gate_up_.x_margin());
  want(a.act.x, "swiglu output", dtype_, {rows, intermediate_}, down_.x_margin());
  return buffers;
}

void Block::forward(Ops& ops, const Pass& pass, ConstTensor angles, Tensor branch, const Activations& a,
                    ConstTensor skip) const {
  {
    const Range range("self_attn");
    ops.rmsnorm(a.n1.x, a.rstd1, a.x, skip, norm1_.value, eps_);
    qkv_.forward(ops, pass, a.qkv, a.n1);
    if (q_norm_ != nullptr) ops.head_norm(a.qkv, a.raw_qk, {q_norm_->value, k_norm_->value}, heads_, eps_);
    ops.rope(a.qkv, pass.positions, angles, heads_);
    attend(ops, pass, a);
    proj_.forward(ops, pass, a.h, a.att);
  }
  const Range range("mlp");
  ops.rmsnorm(a.n2.x, a.rstd2, a.h, a.x, norm2_.value, eps_);
  gate_up_.forward(ops, pass, a.gate_up, a.n2);
  ops.swiglu(a.act.x, a.gate_up);
  down_.forward(ops, pass, branch, a.act);
}

void Block::attend(Ops& ops, const Pass& pass, const Activations& a) const {
  if (!a.cache) return ops.attention(a.att.x, a.lse, a.qkv, pass.sequences, heads_);
  ops.convert(a.cache.slice_rows(a.cache.rows() - pass.rows(), pass.rows()),
              a.qkv.slice_cols(heads_.query_width(), cache_width()));
  ops.cached_attention(a.att.x, a.qkv, a.cache, heads_);
}

// x and h already hold their residual sums, so no norm is given a skip to add.
void Block::recompute(Ops& ops, const Pass& pass, ConstTensor angles, const Activations& a, Recompute mode) const {
  if (mode == Recompute::none) return;
  const Range range(kRecomputeRange);
  if (mode == Recompute::full) return forward(ops, pass, angles, {}, a, {});
  ops.rmsnorm(a.n1.x, a.rstd1, a.x, {}, norm1_.value, eps_);
  ops.rmsnorm(a.n2.x, a.rstd2, a.h, {}, norm2_.value, eps_);
  ops.swiglu(a.act.x, a.gate_up);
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
  const Buffer datt = proj_.backward(ops, pass, dres, a.att);
  if (!datt) return;
  const Buffer dq = temporary(ops, "dq", dres.dtype(), {pass.rows(), heads_.query_width()});
  const Buffer dk = temporary(ops, "dk", dres.dtype(), {pass.rows(), heads_.key_width()});
  const Buffer dv = temporary(ops, "dv", dres.dtype(), dk.shape());
  ops.attention_backward({dq, dk, dv}, datt, a.qkv, a.att.x, a.lse, pass.sequences, heads_);
  const Buffer dqkv = temporary(ops, "dqkv", dres.dtype(), a.qkv.shape(), qkv_.dy_margin());
  ops.rope_backward(dqkv, {dq, dk, dv}, pass.positions, angles, heads_);
  if (q_norm_ != nullptr) {
    ops.head_norm_backward(dqkv, {q_norm_->gradient, k_norm_->gradient}, a.raw_qk, {q_norm_->value, k_norm_->value},
                           heads_, eps_);
  }
  const Buffer dn1 = qkv_.backward(ops, pass, dqkv, a.n1);
  if (!dn1) return;
  ops.rmsnorm_backward(dres, norm1_.gradient, dn1, a.x, a.rstd1, norm1_.value);
}

}  // namespace temper
