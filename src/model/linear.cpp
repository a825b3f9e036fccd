#include "temper/model/linear.hpp"

#include <algorithm>

namespace temper {
namespace {

// Each projection's tensor of that name, with these columns.
std::vector<ParameterPart> parts_of(const std::string& scope, const Linear::Layout& layout, std::string_view tensor,
                                    Cut cols) {
  std::vector<ParameterPart> parts;
  for (const auto& [projection, width] : layout.projections) {
    parts.push_back({fmt::format("{}.{}.{}", scope, projection, tensor), {width, cols}});
  }
  return parts;
}

}  // namespace

Linear::Linear(ParameterStore& store, const ModelSpec& spec, std::string_view name, const std::string& scope,
               const Layout& layout)
    : name_(name),
      tensor_group_(store.mesh().tensor),
      in_(layout.in),
      input_needs_gradient_(store.trainable_elements() > 0),
      weight_(store, spec, fmt::format("{}.{}.weight", scope, name), parts_of(scope, layout, "weight", in_)) {
  if (layout.bias) {
    bias_ = &store.declare({fmt::format("{}.{}.bias", scope, name), ParameterKind::bias, spec.dtype, spec.trains_base(),
                            parts_of(scope, layout, "bias", Cut::all(1)), /*gradient_repeats=*/!in_.is_whole()});
  }
  int64_t column = 0;
  for (const Projection& projection : layout.projections) {
    outputs_.push_back({column, projection.width.count});
    column += projection.width.count;
  }
  if (spec.lora) declare_adapters(store, spec, scope, layout);
}

void Linear::declare_adapters(ParameterStore& store, const ModelSpec& spec, const std::string& scope,
                              const Layout& layout) {
  const AdapterConfig& lora = *spec.lora;
  rank_ = lora.rank;
  scale_ = static_cast<float>(lora.scale());
  dropout_ = static_cast<float>(lora.dropout);
  std::vector<ParameterPart> a;
  for (size_t i = 0; i < outputs_.size(); ++i) {
    const Projection& projection = layout.projections[i];
    if (std::ranges::count(lora.targets, projection.name) == 0) continue;
    const std::string module = fmt::format("{}.{}", scope, projection.name);
    Output& output = outputs_[i];
    output.first_u = std::ssize(a) * rank_;
    output.dropout_site = store.trainable_elements();
    const ParameterPart b{adapter_tensor_name(module, LoraMatrix::b), {projection.width, Cut::all(rank_)}};
    output.b = &store.declare({module + ".lora_B", ParameterKind::lora_b, spec.dtype, !spec.frozen, {b}});
    a.push_back({adapter_tensor_name(module, LoraMatrix::a), {Cut::all(rank_), in_}});
  }
  if (a.empty()) return;
  a_ = &store.declare(
      {fmt::format("{}.{}.lora_A", scope, name_), ParameterKind::lora_a, spec.dtype, !spec.frozen, std::move(a)});
}

void Linear::forward(Ops& ops, const Pass& pass, Tensor y, const Input& input) const {
  const Range range(name_);
  if (a_ != nullptr) project_down(ops, pass, input);
  if (!y) return;
  // The adapters' small terms go first and the large product is added to them in fp32.
  // Added last, to an output already rounded to bf16, the smallest would be rounded away.
  if (a_ != nullptr) {
    for (const Output& output : outputs_) {
      const Tensor columns = y.slice_cols(output.first_column, output.width);
      if (output.b == nullptr) {
        ops.fill(columns, 0);
      } else {
        const ConstTensor u = input.u.slice_cols(output.first_u, rank_);
        ops.matmul(columns, u, output.b->value, {.transpose_b = true, .scale = scale_});
      }
    }
  }
  ops.matmul(y, input.x, weight_.dense(ops).matrix, {.transpose_b = true, .accumulate = a_ != nullptr});
  if (!in_.is_whole()) tensor_group_.all_reduce(y, Stream::compute);
  if (bias_ != nullptr) ops.add_bias(y, bias_->value);
}

Buffer Linear::backward(Ops& ops, const Pass& pass, ConstTensor dy, const Input& input) const {
  const Range range(name_);
  Buffer dx = input_needs_gradient_ ? temporary(ops, "linear input gradient", dy.dtype(), input.x.shape()) : Buffer();
  if (a_ != nullptr) {
    const Buffer du = temporary(ops, "lora u gradient", dy.dtype(), input.u.shape());
    for (const Output& output : outputs_) {
      if (output.b == nullptr) continue;
      const ConstTensor columns = dy.slice_cols(output.first_column, output.width);
      const ConstTensor u = input.u.slice_cols(output.first_u, rank_);
      ops.matmul(output.b->gradient, columns, u, {.transpose_a = true, .accumulate = true, .scale = scale_});
      ops.matmul(du.slice_cols(output.first_u, rank_), columns, output.b->value, {.scale = scale_});
    }
    project_down_backward(ops, pass, dx, du, input.x);
  }
  if (dx) ops.matmul(dx, dy, weight_.dense(ops).matrix, {.accumulate = a_ != nullptr});
  if (dx && in_.is_whole()) tensor_group_.all_reduce(dx, Stream::compute);
  if (weight_.gradient()) ops.matmul(weight_.gradient(), dy, input.x, {.transpose_a = true, .accumulate = true});
  if (bias_ != nullptr && bias_->gradient) ops.add_column_sums(bias_->gradient, dy);
  return dx;
}

// u = dropout(x) · Aᵀ. One product serves every adapter, unless dropout gives each its own input, as in PEFT.
void Linear::project_down(Ops& ops, const Pass& pass, const Input& input) const {
  if (!drops(pass)) {
    ops.matmul(input.u, input.x, a_->value, {.transpose_b = true});
    return;
  }
  const Buffer dropped = temporary(ops, "lora dropout", input.x.dtype(), input.x.shape());
  for (const Output& output : outputs_) {
    if (output.b == nullptr) continue;
    ops.dropout(dropped, input.x, pass.examples, pass.positions, mask(pass, output));
    ops.matmul(input.u.slice_cols(output.first_u, rank_), dropped, a_->value.slice_rows(output.first_u, rank_),
               {.transpose_b = true});
  }
}

// Adds to A's gradient, and overwrites dx, if given, with the adapters' share of it. Masks are made again, not kept.
void Linear::project_down_backward(Ops& ops, const Pass& pass, Tensor dx, ConstTensor du, ConstTensor x) const {
  if (!drops(pass)) {
    ops.matmul(a_->gradient, du, x, {.transpose_a = true, .accumulate = true});
    if (dx) ops.matmul(dx, du, a_->value);
    return;
  }
  const Buffer dropped = temporary(ops, "lora dropout", x.dtype(), x.shape());  // then its gradient
  for (const Output& output : outputs_) {
    if (output.b == nullptr) continue;
    const ConstTensor own_du = du.slice_cols(output.first_u, rank_);
    ops.dropout(dropped, x, pass.examples, pass.positions, mask(pass, output));
    ops.matmul(a_->gradient.slice_rows(output.first_u, rank_), own_du, dropped,
               {.transpose_a = true, .accumulate = true});
    if (!dx) continue;
    ops.matmul(dropped, own_du, a_->value.slice_rows(output.first_u, rank_));
    ops.dropout(dx, dropped, pass.examples, pass.positions, mask(pass, output), /*accumulate=*/output.first_u > 0);
  }
}

DropoutMask Linear::mask(const Pass& pass, const Output& output) const {
  return {pass.dropout_key.value()[output.dropout_site], dropout_, in_.first};
}

}  // namespace temper
