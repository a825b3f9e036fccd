// Ops that stream a pass's activations.
#include "kernels/bench/catalog.hpp"
#include "temper/check/references.hpp"

namespace temper::bench {
namespace {

constexpr float kGateBound = 4;

void bench_swiglu(Trial& t, const Sizes& s) {
  const Tensor gate_up = t.random({s.rows, 2 * s.model.intermediate}, kGateBound);
  const Tensor y = t.output({s.rows, s.model.intermediate});
  const Values in = t.rows(gate_up);
  t.run([=](Ops& ops, Copy& at) { ops.swiglu(at(y), at(gate_up)); });
  t.expect_rows("y", y, [&](int64_t n, int64_t i) { return check::reference_swiglu(in, n, i); });
}

void bench_swiglu_backward(Trial& t, const Sizes& s) {
  const Tensor gate_up = t.random({s.rows, 2 * s.model.intermediate}, kGateBound);
  const Tensor dy = t.random({s.rows, s.model.intermediate});
  const Tensor d = t.output(gate_up.shape());
  const Values in = t.rows(gate_up);
  const Values upstream = t.rows(dy);
  t.run([=](Ops& ops, Copy& at) { ops.swiglu_backward(at(d), at(dy), at(gate_up)); });
  t.expect_rows("dgate_up", d,
                [&](int64_t n, int64_t i) { return check::reference_swiglu_backward(upstream, in, n, i); });
}

void bench_dropout(Trial& t, const Sizes& s) {
  const DropoutMask mask{t.next_key(), 0.05F};
  const std::vector<int32_t> examples = t.random_indices(s.rows, s.examples);
  const std::vector<int32_t> positions = t.random_indices(s.rows, s.length);
  const Tensor device_examples = t.integers(examples);
  const Tensor device_positions = t.integers(positions);
  const Tensor x = t.random(s.hidden());
  const Tensor y = t.output(s.hidden());
  const Indices rows = sample_of(s.rows);
  const Values in = t.rows(x);
  t.run([=](Ops& ops, Copy& at) { ops.dropout(at(y), at(x), device_examples, device_positions, mask); });
  t.expect_rows("y", y, [&](int64_t n, int64_t i) {
    const bool kept = mask.key[examples[rows[n]]][positions[rows[n]]].bits16(i) >= mask.threshold();
    return check::term(kept ? in(n, i) * mask.scale() : 0);
  });
}

void bench_fill(Trial& t, const Sizes& s) {
  const Tensor x = t.random(s.hidden());
  t.run([=](Ops& ops, Copy& at) { ops.fill(at(x), 0); });
  t.expect_rows("x", x, [](int64_t /*row*/, int64_t /*col*/) { return check::exactly(0); });
}

void bench_convert(Trial& t, const Sizes& s) {
  const Tensor x = t.random(t.dtype() == DType::f32 ? DType::bf16 : DType::f32, s.hidden());
  const Tensor y = t.output(s.hidden());
  const Values in = t.rows(x);
  t.run([=](Ops& ops, Copy& at) { ops.convert(at(y), at(x)); });
  t.expect_rows("y", y, [&](int64_t n, int64_t i) { return check::exactly(in(n, i)); });
}

void bench_add(Trial& t, const Sizes& s) {
  const Tensor x = t.random(s.hidden());
  const Tensor y = t.random(s.hidden());
  const Values in = t.rows(x);
  const Values old = t.rows(y);
  t.run([=](Ops& ops, Copy& at) { ops.add(at(y), at(x)); });
  t.expect_rows("y", y, [&](int64_t n, int64_t i) { return check::exactly(old(n, i) + in(n, i)); });
}

void bench_add_bias(Trial& t, const Sizes& s) {
  const Tensor y = t.random(s.qkv());
  const Tensor bias = t.random({1, y.cols()});
  const Values in = t.read(bias);
  const Values old = t.rows(y);
  t.run([=](Ops& ops, Copy& at) { ops.add_bias(at(y), bias); });
  t.expect_rows("y", y, [&](int64_t n, int64_t i) { return check::exactly(old(n, i) + in[i]); });
}

void bench_add_column_sums(Trial& t, const Sizes& s) {
  const Tensor x = t.random(s.qkv());
  const Tensor total = t.random(DType::f32, {1, x.cols()});
  const Indices cols = sample_of(x.cols());
  const Values in = t.pick(x, all_of(s.rows), cols);
  const Values old = t.pick(total, {0}, cols);
  t.run([=](Ops& ops, Copy& at) { ops.add_column_sums(total, at(x)); });
  t.expect("total", total, {0}, cols, [&](int64_t /*row*/, int64_t j) {
    Expected sum = check::term(old[j]);
    for (int64_t n = 0; n < s.rows; ++n) sum += check::term(in(n, j));
    return sum;
  });
}

}  // namespace

void list_elementwise(Catalog& catalog) {
  catalog.insert(catalog.end(), {{"swiglu", "", bench_swiglu},
                                 {"swiglu_backward", "", bench_swiglu_backward},
                                 {"dropout", "", bench_dropout},
                                 {"fill", "", bench_fill},
                                 {"convert", "", bench_convert},
                                 {"add", "", bench_add},
                                 {"add_bias", "", bench_add_bias},
                                 {"add_column_sums", "", bench_add_column_sums}});
}

}  // namespace temper::bench
