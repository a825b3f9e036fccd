#include "kernels/cuda/cudnn_layout.hpp"

#include "kernels/cuda/attention_sizes.hpp"

namespace temper::cuda {
namespace {

// Up to 128, cuDNN picks another forward kernel on sm_100, so the self-check would not try the one that trains.
// Where cuDNN packs, a longer bound costs no memory.
int64_t length_bucket(int64_t length, bool padded) { return size_bucket(length, padded ? 128 : 256); }

// Ampere's kernels, which sm_120 also runs, cannot pack their backward buffers; nor can any unless 16 divides D.
bool cudnn_pads(int dim, int sm_version) { return sm_version / 10 == 8 || sm_version / 10 == 12 || dim % 16 != 0; }

}  // namespace

bool cudnn_serves_head_size(int dim, int sm_version) {
  return dim % 8 == 0 && dim <= (sm_version / 10 == 9 ? 256 : 128);
}

std::vector<CudnnCall> cudnn_calls(const Sequences& sequences, int64_t rows, Heads heads, bool backward, int sm_version,
                                   RowGaps gaps) {
  const bool padded = cudnn_pads(heads.dim, sm_version);
  const int64_t capacity = token_capacity(rows);
  const int window = window_hides_keys(heads, sequences) ? heads.window : 0;
  // A power of two, as every count of slots is.
  const auto most_slots = [&](int64_t longest) {
    const int64_t fitting = padded ? std::min<int64_t>(capacity / longest, kMostCudnnSlots) : kMostCudnnSlots;
    return static_cast<int>(std::bit_floor(static_cast<uint64_t>(fitting)));
  };

  std::vector<CudnnCall> calls;
  for (int first = 0; first < sequences.count(); first += calls.back().count) {
    int count = 1;
    int64_t longest = length_bucket(sequences.length(first), padded);
    for (; first + count < sequences.count(); ++count) {
      const int64_t with_next = std::max(longest, length_bucket(sequences.length(first + count), padded));
      if (count + 1 > most_slots(with_next)) break;
      longest = with_next;
    }
    constexpr int kLeastSlots = 8;
    const int slots = std::min(static_cast<int>(size_bucket(count, kLeastSlots)), most_slots(longest));
    calls.push_back({first,
                     count,
                     {backward, heads.query, heads.key_value, heads.dim, slots, longest, padded,
                      backward && !padded ? capacity : 0, window, gaps}});
  }
  return calls;
}

CudnnGraph cudnn_graph(const CudnnShape& shape) {
  using enum CudnnUid;
  const Heads heads{shape.query_heads, shape.key_heads, shape.dim};
  const int64_t slots = shape.slots;
  const int64_t longest = shape.longest;
  CudnnGraph graph{shape.backward, 1 / std::sqrt(static_cast<float>(heads.dim)), shape.token_capacity, shape.window};

  const auto add_list = [&](CudnnUid uid, CudnnType type, int64_t size) {
    graph.tensors[uid] = {type, {size, 1, 1, 1}, {1, 1, 1, 1}};
  };
  // `row` elements for each token, of which this tensor has head_count · dim.
  const auto add_packed = [&](CudnnUid uid, CudnnUid offsets, CudnnType type, int head_count, int dim, int64_t row) {
    graph.tensors[uid] = {type, {slots, head_count, longest, dim}, {longest * row, dim, row, 1}, offsets};
    add_list(offsets, CudnnType::i64, slots + 1);
  };

  add_list(query_lengths, CudnnType::i32, slots);
  add_list(key_lengths, CudnnType::i32, slots);
  add_packed(q, q_offsets, CudnnType::bf16, heads.query, heads.dim, heads.qkv_width());
  add_packed(k, k_offsets, CudnnType::bf16, heads.key_value, heads.dim, heads.qkv_width());
  add_packed(v, v_offsets, CudnnType::bf16, heads.key_value, heads.dim, heads.qkv_width());
  add_packed(out, out_offsets, CudnnType::bf16, heads.query, heads.dim, heads.query_width() + shape.gaps.out);
  if (shape.padded) {
    graph.tensors[stats] = {CudnnType::f32, {slots, heads.query, longest, 1}, {heads.query * longest, longest, 1, 1}};
  } else {
    add_packed(stats, stats_offsets, CudnnType::f32, heads.query, 1, heads.query);
  }
  if (shape.backward) {
    add_packed(dout, dout_offsets, CudnnType::bf16, heads.query, heads.dim, heads.query_width() + shape.gaps.dout);
    add_packed(dq, dq_offsets, CudnnType::bf16, heads.query, heads.dim, heads.query_width());
    add_packed(dk, dk_offsets, CudnnType::bf16, heads.key_value, heads.dim, heads.key_width());
    add_packed(dv, dv_offsets, CudnnType::bf16, heads.key_value, heads.dim, heads.key_width());
  }
  return graph;
}

int64_t cudnn_workspace_offset(const CudnnShape& shape) {
  const int64_t stats = shape.padded ? shape.longest * shape.slots * shape.query_heads : 0;
  return kCudnnStatsOffset + round_up(stats * size_of(DType::f32), 256);
}

}  // namespace temper::cuda
