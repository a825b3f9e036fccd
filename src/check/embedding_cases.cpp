// gather_rows and scatter_add_rows.
#include <algorithm>
#include <numeric>

#include "src/check/table.hpp"

namespace temper::check {
namespace {

struct EmbeddingCase {
  Purpose why;
  int64_t rows;
  Shape table;
  bool fp32_table = true;
  bool rising_ids = false;
};

void check_gather_rows(Fixture& f, const EmbeddingCase& c) {
  const std::vector<int32_t> ids = f.random_indices(c.rows, c.table.rows);
  const ConstTensor table = f.input("table", f.dtype(), f.random(c.table));
  const Tensor y = f.output("y", f.dtype(), {c.rows, c.table.cols});
  const Values source = f.read(table);
  f.ops().gather_rows(y, table, f.input("ids", ids));
  f.expect(y, [&](int64_t n, int64_t i) { return exactly(source(ids[n], i)); });
}

void check_scatter_add_rows(Fixture& f, const EmbeddingCase& c) {
  std::vector<int32_t> ids = f.random_indices(c.rows, c.table.rows);
  if (c.rising_ids) std::sort(ids.begin(), ids.end());
  std::vector<int32_t> order(ids.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](int32_t a, int32_t b) { return ids[a] < ids[b]; });
  const Tensor table = f.in_out("table", c.fp32_table ? DType::f32 : f.dtype(), f.random(c.table));
  const ConstTensor x = f.input("x", f.dtype(), f.random({c.rows, c.table.cols}));
  const Values old = f.read(table);
  const Values added = f.read(x);
  const ConstTensor id_tensor = f.input("ids", ids);
  f.ops().scatter_add_rows(table, x, id_tensor, c.rising_ids ? ConstTensor() : f.input("order", order));

  Grid<Expected> sums(c.table);
  for (int64_t n = 0; n < c.rows; ++n) {
    for (int64_t i = 0; i < c.table.cols; ++i) sums.at(ids[n], i) += term(added(n, i));
  }
  f.expect(table, [&](int64_t id, int64_t i) {
    const bool untouched = sums.at(id, i).slack == 0;
    return untouched ? exactly(old(id, i)) : term(old(id, i)) + sums.at(id, i);
  });
}

}  // namespace

void run_embedding_cases(Table& table) {
  const std::initializer_list<EmbeddingCase> cases{{"one element", 1, {1, 1}},
                                                   {"an odd width, and most rows unused", 5, {41, 37}},
                                                   {"repeated ids", 40, {6, 24}},
                                                   {"whole vectors, past a block", 4, {3, 2056}},
                                                   {each_misaligned(), 6, {4, 32}},
                                                   {full_size("SmolLM2's width"), 515, {1000, 576}},
                                                   {full_size("Llama 2 7B's width"), 65, {100, 4096}},
                                                   {full_size("Llama 3.1's vocabulary"), 70001, {128256, 8}}};
  table.run("gather_rows", check_gather_rows, cases);
  table.run("scatter_add_rows", check_scatter_add_rows, cases);
  table.run("scatter_add_rows", check_scatter_add_rows,
            {{"one id many times, rounded once", 130, {1, 16}, false},
             {"a table of the rows' dtype, an odd width", 20, {9, 13}, false},
             {"rising ids with repeats need no order", 20, {9, 40}, true, true},
             {"rising ids into a table of the rows' dtype", 7, {50, 24}, false, true}});
}

}  // namespace temper::check
