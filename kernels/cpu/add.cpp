// Sums of tensors, and a bias with its gradient. All are bound by memory.
#include "kernels/cpu/column_sums.hpp"
#include "kernels/cpu/kernels.hpp"

namespace temper::cpu {
namespace {

void add_span(Out to, In from, int64_t count) {
  for_vectors(count, [=](int64_t i, int lanes) { store(to, i, load(to, i, lanes) + load(from, i, lanes), lanes); });
}

}  // namespace

void CpuKernels::add(Tensor y, ConstTensor x) {
  threads_.for_spans({1, y.elements()}, [&](int64_t /*row*/, int64_t first, int64_t count) {
    add_span(Out(y).at(0, first), In(x).at(0, first), count);
  });
}

void CpuKernels::add_bias(Tensor y, ConstTensor bias) {
  threads_.for_rows(y.shape(), [&](int64_t row) { add_span(Out(y).at(row), bias, y.cols()); });
}

void CpuKernels::add_column_sums(Tensor total, ConstTensor x, Tensor /*workspace*/) {
  sum_columns(threads_, total.as<float>(), x.shape(), [xs = In(x)](Vec sum, int64_t row, int64_t col, int lanes) {
    return sum + load(xs.at(row), col, lanes);
  });
}

}  // namespace temper::cpu
