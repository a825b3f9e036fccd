#include <algorithm>
#include <limits>

#include "src/check/table.hpp"

namespace temper::check {
namespace {

constexpr int64_t kFirstIndex = 5'000'000'003;  // past 32 bits, and odd

struct AdamWCase {
  Purpose why;
  int64_t size;
  int64_t step = 7;
  double clip_norm = 0;
  float squared_norm = 16;
  float bound = 1;  // of the gradient and the moments' roots
};

struct AdamWForm {
  const char* name;
  DType weight;
  bool master;
  DType moments;
};

// What stochastic rounding with these 16 bits of noise can make of a number in want's range.
Expected rounded_with_noise(Expected want, uint64_t noise) {
  const auto round = [&](double x) {
    return widen(round_to_bf16_stochastic(static_cast<float>(x), static_cast<uint32_t>(noise)));
  };
  const double low = round(want.value - want.slack);
  const double high = round(want.value + want.slack);
  return {(low + high) / 2, (high - low) / 2};
}

struct AdamWElement {
  Expected weight;
  Expected m;
  Expected v;
};

// torch.optim.AdamW after clip_grad_norm_.
AdamWElement reference_adamw(const AdamWSettings& s, double squared_norm, double weight, double m, double v, double g) {
  if (s.clip_norm > 0) g *= std::min(1.0, s.clip_norm / (std::sqrt(squared_norm) + 1e-6));
  const Expected new_m = term(s.beta1 * m) + term((1 - s.beta1) * g);
  const Expected new_v = term(s.beta2 * v) + term((1 - s.beta2) * g * g);
  const double root = std::sqrt(new_v.value / (1 - std::pow(s.beta2, s.step))) + s.eps;
  const Expected change = new_m * (s.learning_rate / (1 - std::pow(s.beta1, s.step)) / root);
  return {term(weight * (1 - s.learning_rate * s.weight_decay)) - change, new_m, new_v};
}

void check_adamw(Fixture& f, const AdamWCase& c, const AdamWForm& form) {
  const AdamWSettings settings{0.01, 0.9, 0.95, 1e-8, 0.1, c.clip_norm, c.step};
  const AdamWUpdate update(settings, f.next_key(), kFirstIndex);
  const Shape shape{1, c.size};
  const float moment = c.step == 1 ? 0 : c.bound;
  const Values start = f.random(shape, 0.1F);
  const Values g = f.random(shape, c.bound);
  const AdamWState state{f.in_out("weight", form.weight, start),
                         form.master ? f.in_out("master", DType::f32, start) : Tensor(),
                         f.in_out("m", form.moments, f.random(shape, moment)),
                         f.in_out("v", form.moments, f.random(shape, 0.4F * moment * moment, 0.5F * moment * moment)),
                         f.in_out("gradient", DType::f32, g)};
  const Tensor updated = form.master ? state.master : state.weight;
  const Values weight = f.read(updated);
  const Values m = f.read(state.m);
  const Values v = f.read(state.v);
  f.ops().adamw(state, f.input("squared_norm", DType::f32, Values({1, 1}, c.squared_norm)), update);

  const auto expect_part = [&](Tensor tensor, const Values& old, Expected AdamWElement::*part, int noise_shift) {
    f.expect(tensor, [&](int64_t /*row*/, int64_t i) {
      if (!std::isfinite(c.squared_norm)) return exactly(old[i]);
      const Expected want = reference_adamw(settings, c.squared_norm, weight[i], m[i], v[i], g[i]).*part;
      return tensor.dtype() == DType::bf16 ? rounded_with_noise(want, update.noise(i) >> noise_shift) : want;
    });
  };
  expect_part(state.m, m, &AdamWElement::m, 16);
  expect_part(state.v, v, &AdamWElement::v, 32);
  expect_part(updated, weight, &AdamWElement::weight, 0);
  if (form.master) f.expect_same(state.weight, f.read(state.master));
  f.expect_same(state.gradient, Values(shape));
}

// Rounding to nearest would lose this step, a tenth of the distance to the next bf16.
void check_small_updates_survive(Fixture& f) {
  constexpr int64_t kSize = 16384;
  constexpr double kSpacing = 0x1p-7;  // of bf16 numbers in [1, 2)
  constexpr double kShare = 0.1;
  const Shape shape{1, kSize};
  const AdamWState state{f.in_out("weight", DType::bf16, Values(shape, 1.5F)), Tensor(),
                         f.in_out("m", DType::f32, Values(shape)), f.in_out("v", DType::f32, Values(shape)),
                         f.in_out("gradient", DType::f32, Values(shape, 1))};
  const AdamWUpdate update({kShare * kSpacing, 0.9, 0.999, 1e-8}, f.next_key(), 0);
  f.ops().adamw(state, f.input("squared_norm", DType::f32, Values({1, 1}, 1)), update);
  const Values weight = f.read(state.weight);
  double steps = 0;
  for (const double w : weight.cells) steps += (1.5 - w) / kSpacing;
  const double deviation = std::sqrt(kShare * (1 - kShare) / kSize);
  f.expect_statistic("the share of weights that moved", steps / kSize, {kShare, 4 * deviation});
}

}  // namespace

void run_adamw_cases(Table& table) {
  const std::initializer_list<AdamWForm> forms{{"fp32 moments", DType::f32, false, DType::f32},
                                               {"bf16 moments", DType::f32, false, DType::bf16},
                                               {"fp32 moments", DType::bf16, false, DType::f32},
                                               {"bf16 moments", DType::bf16, false, DType::bf16},
                                               {"fp32 moments and a master", DType::bf16, true, DType::f32},
                                               {"bf16 moments and a master", DType::bf16, true, DType::bf16}};
  const std::initializer_list<AdamWCase> cases{
      {"one element", 1},
      {"the first step", 37, 1},
      {"clipped, past a block with a tail", 2059, 7, 1},
      {"a norm under the limit is not scaled up", 40, 7, 10},
      {"gradients that eps outweighs", 40, 1000, 0, 16, 1e-8F},
      {"a NaN norm changes only the gradient", 37, 7, 1, std::numeric_limits<float>::quiet_NaN()},
      {"so does an infinite norm, without clipping", 37, 7, 0, std::numeric_limits<float>::infinity()},
      {each_misaligned(), 64},
      {full_size("the adapters of a Llama 2 7B layer"), 624'640, 100, 1}};
  for (const AdamWCase& c : cases) {
    for (const AdamWForm& form : forms) {
      Purpose why = c.why;
      why.text += fmt::format(", {}", form.name);
      table.run("adamw", why, form.weight, [&](Fixture& f) { check_adamw(f, c, form); });
    }
  }
  table.run("adamw", "stochastic rounding is unbiased", DType::bf16, check_small_updates_survive);
}

}  // namespace temper::check
