#pragma once

#include "kernels/cpu/simd.hpp"
#include "kernels/cpu/threads.hpp"

namespace temper::cpu {

// total[col] += a sum over the rows of `shape`, where add(sum, row, col, lanes) returns `sum` plus one row's terms.
// A task sums all rows of a band of columns, so no partial sums are shared.
template <class Add>
void sum_columns(const Threads& threads, float* total, Shape shape, Add add) {
  constexpr int64_t kBandCols = 128;
  constexpr int64_t kRun = 16;  // rows summed in registers
  threads.for_tasks(ceil_div(shape.cols, kBandCols), [=](int64_t band, int /*thread*/) {
    const int64_t col = band * kBandCols;
    const int64_t cols = std::min(shape.cols - col, int64_t{kBandCols});
    float sums[kBandCols] = {};
    for (int64_t first = 0; first < shape.rows; first += kRun) {
      for_vectors(cols, [&](int64_t i, int lanes) {
        Vec sum{};
        for (int64_t row = first; row < std::min(shape.rows, first + kRun); ++row) sum = add(sum, row, col + i, lanes);
        store(sums + i, load(sums + i) + sum);
      });
    }
    for (int64_t i = 0; i < cols; ++i) total[col + i] += sums[i];
  });
}

}  // namespace temper::cpu
