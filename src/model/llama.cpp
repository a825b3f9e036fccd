#include "temper/model/llama.hpp"

#include <algorithm>

#include "temper/model/rope.hpp"

namespace temper {
namespace {

constexpr int64_t kChunkMultiple = 64;  // rows of logits, so that chunks fill a product's tiles
constexpr int64_t kLogitsMultiple = 8;  // columns, so that rows stay 16-byte aligned with a vocabulary such as 32001

constexpr int kEmbeddingUnit = 0;
constexpr int unit_of(int layer) { return 1 + layer; }

const Parameter& declare_token_table(ParameterStore& store, const ModelSpec& spec, const std::string& name) {
  const Region all{Cut::all(spec.llama.vocabulary), Cut::all(spec.llama.hidden)};
  return store.declare({name, ParameterKind::matrix, spec.dtype, spec.trains_base(), {{name, all}}});
}

}  // namespace

Shape logits_chunk_shape(const DeviceTraits& traits, int64_t rows, int64_t vocabulary, DType dtype) {
  const int64_t width = round_up(vocabulary, kLogitsMultiple);
  const int64_t fitting = traits.logits_bytes / (width * size_of(dtype)) / kChunkMultiple * kChunkMultiple;
  return {std::min(rows, std::max(fitting, kChunkMultiple)), width};
}

Llama::Llama(Ops& ops, ModelSpec spec, const Mesh& mesh, const StoreOptions& weights,
             const ActivationPolicy& activations)
    : ops_(ops), spec_(std::move(spec)), policy_(activations), store_(ops, mesh, spec_.dtype, weights) {
  const LlamaConfig& config = spec_.llama;
  head_unit_ = store_.begin_unit("embedding");
  head_ = embedding_ = &declare_token_table(store_, spec_, kEmbeddingTensor);
  if (config.tied_embeddings) final_norm_ = &declare_norm(store_, spec_, "model.norm");
  for (int layer = 0; layer < config.layers; ++layer) {
    store_.begin_unit(fmt::format("layer {}", layer));
    blocks_.emplace_back(store_, spec_, layer);
  }
  if (!config.tied_embeddings) {
    head_unit_ = store_.begin_unit("head");
    final_norm_ = &declare_norm(store_, spec_, "model.norm");
    head_ = &declare_token_table(store_, spec_, kHeadTensor);
  }
  store_.allocate(tour());
  angles_ =
      ops.arena().allocate("rope angles", Category::parameters, DType::f32, {spec_.longest_example, config.heads.dim});
  saved_ = make_saved_activations(ops, blocks_, policy_);
}

void Llama::fill_rope_table() const {
  const std::vector<float> angles = rope_angles(spec_.llama.rope, spec_.llama.heads.dim, spec_.longest_example);
  ops_.runtime().upload(angles_.data(), angles.data(), angles_.bytes());
}

std::vector<Visit> Llama::tour() const {
  std::vector<Visit> visits{{kEmbeddingUnit}};
  for (int i = 0; i < spec_.llama.layers; ++i) visits.push_back({unit_of(i)});
  visits.push_back({.unit = head_unit_, .adds_gradients = true});
  for (int i = spec_.llama.layers - 1; i >= 0; --i) visits.push_back({.unit = unit_of(i), .adds_gradients = true});
  visits.push_back({.unit = kEmbeddingUnit, .reads_values = false, .adds_gradients = true});
  return visits;
}

void Llama::accumulate_gradients(const Pass& pass, Tensor loss_sum, float gradient_scale, bool last_of_step) {
  const Shape shape{pass.rows(), spec_.llama.hidden};
  const Buffer dres = activation(ops_, {"residual gradient"}, spec_.dtype, shape, blocks_.front().dres_margin());
  // The next block needs a block's h, even one that keeps nothing.
  const Buffer carry = policy_.full_layers > 0 ? activation(ops_, {"h"}, spec_.dtype, shape) : Buffer();
  store_.begin_pass(last_of_step);
  {
    const Range phase("forward");
    head(pass, loss_sum, dres, forward(pass, carry), gradient_scale);
  }
  const Range phase("backward");
  backward(pass, dres, carry);
  store_.end_pass();
}

Llama::Residual Llama::forward(const Pass& pass, Tensor carry) {
  Residual x{saved_->begin_pass(pass.rows())};
  store_.acquire(kEmbeddingUnit);
  ops_.gather_rows(x.branch, embedding_->value, pass.ids);
  store_.release(kEmbeddingUnit);
  for (int i = 0; i < spec_.llama.layers; ++i) {
    const Range layer("layer", i);
    store_.acquire(unit_of(i));
    auto [a, next_x] = saved_->begin_forward(i);
    if (!a.h) a.h = carry;
    const std::vector<Buffer> not_kept = blocks_[i].allocate(ops_, a, Recompute::none, i);
    blocks_[i].forward(ops_, pass, angles_, next_x, a, x.skip);
    x = {next_x, a.h};
    saved_->end_forward(i);
    store_.release(unit_of(i));
  }
  return x;
}

void Llama::backward(const Pass& pass, Tensor dres, Tensor carry) {
  for (int i = spec_.llama.layers - 1; i >= 0; --i) {
    const Range layer("layer", i);
    store_.acquire(unit_of(i));
    Block::Activations a = saved_->begin_backward(i);
    if (!a.h) a.h = carry;
    const std::vector<Buffer> not_kept = blocks_[i].allocate(ops_, a, Recompute::none, i);
    blocks_[i].recompute(ops_, pass, angles_, a, policy_.mode_of(i));
    blocks_[i].backward(ops_, pass, angles_, dres, a);
    saved_->end_backward(i);
    store_.release(unit_of(i));
  }
  store_.acquire(kEmbeddingUnit);
  if (embedding_->gradient && store_.mesh().tensor.rank() == 0) {  // the whole group has the same dres
    ops_.scatter_add_rows(embedding_->gradient, dres, pass.ids, pass.rows_by_id);
  }
  store_.release(kEmbeddingUnit);
}

Cut Llama::own_targets(const Pass& pass) const {
  const Communicator& group = store_.mesh().tensor;
  const int64_t first = pass.target_count() * group.rank() / group.size();
  return {first, pass.target_count() * (group.rank() + 1) / group.size() - first, pass.target_count()};
}

// Sized by rows and not by targets, so that a pass's memory depends on its length alone.
Shape Llama::logits_chunk(const Pass& pass) const {
  const int64_t own_rows = ceil_div(pass.rows(), store_.mesh().tensor.size());
  return logits_chunk_shape(ops_.traits(), own_rows, spec_.llama.vocabulary, spec_.dtype);
}

// The loss of logits = norm(x) · headᵀ, and dres = its gradient. Only rows with a target get logits, a chunk at a time,
// and each chunk's backward follows at once, so [N, vocabulary] never exists. A tensor group shares out the targets.
void Llama::head(const Pass& pass, Tensor loss_sum, Tensor dres, const Residual& residual, float gradient_scale) {
  const Range range("head");
  const Tensor x = residual.branch;
  const DType dtype = spec_.dtype;
  const auto [chunk, width] = logits_chunk(pass);

  const Buffer normed = temporary(ops_, "final norm", dtype, x.shape());
  const Buffer dnormed = temporary(ops_, "final norm gradient", dtype, x.shape());
  const Buffer rstd = temporary(ops_, "final rstd", DType::f32, {1, pass.rows()});
  const Buffer chunk_rows = temporary(ops_, "head input", dtype, {chunk, x.cols()});
  const Buffer chunk_logits = temporary(ops_, "logits", dtype, {chunk, width});
  const Buffer chunk_losses = temporary(ops_, "token losses", DType::f32, {1, chunk});

  store_.acquire(head_unit_);
  ops_.rmsnorm(normed, rstd, x, residual.skip, final_norm_->value, static_cast<float>(spec_.llama.norm_eps));
  ops_.fill(dnormed, 0);
  const Cut own = own_targets(pass);
  for (int64_t first = own.first, end = own.first + own.count; first < end; first += chunk) {
    const int64_t count = std::min(chunk, end - first);
    const ConstTensor places = pass.target_rows.slice_cols(first, count);
    const Tensor rows = chunk_rows.slice_rows(0, count);  // then their gradient
    const Tensor logits = chunk_logits.slice_rows(0, count).slice_cols(0, spec_.llama.vocabulary);  // likewise
    const Tensor losses = chunk_losses.slice_cols(0, count);

    ops_.gather_rows(rows, normed, places);
    ops_.matmul(logits, rows, head_->value, {.transpose_b = true});
    ops_.cross_entropy(losses, logits, pass.targets.slice_cols(first, count), gradient_scale);
    ops_.add_sum(loss_sum, losses, Summand::value);
    if (head_->gradient) ops_.matmul(head_->gradient, logits, rows, {.transpose_a = true, .accumulate = true});
    ops_.matmul(rows, logits, head_->value);
    ops_.scatter_add_rows(dnormed, rows, places);
  }
  store_.mesh().tensor.all_reduce(dnormed, Stream::compute);
  ops_.fill(dres, 0);
  ops_.rmsnorm_backward(dres, final_norm_->gradient, dnormed, x, rstd, final_norm_->value);
  store_.release(head_unit_);
}

// Begins a pass that keeps nothing, and takes it through the final norm, whose output it returns. The head's unit is
// then acquired. A block has read its x by the time it writes its branch, so one x and one h serve every block.
Buffer Llama::infer(const Pass& pass, Tensor cache, int64_t past) {
  const Shape shape{pass.rows(), spec_.llama.hidden};
  Buffer normed = temporary(ops_, "final norm", spec_.dtype, shape);
  const Buffer x = activation(ops_, {"x"}, spec_.dtype, shape);
  const Buffer h = activation(ops_, {"h"}, spec_.dtype, shape);
  store_.begin_forward_pass();
  store_.acquire(kEmbeddingUnit);
  ops_.gather_rows(x, embedding_->value, pass.ids);
  store_.release(kEmbeddingUnit);
  for (int i = 0; i < spec_.llama.layers; ++i) {
    const Range layer("layer", i);
    store_.acquire(unit_of(i));
    Block::Activations a{.x = x, .h = h};
    if (cache) a.cache = cache.slice_rows(cache.rows() / spec_.llama.layers * i, past + pass.rows());
    const std::vector<Buffer> rest = blocks_[i].allocate(ops_, a, Recompute::none, i);
    blocks_[i].forward(ops_, pass, angles_, x, a, i > 0 ? ConstTensor(h) : ConstTensor());
    store_.release(unit_of(i));
  }
  const Buffer rstd = temporary(ops_, "final rstd", DType::f32, {1, pass.rows()});
  store_.acquire(head_unit_);
  ops_.rmsnorm(normed, rstd, x, h, final_norm_->value, static_cast<float>(spec_.llama.norm_eps));
  return normed;
}

ConstTensor Llama::token_losses(const Pass& pass, Tensor losses) {
  const Buffer normed = infer(pass, {}, 0);
  const Range range("head");
  const Buffer chunk_logits = temporary(ops_, "logits", spec_.dtype, logits_chunk(pass));
  const int64_t chunk = chunk_logits.rows();
  const Buffer chunk_rows = temporary(ops_, "head input", spec_.dtype, {chunk, normed.cols()});
  const Cut own = own_targets(pass);
  for (int64_t first = own.first, end = own.first + own.count; first < end; first += chunk) {
    const int64_t count = std::min(chunk, end - first);
    const Tensor rows = chunk_rows.slice_rows(0, count);
    const Tensor logits = chunk_logits.slice_rows(0, count).slice_cols(0, spec_.llama.vocabulary);
    ops_.gather_rows(rows, normed, pass.target_rows.slice_cols(first, count));
    ops_.matmul(logits, rows, head_->value, {.transpose_b = true});
    ops_.cross_entropy(losses.slice_cols(first, count), logits, pass.targets.slice_cols(first, count), 0);
  }
  store_.release(head_unit_);
  store_.end_pass();
  return losses.slice_cols(own.first, own.count);
}

Buffer Llama::allocate_cache(int64_t tokens) const {
  return activation(ops_, {"keys and values"}, spec_.dtype, {spec_.llama.layers * tokens, blocks_[0].cache_width()});
}

void Llama::next_logits(const Pass& pass, Tensor logits, Tensor cache, int64_t past) {
  const Buffer normed = infer(pass, cache, past);
  const Range range("head");
  ops_.matmul(logits, normed.slice_rows(pass.rows() - 1, 1), head_->value, {.transpose_b = true});
  store_.release(head_unit_);
  store_.end_pass();
}

}  // namespace temper
