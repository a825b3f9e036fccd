#include "temper/model/linear.hpp"

#include <algorithm>

namespace temper {
namespace {

// A GPU's cache line, so that no row starts inside one. In bf16 it is also a whole tile of a product's depth, which
// costs no more than part of one, and which cuBLASLt may split.
constexpr int64_t kStrideBytes = 128;
// Off B's block diagonal are zeros. At an H100's rates, some 500 take as long as writing and reading an element of y.
constexpr int64_t kMostStackedRanks = 384;

// Each projection's tensor of that name, with these columns.
std::vector<ParameterPart> parts_of(const std::string& scope, const Linear::Layout& layout, std::string_view tensor,
                                    Cut cols) {
  std::vector<ParameterPart> parts;
  for (const auto& [projection, width] : layout.projections) {
    parts.push_back({fmt::format("{}.{}.{}", scope, projection, tensor), {width, cols}});
  }
  return parts;
}

int64_t output_width(const Linear::Layout& layout) {
  int64_t width = 0;
  for (const Linear::Projection& projection : layout.projections) width += projection.width.count;
  return width;
}

bool is_targeted(const Linear::Projection& projection, const AdapterConfig& lora) {
  return std::ranges::count(lora.targets, projection.name) > 0;
}

int64_t summed_ranks(const Linear::Layout& layout, const AdapterConfig& lora) {
  const auto targeted = [&](const Linear::Projection& projection) { return is_targeted(projection, lora); };
  return std::ranges::count_if(layout.projections, targeted) * lora.rank;
}

// A run that trains nothing often multiplies a token at a time, where the copies would cost more than they save.
bool may_fold(const ParameterStore& store, const ModelSpec& spec) {
  return store.traits().folds_adapters && spec.lora && !spec.frozen;
}

// NF4 is dequantized beside a margin only if no block crosses a row's end.
bool folds_forward(const ParameterStore& store, const ModelSpec& spec, const Linear::Layout& layout) {
  return may_fold(store, spec) && (!spec.nf4 || layout.in.count % kNf4Block == 0) &&
         (layout.projections.size() == 1 || summed_ranks(layout, spec.lora.value()) <= kMostStackedRanks);
}

// With dropout, a mask stands between du · A and dx.
bool folds_backward(const ParameterStore& store, const ModelSpec& spec) {
  return may_fold(store, spec) && spec.lora.value().dropout == 0;
}

// What a fold adds to an inner dimension of `width`: the ranks, then zeros.
int64_t margin_of(int64_t width, const ModelSpec& spec, const Linear::Layout& layout) {
  const int64_t ranks = summed_ranks(layout, spec.lora.value());
  return ranks == 0 ? 0 : folded_depth(width, ranks, spec.dtype) - width;
}

// [x | u | zeros], `depth` columns wider than x, made in x's margin.
ConstTensor side_by_side(Ops& ops, Tensor x, ConstTensor u, int64_t depth) {
  const Tensor both = with_margin(x).slice_cols(0, x.cols() + depth);
  ops.convert(both.slice_cols(x.cols(), u.cols()), u);
  if (depth > u.cols()) ops.fill(both.slice_cols(x.cols() + u.cols(), depth - u.cols()), 0);
  return both;
}

}  // namespace

int64_t folded_depth(int64_t depth, int64_t ranks, DType dtype) {
  return round_up(depth + ranks, kStrideBytes / size_of(dtype));
}

Linear::Linear(ParameterStore& store, const ModelSpec& spec, std::string_view name, const std::string& scope,
               const Layout& layout)
    : name_(name),
      tensor_group_(store.mesh().tensor),
      in_(layout.in),
      input_needs_gradient_(store.trainable_elements() > 0),
      x_margin_(folds_forward(store, spec, layout) ? margin_of(in_.count, spec, layout) : 0),
      dy_margin_(folds_backward(store, spec) ? margin_of(output_width(layout), spec, layout) : 0),
      weight_(store, spec, fmt::format("{}.{}.weight", scope, name), parts_of(scope, layout, "weight", in_),
              {dy_margin_, x_margin_}) {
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
    if (!is_targeted(projection, lora)) continue;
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
  if (x_margin_ > 0) {
    multiply_folded(ops, y, input);
  } else {
    // The adapters' small terms go first and the large product is added to them in fp32.
    // Added last, to an output already rounded to bf16, the smallest would be rounded away.
    if (a_ != nullptr) project_up(ops, y, input.u);
    ops.matmul(y, input.x, weight_.dense(ops).matrix, {.transpose_b = true, .accumulate = a_ != nullptr});
  }
  if (!in_.is_whole()) tensor_group_.all_reduce(y, Stream::compute);
  if (bias_ != nullptr) ops.add_bias(y, bias_->value);
}

Buffer Linear::backward(Ops& ops, const Pass& pass, Tensor dy, const Input& input) const {
  const Range range(name_);
  Buffer dx = input_needs_gradient_ ? temporary(ops, "linear input gradient", dy.dtype(), input.x.shape()) : Buffer();
  const bool folds = dy_margin_ > 0;
  if (a_ != nullptr) {
    const Buffer du = temporary(ops, "lora u gradient", dy.dtype(), input.u.shape());
    project_up_backward(ops, du, dy, input.u);
    project_down_backward(ops, pass, folds ? Tensor() : Tensor(dx), du, input.x);
    if (dx && folds) multiply_folded_backward(ops, dx, dy, du);
  }
  if (dx && !folds) ops.matmul(dx, dy, weight_.dense(ops).matrix, {.accumulate = a_ != nullptr});
  if (dx && in_.is_whole()) tensor_group_.all_reduce(dx, Stream::compute);
  if (weight_.gradient()) ops.matmul(weight_.gradient(), dy, input.x, {.transpose_a = true, .accumulate = true});
  if (bias_ != nullptr && bias_->gradient) ops.add_column_sums(bias_->gradient, dy);
  return dx;
}

// y = [x | u] · [W | B]ᵀ
void Linear::multiply_folded(Ops& ops, Tensor y, const Input& input) const {
  const BaseWeight::Dense w_b = weight_.dense(ops, {0, x_margin_});
  const Tensor b = w_b.matrix.slice_cols(in_.count, x_margin_);
  int64_t zeros = b.elements();
  for (const Output& output : outputs_) zeros -= output.b != nullptr ? output.width * rank_ : 0;
  if (zeros > 0) ops.fill(b, 0);
  for (const Output& output : outputs_) {
    if (output.b == nullptr) continue;
    ops.convert(b.slice_rows(output.first_column, output.width).slice_cols(output.first_u, rank_), output.b->value);
  }
  ops.matmul(y, side_by_side(ops, input.x, input.u, x_margin_), w_b.matrix, {.transpose_b = true, .zeros = zeros});
}

// dx = [dy | du] · [W ; A]
void Linear::multiply_folded_backward(Ops& ops, Tensor dx, Tensor dy, ConstTensor du) const {
  const BaseWeight::Dense w_a = weight_.dense(ops, {dy_margin_, 0});
  const Tensor zeros = w_a.matrix.slice_rows(dy.cols() + du.cols(), dy_margin_ - du.cols());
  ops.convert(w_a.matrix.slice_rows(dy.cols(), du.cols()), a_->value);
  if (zeros.rows() > 0) ops.fill(zeros, 0);
  ops.matmul(dx, side_by_side(ops, dy, du, dy_margin_), w_a.matrix, {.zeros = zeros.elements()});
}

// Overwrites y with the adapters' terms, u · Bᵀ.
void Linear::project_up(Ops& ops, Tensor y, ConstTensor u) const {
  for (const Output& output : outputs_) {
    const Tensor columns = y.slice_cols(output.first_column, output.width);
    if (output.b == nullptr) {
      ops.fill(columns, 0);
    } else {
      ops.matmul(columns, u.slice_cols(output.first_u, rank_), output.b->value, {.transpose_b = true});
    }
  }
}

// Adds to B's gradient. du = scale · dy · B, which is the gradient of u before its scale.
void Linear::project_up_backward(Ops& ops, Tensor du, ConstTensor dy, ConstTensor u) const {
  for (const Output& output : outputs_) {
    if (output.b == nullptr) continue;
    const ConstTensor columns = dy.slice_cols(output.first_column, output.width);
    ops.matmul(output.b->gradient, columns, u.slice_cols(output.first_u, rank_),
               {.transpose_a = true, .accumulate = true});
    ops.matmul(du.slice_cols(output.first_u, rank_), columns, output.b->value, {.scale = scale_});
  }
}

// u = scale · dropout(x) · Aᵀ. One product serves every adapter, unless dropout gives each its own input, as in PEFT.
// The scale goes here, before u is rounded, since on a copy of B it would be one more rounding.
void Linear::project_down(Ops& ops, const Pass& pass, const Input& input) const {
  const MatmulOptions options{.transpose_b = true, .scale = scale_};
  if (!drops(pass)) {
    ops.matmul(input.u, input.x, a_->value, options);
    return;
  }
  const Buffer dropped = temporary(ops, "lora dropout", input.x.dtype(), input.x.shape());
  for (const Output& output : outputs_) {
    if (output.b == nullptr) continue;
    ops.dropout(dropped, input.x, pass.examples, pass.positions, mask(pass, output));
    ops.matmul(input.u.slice_cols(output.first_u, rank_), dropped, a_->value.slice_rows(output.first_u, rank_),
               options);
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
