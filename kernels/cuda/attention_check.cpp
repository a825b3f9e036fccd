#include "kernels/cuda/attention_check.hpp"

#include "kernels/cuda/attention_cudnn.hpp"
#include "kernels/cuda/attention_filler.hpp"
#include "kernels/cuda/attention_flash.hpp"
#include "kernels/cuda/attention_portable.hpp"
#include "kernels/cuda/attention_sizes.hpp"
#include "kernels/cuda/self_check.hpp"
#include "kernels/cuda/shared_library.hpp"

namespace temper::cuda {
namespace {

constexpr RowGaps kGaps{.out = 24, .dout = 8};

// The flash kernels, called as CudnnAttention is.
struct FlashPath {
  static std::string name() { return "the flash kernel"; }

  void forward(Tensor out, Tensor lse, ConstTensor qkv, const Sequences& sequences, Heads heads,
               Tensor /*workspace*/) const {
    flash_attention(out, lse, qkv, sequences, heads, stream);
  }

  void backward(const AttentionGradients& d, ConstTensor dout, ConstTensor qkv, ConstTensor out, ConstTensor lse,
                const Sequences& sequences, Heads heads, Tensor workspace) const {
    flash_attention_backward(d, dout, qkv, out, lse, sequences, heads, workspace, stream);
  }

  cudaStream_t stream;
};

template <class Path>
void check_against_portable(Path& path, Heads heads, const std::vector<int32_t>& starts, RowGaps gaps,
                            cudaStream_t stream) {
  constexpr float kTolerance = 2e-2F;  // tensor cores take p and ds as bf16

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

  path.forward(got.out, got.lse, qkv, sequences, heads, workspace);
  portable_attention(wanted.out, wanted.lse, qkv, sequences, heads, stream);
  zero_filler({got.out, got.lse, wanted.out, wanted.lse}, sequences, stream);
  scratch.expect_close(path.name(), "out", got.out_and_gaps, wanted.out_and_gaps, kTolerance);
  scratch.expect_close(path.name(), "lse", got.lse, wanted.lse, 1e-3F);

  path.backward(got.d, dout, qkv, got.out, got.lse, sequences, heads, workspace);
  portable_attention_backward(wanted.d, dout, qkv, wanted.out, wanted.lse, sequences, heads, workspace, stream);
  zero_filler({got.d.q, got.d.k, got.d.v, wanted.d.q, wanted.d.k, wanted.d.v}, sequences, stream);
  scratch.expect_close(path.name(), "dq", got.d.q, wanted.d.q, kTolerance);
  scratch.expect_close(path.name(), "dk", got.d.k, wanted.d.k, kTolerance);
  scratch.expect_close(path.name(), "dv", got.d.v, wanted.d.v, kTolerance);
}

}  // namespace

// Each head size has its own kernels. Both first examples take several warps, and use both buffers of every step.
void check_flash(cudaStream_t stream) {
  const FlashPath flash{stream};
  check_against_portable(flash, {2, 1, 128}, {0, 37, 40}, kGaps, stream);
  check_against_portable(flash, {1, 1, 64, 12}, {0, 70}, {}, stream);
}

// cuDNN has one graph with grouped queries, one without and one with a window. Each is tried at Llama's head size.
CudnnFaults check_cudnn(CudnnAttention& library, cudaStream_t stream) {
  CudnnFaults faults;
  // Gaps are the harder case, so only a failure with them costs the compiles of a graph without.
  const auto check_graph = [&](Heads heads, const std::vector<int32_t>& starts) {
    if (faults.gaps) return check_against_portable(library, heads, starts, {}, stream);
    try {
      check_against_portable(library, heads, starts, kGaps, stream);
    } catch (const LibraryError& error) {
      check_against_portable(library, heads, starts, {}, stream);
      faults.gaps = fmt::format("with gaps between rows, {}", error.what());
    }
  };

  // Uneven lengths that include 1, leave spare slots, and take two calls where cuDNN pads.
  check_graph({4, 2, 128}, {0, 5, 6, 72, 75, 82});
  // An example that crosses cuDNN's tile of 128, and one whose tile would reach past the tensors' end.
  check_graph({2, 2, 128}, {0, 131, 134});
  try {
    // Grouped, as Mistral's and Qwen's heads are. The window is short enough for one key more or less to show.
    check_graph({2, 1, 128, 12}, {0, 131, 134});
  } catch (const LibraryError& error) {
    faults.window = fmt::format("with a sliding window, {}", error.what());
  }
  return faults;
}

}  // namespace temper::cuda
