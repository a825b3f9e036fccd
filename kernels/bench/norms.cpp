// rmsnorm, head_norm and their backwards.
#include "kernels/bench/catalog.hpp"
#include "temper/check/references.hpp"

namespace temper::bench {
namespace {

constexpr float kEps = 1e-5F;
// Calls that work in place repeat, so inputs and weights keep their size: a mean square of 1.
constexpr float kUnitBound = 1.73F;
constexpr float kWeightSpread = 0.1F;

// Each row of dy, x and w is one vector that was normalised.
check::Grid<Expected> norm_gradient(const Values& dy, const Values& x, const Values& w, std::span<const double> rstd) {
  check::Grid<Expected> dx(x.shape);
  for (int64_t n = 0; n < x.shape.rows; ++n) {
    Expected mean;
    for (int64_t i = 0; i < x.shape.cols; ++i) mean += check::term(dy(n, i) * w(n, i) * x(n, i) * rstd[n]);
    mean = mean * (1 / static_cast<double>(x.shape.cols));
    for (int64_t i = 0; i < x.shape.cols; ++i) {
      dx.at(n, i) = (check::term(dy(n, i) * w(n, i)) - mean * (x(n, i) * rstd[n])) * rstd[n];
    }
  }
  return dx;
}

// With the residual sum, as every norm but the first is called.
void bench_rmsnorm(Trial& t, const Sizes& s) {
  const Tensor x = t.random(s.hidden());
  const Tensor skip = t.random(s.hidden());
  const Tensor weight = t.random({1, s.model.hidden}, kWeightSpread, 1);
  const Tensor y = t.output(s.hidden());
  const Tensor rstd = t.output(DType::f32, {1, s.rows});
  const Values old = t.rows(x);
  const Values added = t.rows(skip);
  const Values w = t.read(weight);
  t.run([=](Ops& ops, Copy& at) { ops.rmsnorm(at(y), at(rstd), at(x), at(skip), weight, kEps); });

  t.expect_rows("x", x, [&](int64_t n, int64_t i) { return check::exactly(old(n, i) + added(n, i)); });
  const Values stored = t.rows(x);
  const std::vector<double> want = check::reference_rstd(stored, kEps);
  t.expect("rstd", rstd, {0}, sample_of(s.rows), [&](int64_t /*row*/, int64_t n) { return check::term(want[n]); });
  t.expect_rows("y", y, [&](int64_t n, int64_t i) { return check::term(stored(n, i) * want[n] * w[i]); });
}

void bench_rmsnorm_backward(Trial& t, const Sizes& s, bool trained) {
  const Tensor x = t.random(s.hidden(), kUnitBound);
  const Tensor rstd = t.random(DType::f32, {1, s.rows}, 0.1F, 1);
  const Tensor dy = t.random(s.hidden());
  const Tensor weight = t.random({1, s.model.hidden}, kWeightSpread, 1);
  const Tensor dx = t.random(s.hidden());
  const Tensor dweight = trained ? t.random(DType::f32, weight.shape()) : Tensor();
  const Indices rows = sample_of(s.rows);
  const Indices cols = sample_of(s.model.hidden);
  const Values old_dx = t.rows(dx);
  const Values old_dweight = trained ? t.read(dweight) : Values(Shape{});
  t.run([=](Ops& ops, Copy& at) { ops.rmsnorm_backward(at(dx), dweight, at(dy), at(x), at(rstd), weight); });

  const Values r = t.read(rstd);
  std::vector<double> sampled_rstd;
  for (const int64_t n : rows) sampled_rstd.push_back(r[n]);
  const Values w = t.pick(weight, Indices(rows.size(), 0), all_of(s.model.hidden));
  const check::Grid<Expected> want = norm_gradient(t.rows(dy), t.rows(x), w, sampled_rstd);
  t.expect_rows("dx", dx, [&](int64_t n, int64_t i) { return check::term(old_dx(n, i)) + want.at(n, i); });
  if (!trained) return;
  const Values upstream = t.pick(dy, all_of(s.rows), cols);
  const Values in = t.pick(x, all_of(s.rows), cols);
  t.expect("dweight", dweight, {0}, cols, [&](int64_t /*row*/, int64_t j) {
    Expected sum = check::term(old_dweight[cols[j]]);
    for (int64_t n = 0; n < s.rows; ++n) sum += check::term(upstream(n, j) * in(n, j) * r[n]);
    return sum;
  });
}

// The query and key heads of the sampled rows, and their weights, with a row for each head.
class SampledHeads {
 public:
  SampledHeads(Trial& t, const Sizes& s)
      : rows(sample_of(s.rows)),
        cols(all_of(s.model.heads.query_width() + s.model.heads.key_width())),
        weights{t.random({1, s.model.heads.dim}, kWeightSpread, 1), t.random({1, s.model.heads.dim}, kWeightSpread, 1)},
        w({std::ssize(rows) * std::ssize(cols) / s.model.heads.dim, s.model.heads.dim}) {
    const Values query = t.read(weights.query);
    const Values key = t.read(weights.key);
    for (int64_t i = 0; i < w.shape.elements(); ++i) {
      w.cells[i] = (i % std::ssize(cols) < s.model.heads.query_width() ? query : key).cells[i % w.shape.cols];
    }
  }

