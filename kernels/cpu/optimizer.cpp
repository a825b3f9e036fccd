// The gradient norm and AdamW. Both are bound by memory.
#include <cmath>
#include <numeric>

#include "kernels/cpu/blocks.hpp"
#include "kernels/cpu/kernels.hpp"
#include "kernels/cpu/workspace.hpp"

namespace temper::cpu {
namespace {

constexpr int64_t kUpdateRun = 512;  // elements, whose fp32 copies stay in the L1 cache

// A run of optimizer state as fp32: the tensor's own memory, or a copy if that is bf16.
class StateRun {
 public:
  StateRun(Tensor tensor, int64_t first, int64_t count) : stored_(Out(tensor).at(0, first)), count_(count) {
    if (stored_.narrow) copy_block(Out(copy_, 0), stored_, {1, count});
  }

  float* values() { return stored_.narrow ? copy_ : stored_.floats(); }

  // Rounds a copy back, with the 16 bits of each element's noise that start at `shift`.
  void write_back(const uint64_t* noise, int shift) {
    if (!stored_.narrow) return;
    auto* to = reinterpret_cast<BFloat16*>(stored_.data);
#pragma omp simd
    for (int64_t i = 0; i < count_; ++i) {
      // Noise could carry out of a NaN's bits and leave a number.
      const uint32_t bits = std::isfinite(copy_[i]) ? static_cast<uint32_t>(noise[i] >> shift) : 0;
      to[i].bits = round_to_bf16_stochastic(copy_[i], bits).bits;
    }
  }

 private:
  Out stored_;
  int64_t count_;
  float copy_[kUpdateRun];
};

void update_run(const AdamWState& state, AdamWUpdate update, float gradient_scale, int64_t first, int64_t count) {
  const Tensor updated = state.master ? state.master : state.weight;
  StateRun weight(updated, first, count);
  StateRun m(state.m, first, count);
  StateRun v(state.v, first, count);
  float* weights = weight.values();
  float* ms = m.values();
  float* vs = v.values();
  float* gradients = state.gradient.as<float>() + first;
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) {
    update.apply(weights[i], ms[i], vs[i], gradients[i] * gradient_scale);
    gradients[i] = 0;
  }

  if (state.master) copy_block(Out(state.weight).at(0, first), In(weights, 0), {1, count});
  if (updated.dtype() == DType::f32 && state.m.dtype() == DType::f32) return;
  uint64_t noise[kUpdateRun];
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) noise[i] = update.noise(first + i);
  weight.write_back(noise, 0);
  m.write_back(noise, 16);
  v.write_back(noise, 32);
}

}  // namespace

// The parts depend on the length alone.
void CpuKernels::add_sum(Tensor total, ConstTensor x, Summand summand, Tensor workspace) {
  const int64_t length = round_up(ceil_div(x.elements(), kMostPartialSums), Threads::kGrain);
  const int64_t parts = ceil_div(x.elements(), length);
  auto* sums = workspace.as<double>();
  threads_.for_tasks(parts, [&](int64_t part, int /*thread*/) {
    const float* values = x.as<float>() + part * length;
    sums[part] = sum_vectors(std::min(length, x.elements() - part * length), [=](int64_t i, int lanes) {
      const Vec value = load(values + i, lanes);
      return summand == Summand::square ? value * value : value;
    });
  });
  *total.as<float>() = static_cast<float>(std::accumulate(sums, sums + parts, double{*total.as<float>()}));
}

void CpuKernels::adamw(const AdamWState& state, ConstTensor squared_norm, const AdamWUpdate& update) {
  const float squares = *squared_norm.as<float>();
  if (!std::isfinite(squares)) {
    fill(state.gradient, 0);
    return;
  }
  const float gradient_scale = update.gradient_scale(squares);
  threads_.for_spans(state.gradient.shape(), [&](int64_t /*row*/, int64_t first, int64_t count) {
    for (int64_t done = 0; done < count; done += kUpdateRun) {
      update_run(state, update, gradient_scale, first + done, std::min(kUpdateRun, count - done));
    }
  });
}

}  // namespace temper::cpu
