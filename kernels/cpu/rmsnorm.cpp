// Bound by memory: a row is read from there once, and again from the L1 cache.
#include <cmath>

#include "kernels/cpu/kernels.hpp"
#include "kernels/cpu/simd.hpp"

namespace temper::cpu {
namespace {

// dweight += Σ over rows of dy · x · rstd, for a band of columns. A task sums all rows, so no partial sums are shared.
constexpr int64_t kBandCols = 128;

void add_weight_gradient(float* dweight, In dy, In x, const float* rstd, Shape band) {
  constexpr int64_t kRun = 16;  // rows summed in registers
  float total[kBandCols] = {};
  for (int64_t first = 0; first < band.rows; first += kRun) {
    for_vectors(band.cols, [&](int64_t i, int lanes) {
      Vec sum{};
      for (int64_t row = first; row < std::min(band.rows, first + kRun); ++row) {
        sum = mul_add(load(dy.at(row), i, lanes), load(x.at(row), i, lanes) * rstd[row], sum);
      }
      store(total + i, load(total + i) + sum);
    });
  }
  for (int64_t i = 0; i < band.cols; ++i) dweight[i] += total[i];
}

}  // namespace

void CpuKernels::rmsnorm(Tensor y, Tensor rstd, Tensor x, ConstTensor skip, ConstTensor weight, float eps) {
  const int64_t cols = x.cols();
  threads_.for_rows(x.shape(), [&](int64_t row) {
    const Out xs = Out(x).at(row);
    if (skip) {
      for_vectors(cols, [xs, skips = In(skip).at(row)](int64_t i, int lanes) {
        store(xs, i, load(xs, i, lanes) + load(skips, i, lanes), lanes);
      });
    }
    const double squares = sum_vectors(cols, [xs](int64_t i, int lanes) {
      const Vec value = load(xs, i, lanes);
      return value * value;
    });
    const auto scale = static_cast<float>(1 / std::sqrt(squares / static_cast<double>(cols) + eps));
    rstd.as<float>()[row] = scale;
    for_vectors(cols, [xs, scale, ys = Out(y).at(row), weights = In(weight)](int64_t i, int lanes) {
      store(ys, i, load(xs, i, lanes) * scale * load(weights, i, lanes), lanes);
    });
  });
}

void CpuKernels::rmsnorm_backward(Tensor dx, Tensor dweight, ConstTensor dy, ConstTensor x, ConstTensor rstd,
                                  ConstTensor weight, Tensor /*workspace*/) {
  const int64_t cols = x.cols();
  threads_.for_rows(x.shape(), [&](int64_t row) {
    const float scale = rstd.as<float>()[row];
    const auto g = [dys = In(dy).at(row), weights = In(weight)](int64_t i, int lanes) {
      return load(dys, i, lanes) * load(weights, i, lanes);
    };
    const auto u = [xs = In(x).at(row), scale](int64_t i, int lanes) { return load(xs, i, lanes) * scale; };
    const double sum = sum_vectors(cols, [=](int64_t i, int lanes) { return g(i, lanes) * u(i, lanes); });
    const auto mean = static_cast<float>(sum / static_cast<double>(cols));
    for_vectors(cols, [=, dxs = Out(dx).at(row)](int64_t i, int lanes) {
      store(dxs, i, load(dxs, i, lanes) + scale * (g(i, lanes) - u(i, lanes) * mean), lanes);
    });
  });
  if (!dweight) return;
  threads_.for_tasks(ceil_div(cols, kBandCols), [&](int64_t band, int /*thread*/) {
    const int64_t col = band * kBandCols;
    add_weight_gradient(dweight.as<float>() + col, In(dy).at(0, col), In(x).at(0, col), rstd.as<float>(),
                        {x.rows(), std::min(kBandCols, cols - col)});
  });
}

}  // namespace temper::cpu
