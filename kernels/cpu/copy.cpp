// Ops that only make or move values. All are bound by memory.
#include "kernels/cpu/blocks.hpp"
#include "kernels/cpu/kernels.hpp"

namespace temper::cpu {
namespace {

// to[i] = element(i)
template <class Element>
void store_each(Out to, int64_t count, Element element) {
  for_vectors(count, [=](int64_t i, int lanes) {
    float values[kLanes] = {};
    for (int lane = 0; lane < lanes; ++lane) values[lane] = element(i + lane);
    store(to, i, load(values), lanes);
  });
}

}  // namespace

void CpuKernels::fill(Tensor x, float value) {
  threads_.for_spans(x.shape(), [&](int64_t row, int64_t first, int64_t count) {
    for_vectors(count,
                [to = Out(x).at(row, first), all = splat(value)](int64_t i, int lanes) { store(to, i, all, lanes); });
  });
}

void CpuKernels::fill_uniform(Tensor x, RandomKey key, float bound) {
  threads_.for_spans({1, x.elements()}, [&](int64_t /*row*/, int64_t first, int64_t count) {
    store_each(Out(x).at(0, first), count, [=](int64_t i) { return key.uniform(first + i) * bound; });
  });
}

void CpuKernels::convert(Tensor y, ConstTensor x) {
  threads_.for_spans(x.shape(), [&](int64_t row, int64_t first, int64_t count) {
    const Out to = Out(y).at(row, first);
    if (x.dtype() == DType::f16) {
      store_each(to, count, [from = x.as<Float16>() + row * x.stride() + first](int64_t i) { return widen(from[i]); });
    } else {
      copy_block(to, In(x).at(row, first), {1, count});
    }
  });
}

void CpuKernels::gather_rows(Tensor y, ConstTensor table, ConstTensor ids) {
  threads_.for_rows(y.shape(), [&](int64_t row) {
    memcpy(Out(y).at(row).data, In(table).at(ids.as<int32_t>()[row]).data, y.cols() * size_of(y.dtype()));
  });
}

// The first of the rows with one id does the work for them all.
void CpuKernels::scatter_add_rows(Tensor table, ConstTensor x, ConstTensor ids, ConstTensor order) {
  const auto row_at = [&](int64_t rank) { return order ? order.as<int32_t>()[rank] : rank; };
  const auto id_at = [&](int64_t rank) { return ids.as<int32_t>()[row_at(rank)]; };
  threads_.for_rows(x.shape(), [&](int64_t first) {
    const int32_t id = id_at(first);
    if (first > 0 && id_at(first - 1) == id) return;
    int64_t end = first + 1;
    while (end < x.rows() && id_at(end) == id) ++end;
    const Out to = Out(table).at(id);
    for_vectors(x.cols(), [&](int64_t i, int lanes) {
      Vec sum{};
      for (int64_t rank = first; rank < end; ++rank) sum += load(In(x).at(row_at(rank)), i, lanes);
      store(to, i, load(to, i, lanes) + sum, lanes);
    });
  });
}

}  // namespace temper::cpu
