#include "kernels/cuda/attention_cudnn.hpp"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/shared_library.hpp"
#include "temper/core/text.hpp"

namespace temper::cuda {
namespace {

constexpr int kStatsThreads = 128;  // divides every CudnnShape::longest

// The tables for `count` sequences in `slots` slots. They are made here so that the host has nothing to copy.
// Launch: one block, a thread for each slot and one for the end; latency-bound.
__global__ void cudnn_tables_kernel(CudnnTables* tables, const int32_t* starts, int count, int slots, Heads heads,
                                    RowGaps gaps) {
  const int slot = static_cast<int>(threadIdx.x);
  const int64_t token = starts[slot < count ? slot : count];
  tables->qkv[slot] = token * heads.qkv_width();
  tables->out[slot] = token * (heads.query_width() + gaps.out);
  tables->dout[slot] = token * (heads.query_width() + gaps.dout);
  tables->query[slot] = token * heads.query_width();
  tables->key[slot] = token * heads.key_width();
  tables->stats[slot] = token * heads.query;
  if (slot < slots) tables->lengths[slot] = slot < count ? starts[slot + 1] - starts[slot] : 0;
}

// These two move lse between our [tokens, heads] and cuDNN's [slots, heads, longest], whose padding becomes zero.
// Bytes:  4 for each token and head, each way; latency-bound.
// Launch: (longest / 128, slots) blocks of 128 threads, a thread for each place in a slot.
__global__ void pad_stats_kernel(float* padded, const float* lse, const int32_t* starts, int count, int heads) {
  const int slot = static_cast<int>(blockIdx.y);
  const int64_t longest = int64_t{gridDim.x} * kStatsThreads;
  const int64_t place = int64_t{blockIdx.x} * kStatsThreads + threadIdx.x;
  const bool is_token = slot < count && starts[slot] + place < starts[slot + 1];
  for (int head = 0; head < heads; ++head) {
    padded[(slot * heads + head) * longest + place] = is_token ? lse[(starts[slot] + place) * heads + head] : 0.0F;
  }
}

__global__ void pack_stats_kernel(float* lse, const float* padded, const int32_t* starts, int count, int heads) {
  const int slot = static_cast<int>(blockIdx.y);
  const int64_t longest = int64_t{gridDim.x} * kStatsThreads;
  const int64_t place = int64_t{blockIdx.x} * kStatsThreads + threadIdx.x;
  if (slot >= count || starts[slot] + place >= starts[slot + 1]) return;
  for (int head = 0; head < heads; ++head) {
    lse[(starts[slot] + place) * heads + head] = padded[(slot * heads + head) * longest + place];
  }
}

LaunchShape stats_shape(const CudnnShape& shape) {
  return {dim3(shape.longest / kStatsThreads, shape.slots), kStatsThreads};
}

float* padded_stats(Tensor workspace) { return reinterpret_cast<float*>(workspace.data() + kCudnnStatsOffset); }

const int32_t* starts_of(const CudnnCall& call, const Sequences& sequences) {
  return sequences.starts.as<int32_t>() + call.first;
}

int64_t gap_of(ConstTensor tensor) { return tensor.stride() - tensor.cols(); }

CudnnBindings bind_forward(ConstTensor out, ConstTensor lse, ConstTensor qkv, Heads heads) {
  return {{CudnnUid::q, qkv.data()},
          {CudnnUid::k, qkv.slice_cols(heads.query_width(), heads.key_width()).data()},
          {CudnnUid::v, qkv.slice_cols(heads.query_width() + heads.key_width(), heads.key_width()).data()},
          {CudnnUid::out, out.data()},
          {CudnnUid::stats, lse.data()}};
}

}  // namespace

void CudnnAttention::forward(Tensor out, Tensor lse, ConstTensor qkv, const Sequences& sequences, Heads heads,
                             Tensor workspace) {
  for (const CudnnCall& call :
       cudnn_calls(sequences, qkv.rows(), heads, /*backward=*/false, context_.sm_version, {.out = gap_of(out)})) {
    const CudnnPlan& plan = plan_for(call.shape, workspace.bytes());
    execute(call, plan, bind_forward(out, lse, qkv, heads), sequences, heads, workspace);
    if (call.shape.padded) {
      launch(pack_stats_kernel, stats_shape(call.shape), context_.stream, lse.as<float>(), padded_stats(workspace),
             starts_of(call, sequences), call.count, heads.query);
    }
  }
}

void CudnnAttention::backward(const AttentionGradients& d, ConstTensor dout, ConstTensor qkv, ConstTensor out,
                              ConstTensor lse, const Sequences& sequences, Heads heads, Tensor workspace) {
  CudnnBindings bindings = bind_forward(out, lse, qkv, heads);
  bindings[CudnnUid::dout] = dout.data();
  bindings[CudnnUid::dq] = d.q.data();
  bindings[CudnnUid::dk] = d.k.data();
  bindings[CudnnUid::dv] = d.v.data();
  for (const CudnnCall& call :
       cudnn_calls(sequences, qkv.rows(), heads, /*backward=*/true, context_.sm_version, {gap_of(out), gap_of(dout)})) {
    const CudnnPlan& plan = plan_for(call.shape, workspace.bytes());
    if (call.shape.padded) {
      launch(pad_stats_kernel, stats_shape(call.shape), context_.stream, padded_stats(workspace), lse.as<float>(),
             starts_of(call, sequences), call.count, heads.query);
    }
    execute(call, plan, bindings, sequences, heads, workspace);
  }
}

const CudnnPlan& CudnnAttention::plan_for(const CudnnShape& shape, int64_t workspace_bytes) {
  const auto [known, is_new] = plans_.try_emplace(shape);
  Attempt& attempt = known->second;
  if (is_new) {
    try {
      attempt.plan = cudnn_->build(cudnn_graph(shape));
    } catch (const LibraryError& error) {
      attempt.refusal = error.what();
    }
  }
  if (!attempt.plan) throw LibraryError("{}", attempt.refusal);
  const int64_t needed = cudnn_workspace_offset(shape) + attempt.plan->workspace_bytes();
  if (needed > workspace_bytes) {
    throw LibraryError("{} wants a workspace of {} for {} sequences of {} tokens, and {} was planned", name(),
                       format_bytes(needed), shape.slots, shape.longest, format_bytes(workspace_bytes));
  }
  return *attempt.plan;
}

void CudnnAttention::execute(const CudnnCall& call, const CudnnPlan& plan, CudnnBindings bindings,
                             const Sequences& sequences, Heads heads, Tensor workspace) const {
  using enum CudnnUid;
  auto* tables = workspace.as<CudnnTables>();
  launch(cudnn_tables_kernel, {1, static_cast<unsigned>(call.shape.slots + 1)}, context_.stream, tables,
         starts_of(call, sequences), call.count, call.shape.slots, heads, call.shape.gaps);
  for (const CudnnUid uid : {query_lengths, key_lengths}) bindings[uid] = tables->lengths;
  for (const CudnnUid uid : {q_offsets, k_offsets, v_offsets}) bindings[uid] = tables->qkv;
  for (const CudnnUid uid : {dk_offsets, dv_offsets}) bindings[uid] = tables->key;
  bindings[out_offsets] = tables->out;
  bindings[dout_offsets] = tables->dout;
  bindings[dq_offsets] = tables->query;
  bindings[stats_offsets] = tables->stats;
  if (call.shape.padded) bindings[stats] = padded_stats(workspace);
  std::byte* const its_part = workspace.data() + cudnn_workspace_offset(call.shape);
  if (plan.needs_zeroed_workspace()) {
    check(cudaMemsetAsync(its_part, 0, plan.workspace_bytes(), context_.stream), "cudaMemsetAsync");
  }
  plan.execute(bindings, its_part);
}

}  // namespace temper::cuda