  Values of(const Trial& t, ConstTensor tensor) const {
    Values values = t.pick(tensor, rows, cols);
    values.shape = w.shape;
    return values;
  }

  int64_t index(int64_t n, int64_t col) const { return n * std::ssize(cols) + col; }

  Indices rows;
  Indices cols;
  HeadNormWeights<ConstTensor> weights;
  Values w;
};

void bench_head_norm(Trial& t, const Sizes& s) {
  const Heads heads = s.model.heads;
  const SampledHeads sample(t, s);
  const HeadNormWeights<ConstTensor> weights = sample.weights;
  const Tensor qkv = t.random(s.qkv(), kUnitBound);
  const Tensor raw = t.output({s.rows, std::ssize(sample.cols)});
  const Values x = sample.of(t, qkv);
  t.run([=](Ops& ops, Copy& at) { ops.head_norm(at(qkv), at(raw), weights, heads, kEps); });

  const std::vector<double> rstd = check::reference_rstd(x, kEps);
  t.expect_rows("raw", raw, [&](int64_t n, int64_t col) { return check::exactly(x[sample.index(n, col)]); });
  t.expect("qkv", qkv, sample.rows, sample.cols, [&](int64_t n, int64_t col) {
    const int64_t i = sample.index(n, col);
    return check::term(x[i] * rstd[i / heads.dim] * sample.w[i]);
  });
}

void bench_head_norm_backward(Trial& t, const Sizes& s) {
  const Heads heads = s.model.heads;
  const SampledHeads sample(t, s);
  const HeadNormWeights<ConstTensor> weights = sample.weights;
  const Tensor dqkv = t.random(s.qkv());
  const Tensor raw = t.random({s.rows, std::ssize(sample.cols)}, kUnitBound);
  const Values x = sample.of(t, raw);
  const check::Grid<Expected> want = norm_gradient(sample.of(t, dqkv), x, sample.w, check::reference_rstd(x, kEps));
  t.run([=](Ops& ops, Copy& at) { ops.head_norm_backward(at(dqkv), {}, at(raw), weights, heads, kEps); });
  t.expect("dqkv", dqkv, sample.rows, sample.cols,
           [&](int64_t n, int64_t col) { return want.cells[sample.index(n, col)]; });
}

}  // namespace

void list_norms(Catalog& catalog) {
  catalog.insert(catalog.end(),
                 {{"rmsnorm", "", bench_rmsnorm},
                  {"rmsnorm_backward", "frozen", [](Trial& t, const Sizes& s) { bench_rmsnorm_backward(t, s, false); }},
                  {"rmsnorm_backward", "trained", [](Trial& t, const Sizes& s) { bench_rmsnorm_backward(t, s, true); }},
                  {"head_norm", "", bench_head_norm},
                  {"head_norm_backward", "frozen", bench_head_norm_backward}});
}

}  // namespace temper::bench
