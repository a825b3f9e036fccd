#include "temper/model/linear.hpp"

#include <algorithm>

namespace temper {
namespace {

ParameterSpec stacked_weight(std::string name, const std::string& scope, int64_t in,
                             const std::vector<Linear::Projection>& projections, bool trainable) {
  ParameterSpec spec{std::move(name), ParameterKind::matrix, trainable, in};
  for (const auto& [projection, width] : projections) {
    spec.parts.push_back({fmt::format("{}.{}.weight", scope, projection), width});
  }
  return spec;
}

}  // namespace

Linear::Linear(ParameterStore& store, const ModelSpec& spec, std::string_view name, const std::string& scope,
               int64_t in, const std::vector<Projection>& projections)
    : name_(name),
      input_needs_gradient_(store.trainable_elements() > 0),
      weight_(store.declare(
          stacked_weight(fmt::format("{}.{}.weight", scope, name), scope, in, projections, spec.trains_base()))) {
  int64_t column = 0;
  for (const Projection& projection : projections) {
    outputs_.push_back({column, projection.width});
    column += projection.width;
  }
  if (spec.lora) declare_adapters(store, *spec.lora, scope, projections);
}

void Linear::declare_adapters(ParameterStore& store, const AdapterConfig& lora, const std::string& scope,
                              const std::vector<Projection>& projections) {
  rank_ = lora.rank;
  scale_ = static_cast<float>(lora.scale());
  dropout_ = static_cast<float>(lora.dropout);
  ParameterSpec a{fmt::format("{}.{}.lora_A", scope, name_), ParameterKind::lora_a, true, weight_.spec.cols};
  for (size_t i = 0; i < projections.size(); ++i) {
    if (std::ranges::count(lora.targets, projections[i].name) == 0) continue;
    const std::string module = fmt::format("{}.{}", scope, projections[i].name);
    Output& output = outputs_[i];
    output.first_u = a.shape().rows;
    output.dropout_site = store.parameters().size();
    const ParameterPart b{adapter_tensor_name(module, LoraMatrix::b), output.width};
    output.b = &store.declare({module + ".lora_B", ParameterKind::lora_b, true, rank_, {b}});
    a.parts.push_back({adapter_tensor_name(module, LoraMatrix::a), rank_});
  }
  if (!a.parts.empty()) a_ = &store.declare(std::move(a));
}

Linear::Input Linear::allocate_input(Ops& ops, int64_t rows) const {
  const DType dtype = weight_.value.dtype();
  return {activation(ops, "linear input", dtype, {rows, weight_.value.cols()}),
          a_ != nullptr ? activation(ops, "lora u", dtype, {rows, a_->value.rows()}) : Buffer()};
}

void Linear::forward(Ops& ops, const Pass& pass, Tensor y, const Input& input) const {
  const Range range(name_);
  // The adapters' small terms go first and the large product is added to them in fp32.
  // Added last, to an output already rounded to bf16, the smallest would be rounded away.
  if (a_ != nullptr) {
    project_down(ops, pass, input);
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
  ops.matmul(y, input.x, weight_.value, {.transpose_b = true, .accumulate = a_ != nullptr});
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
  if (dx) ops.matmul(dx, dy, weight_.value, {.accumulate = a_ != nullptr});
  if (weight_.gradient) ops.matmul(weight_.gradient, dy, input.x, {.transpose_a = true, .accumulate = true});
  return dx;
}

// u = dropout(x) · Aᵀ. One product serves every adapter, unless dropout gives each its own input, as in PEFT.
void Linear::project_down(Ops& ops, const Pass& pass, const Input& input) const {
  if (dropout_ == 0) {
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
  if (dropout_ == 0) {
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
  return {pass.dropout_key[output.dropout_site], dropout_};
}

}  // namespace temper
