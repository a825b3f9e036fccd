#include "kernels/cuda/attention.hpp"

#include "kernels/cuda/attention_cudnn.hpp"
#include "kernels/cuda/attention_portable.hpp"
#include "kernels/cuda/attention_sizes.hpp"
#include "kernels/cuda/check.hpp"
#include "kernels/cuda/self_check.hpp"

namespace temper::cuda {
namespace {

void zero_filler(std::initializer_list<Tensor> tensors, const Sequences& sequences, cudaStream_t stream) {
  for (const Tensor& tensor : tensors) {
    const Tensor filler = tensor.slice_rows(sequences.tokens(), tensor.rows() - sequences.tokens());
    if (filler.rows() == 0) continue;
    const int64_t size = size_of(filler.dtype());
    check(cudaMemset2DAsync(filler.data(), filler.stride() * size, 0, filler.cols() * size, filler.rows(), stream),
          "cudaMemset2DAsync");
  }
}

void check_against_portable(CudnnAttention& library, Heads heads, const std::vector<int32_t>& starts, RowGaps gaps,
                            cudaStream_t stream) {
  constexpr float kTolerance = 2e-2F;  // cuDNN rounds p and ds to bf16, as well as its results

  const int64_t rows = round_up(starts.back(), kRowMultiple);
  SelfCheck scratch(stream);
  const Sequences sequences{scratch.integers(starts), starts};
  const Tensor qkv = scratch.random(DType::bf16, {rows, heads.qkv_width()}, 2);
  const Tensor dout =
      scratch.random(DType::bf16, {rows, heads.query_width() + gaps.dout}, 1).slice_cols(0, heads.query_width());
  const Tensor workspace =
      scratch.blank(DType::u8, {1, attention_workspace_bytes({rows, heads, DType::bf16, /*backward=*/true})});
  const Tensor stale = scratch.random(DType::bf16, {rows, heads.query_width() + gaps.out}, 0.5F);

  struct Results {
    Tensor out_and_gaps;
    Tensor out;
    Tensor lse;
    AttentionGradients d;
  };
  const auto results = [&] {
    const auto rows_of = [&](DType dtype, int64_t width) { return scratch.blank(dtype, {rows, width}); };
    const Tensor out_and_gaps = scratch.copy(stale);
    return Results{out_and_gaps,
                   out_and_gaps.slice_cols(0, heads.query_width()),
                   rows_of(DType::f32, heads.query),
                   {rows_of(DType::bf16, heads.query_width()), rows_of(DType::bf16, heads.key_width()),
                    rows_of(DType::bf16, heads.key_width())}};
  };
  const Results got = results();
  const Results wanted = results();

  library.forward(got.out, got.lse, qkv, sequences, heads, workspace);
  portable_attention(wanted.out, wanted.lse, qkv, sequences, heads, stream);
  zero_filler({got.out, got.lse, wanted.out, wanted.lse}, sequences, stream);
  scratch.expect_close(library.name(), "out", got.out_and_gaps, wanted.out_and_gaps, kTolerance);
  scratch.expect_close(library.name(), "lse", got.lse, wanted.lse, 1e-3F);

  library.backward(got.d, dout, qkv, got.out, got.lse, sequences, heads, workspace);
  portable_attention_backward(wanted.d, dout, qkv, wanted.out, wanted.lse, sequences, heads, workspace, stream);
  zero_filler({got.d.q, got.d.k, got.d.v, wanted.d.q, wanted.d.k, wanted.d.v}, sequences, stream);
  scratch.expect_close(library.name(), "dq", got.d.q, wanted.d.q, kTolerance);
  scratch.expect_close(library.name(), "dk", got.d.k, wanted.d.k, kTolerance);
  scratch.expect_close(library.name(), "dv", got.d.v, wanted.d.v, kTolerance);
}

// cuDNN's backward is a different graph with grouped queries and without, so both are tried, at Llama's head size.
void check_both_graphs(CudnnAttention& library, cudaStream_t stream) {
  // Uneven lengths that include 1, leave spare slots, and take two calls where cuDNN pads.
  check_against_portable(library, {4, 2, 128}, {0, 5, 6, 72, 75, 82}, {.out = 24, .dout = 8}, stream);
  // An example that crosses cuDNN's tile of 128, and one whose tile would reach past the tensors' end.
  check_against_portable(library, {2, 2, 128}, {0, 131, 134}, {}, stream);
}

// A window is yet another graph. Its fault is kept for the first call that has one, since most models never do.
std::optional<std::string> window_fault_of(CudnnAttention& library, cudaStream_t stream) {
  try {
    // Grouped, as Mistral's and Qwen's heads are. The window is short enough for one key more or less to show.
    check_against_portable(library, {2, 1, 128, 12}, {0, 131, 134}, {}, stream);
    return std::nullopt;
  } catch (const LibraryError& error) {
    return fmt::format("with a sliding window, {}", error.what());
  }
}

// The kind of call that this is, if it is one that cuDNN is not meant for.
std::optional<std::string> outside_cudnn(std::initializer_list<ConstTensor> tensors, Heads heads, int sm_version) {
  if (tensors.begin()->dtype() != DType::bf16) return "fp32";
  if (!cudnn_serves_head_size(heads.dim, sm_version)) return fmt::format("head size {}", heads.dim);
  for (const ConstTensor& tensor : tensors) {
    const int row_alignment = tensor.dtype() == DType::bf16 ? 16 : 4;  // lse is read a float at a time
    if (reinterpret_cast<uintptr_t>(tensor.data()) % 16 != 0 ||
        tensor.stride() * size_of(tensor.dtype()) % row_alignment != 0)
      return "tensors not aligned to 16 bytes";
  }
  return std::nullopt;
}

}  // namespace

Attention::Attention(const CudaContext& context) : context_(context), path_("attention", context.options.attention) {
  if (context.options.attention == PathChoice::portable) return;
  if (context.options.attention == PathChoice::flash) throw RunError("this build has no flash attention");
  if (context.options.deterministic) {
    path_.pass_over("deterministic runs");  // cuDNN's deterministic backward wants gigabytes, where it has one
    return;
  }
  try {
    auto library = std::make_unique<CudnnAttention>(context);
    check_both_graphs(*library, context.stream);
    window_fault_ = window_fault_of(*library, context.stream);
    path_.opened(library->name());
    library_ = std::move(library);
  } catch (const LibraryError& error) {
    path_.give_way(error);
  }
}

Attention::~Attention() = default;

template <class Call>
bool Attention::try_library(std::initializer_list<ConstTensor> tensors, const Sequences& sequences, Heads heads,
                            Call call) {
  if (!library_) return false;
  if (const auto kind = outside_cudnn(tensors, heads, context_.sm_version)) {
    path_.pass_over(*kind);
    return false;
  }
  try {
    if (window_fault_ && window_hides_keys(heads, sequences)) throw LibraryError("{}", *window_fault_);
    call();
    path_.served();
    return true;
  } catch (const LibraryError& error) {
    path_.give_way(error);
    return false;
  }
}

void Attention::forward(Tensor out, Tensor lse, ConstTensor qkv, const Sequences& sequences, Heads heads,
                        Tensor workspace) {
  if (!try_library({qkv, out, lse}, sequences, heads,
                   [&] { library_->forward(out, lse, qkv, sequences, heads, workspace); })) {
    portable_attention(out, lse, qkv, sequences, heads, context_.stream);
  }
  zero_filler({out, lse}, sequences, context_.stream);
}

void Attention::backward(const AttentionGradients& d, ConstTensor dout, ConstTensor qkv, ConstTensor out,
                         ConstTensor lse, const Sequences& sequences, Heads heads, Tensor workspace) {
  if (!try_library({qkv, out, lse, dout, d.q, d.k, d.v}, sequences, heads,
                   [&] { library_->backward(d, dout, qkv, out, lse, sequences, heads, workspace); })) {
    portable_attention_backward(d, dout, qkv, out, lse, sequences, heads, workspace, context_.stream);
  }
  zero_filler({d.q, d.k, d.v}, sequences, context_.stream);
}

}  // namespace temper::cuda
