// A row of logits is read from memory for its maximum, then twice from the L2 cache. The exponential is worked out on
// both of those passes, since bf16 logits could not hold it in between.
#include <cmath>
#include <limits>

#include "kernels/cpu/kernels.hpp"
#include "kernels/cpu/simd.hpp"

namespace temper::cpu {
namespace {

float largest_logit(In logits, int64_t count) {
  constexpr float kLowest = -std::numeric_limits<float>::infinity();
  Vec peaks = splat(kLowest);
  for_vectors(
      count, [&](int64_t i, int lanes) { peaks = larger(first_lanes(load(logits, i, lanes), lanes, kLowest), peaks); });
  float peak = kLowest;
  for (int lane = 0; lane < kLanes; ++lane) peak = std::fmax(peak, peaks[lane]);
  return peak;
}

}  // namespace

void CpuKernels::cross_entropy(Tensor losses, Tensor logits, ConstTensor targets, float gradient_scale) {
  threads_.for_rows(logits.shape(), [&](int64_t row) {
    const FlushDenormals flush;
    const Out values = Out(logits).at(row);
    const int32_t target = targets.as<int32_t>()[row];
    const float peak = largest_logit(values, logits.cols());
    const auto weight = [=](int64_t i, int lanes) { return exp_nonpositive(load(values, i, lanes) - peak); };
    const double total = sum_vectors(logits.cols(), weight);

    losses.as<float>()[row] = static_cast<float>(std::log(total) + (double{peak} - load(values, target, 1)[0]));
    if (gradient_scale == 0) return;
    const auto target_gradient = static_cast<float>(gradient_scale * (weight(target, 1)[0] / total - 1));
    const auto scale = static_cast<float>(gradient_scale / total);
    for_vectors(logits.cols(), [=](int64_t i, int lanes) { store(values, i, weight(i, lanes) * scale, lanes); });
    store(values, target, splat(target_gradient), 1);
  });
}

}  // namespace temper::cpu
