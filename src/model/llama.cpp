#include "temper/model/llama.hpp"

#include <algorithm>

#include "temper/model/rope.hpp"

namespace temper {
namespace {

constexpr int64_t kChunkMultiple = 64;  // rows of logits, so that chunks fill a product's tiles
constexpr int64_t kLogitsMultiple = 8;  // columns, so that rows stay 16-byte aligned with a vocabulary such as 32001

const Parameter& declare_token_table(ParameterStore& store, const ModelSpec& spec, const std::string& name) {
  return store.declare(
      {name, ParameterKind::matrix, spec.trains_base(), spec.llama.hidden, {{name, spec.llama.vocabulary}}});
}

}  // namespace

Llama::Llama(Ops& ops, ModelSpec spec) : ops_(ops), spec_(std::move(spec)), store_(spec_.dtype) {
  const LlamaConfig& config = spec_.llama;
  store_.begin_unit("embedding");
  embedding_ = &declare_token_table(store_, spec_, kEmbeddingTensor);
  for (int layer = 0; layer < config.layers; ++layer) {
    store_.begin_unit(fmt::format("layer {}", layer));
    blocks_.emplace_back(store_, spec_, fmt::format("model.layers.{}", layer));
  }
  store_.begin_unit("head");
  final_norm_ = &declare_norm(store_, spec_, "model.norm");
  head_ = config.tied_embeddings ? embedding_ : &declare_token_table(store_, spec_, kHeadTensor);
  store_.allocate(ops);

  angles_ =
      ops.arena().allocate("rope angles", Category::parameters, DType::f32, {spec_.longest_example, config.heads.dim});
  const std::vector<float> angles = rope_angles(config.rope, config.heads.dim, spec_.longest_example);
  ops.runtime().upload(angles_.data(), angles.data(), angles_.bytes());
}

void Llama::accumulate_gradients(const Pass& pass, Tensor loss_sum, float gradient_scale) const {
  const int layers = spec_.llama.layers;
  const Buffer dres = activation(ops_, "residual gradient", spec_.dtype, {pass.rows(), spec_.llama.hidden});
  std::vector<Block::Activations> saved;
  saved.reserve(layers);
  {
    const Range phase("forward");
    for (const Block& block : blocks_) saved.push_back(block.allocate(ops_, pass.rows()));
    const Buffer last = activation(ops_, "x", spec_.dtype, dres.shape());
    ops_.gather_rows(saved.front().x, embedding_->value, pass.ids);
    for (int i = 0; i < layers; ++i) {
      const Range layer("layer", i);
      const Tensor branch = i + 1 < layers ? saved[i + 1].x : last;
      blocks_[i].forward(ops_, pass, angles_, branch, saved[i], i > 0 ? ConstTensor(saved[i - 1].h) : ConstTensor());
    }
    head(pass, loss_sum, dres, last, saved.back().h, gradient_scale);
  }
  const Range phase("backward");
  for (int i = layers - 1; i >= 0; --i) {
    const Range layer("layer", i);
    blocks_[i].backward(ops_, pass, angles_, dres, saved.back());
    saved.pop_back();
  }
  if (embedding_->gradient) ops_.scatter_add_rows(embedding_->gradient, dres, pass.ids, pass.rows_by_id);
}

// The loss of logits = norm(x + skip) · headᵀ, and dres = its gradient. Only rows with a target get logits, a chunk
// at a time, and each chunk's backward follows at once, so [N, vocabulary] never exists.
void Llama::head(const Pass& pass, Tensor loss_sum, Tensor dres, Tensor x, ConstTensor skip,
                 float gradient_scale) const {
  const Range range("head");
  const DType dtype = spec_.dtype;
  const int64_t width = round_up(spec_.llama.vocabulary, kLogitsMultiple);
  const int64_t fitting = ops_.traits().logits_bytes / (width * size_of(dtype)) / kChunkMultiple * kChunkMultiple;
  // Sized by rows and not by targets, so that a pass's memory depends on its length alone.
  const int64_t chunk = std::min(pass.rows(), std::max(fitting, kChunkMultiple));

  const Buffer normed = temporary(ops_, "final norm", dtype, x.shape());
  const Buffer dnormed = temporary(ops_, "final norm gradient", dtype, x.shape());
  const Buffer rstd = temporary(ops_, "final rstd", DType::f32, {1, pass.rows()});
  const Buffer chunk_rows = temporary(ops_, "head input", dtype, {chunk, x.cols()});
  const Buffer chunk_logits = temporary(ops_, "logits", dtype, {chunk, width});
  const Buffer chunk_losses = temporary(ops_, "token losses", DType::f32, {1, chunk});

  ops_.rmsnorm(normed, rstd, x, skip, final_norm_->value, static_cast<float>(spec_.llama.norm_eps));
  ops_.fill(dnormed, 0);
  for (int64_t first = 0; first < pass.target_count(); first += chunk) {
    const int64_t count = std::min(chunk, pass.target_count() - first);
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
  ops_.fill(dres, 0);
  ops_.rmsnorm_backward(dres, final_norm_->gradient, dnormed, x, rstd, final_norm_->value);
}

}  // namespace temper
