#include "temper/train/optimizer.hpp"

#include <cmath>
#include <numbers>

namespace temper {

double learning_rate(const Config& config, int64_t step, int64_t steps) {
  const double peak = config.optimizer.lr;
  const int64_t warmup = config.lr_scheduler.warmup_steps;
  if (step < warmup) return peak * static_cast<double>(step) / static_cast<double>(warmup);
  const double progress = static_cast<double>(step - warmup) / static_cast<double>(steps - warmup);
  switch (config.lr_scheduler.name) {
    case ScheduleName::cosine: return peak * (1 + std::cos(std::numbers::pi * progress)) / 2;
    case ScheduleName::linear: return peak * (1 - progress);
    case ScheduleName::constant: break;
  }
  return peak;
}

Optimizer::Optimizer(Ops& ops, const ParameterStore& store, const Config& config)
    : ops_(ops),
      settings_{.beta1 = config.optimizer.betas[0],
                .beta2 = config.optimizer.betas[1],
                .eps = config.optimizer.eps,
                .weight_decay = config.optimizer.weight_decay,
                .clip_norm = config.clip_grad_norm},
      rounding_(config.seed, RandomUse::rounding) {
  const DType dtype = config.optimizer.state_dtype == StateDType::bf16 ? DType::bf16 : DType::f32;
  for (const ParameterGroup& group : store.groups()) {
    if (!group.gradient) continue;
    const auto zeros = [&] {
      Buffer buffer = ops.arena().allocate(group.name, Category::optimizer_state, dtype, group.value.shape());
      ops.fill(buffer, 0);
      return buffer;
    };
    moments_.push_back({&group, zeros(), zeros()});
  }
}

void Optimizer::update(int64_t step, double rate, Tensor squared_norm) const {
  const Range phase("optimizer");
  for (const Moments& moments : moments_) ops_.add_sum(squared_norm, moments.group->gradient, Summand::square);
  for (const auto& [group, m, v] : moments_) {
    AdamWSettings settings = settings_;
    settings.learning_rate = rate;
    settings.step = step + 1;
    if (!group->decays) settings.weight_decay = 0;
    ops_.adamw({group->value, group->master, m, v, group->gradient}, squared_norm,
               AdamWUpdate(settings, rounding_[step], group->first_index));
  }
}

}  // namespace temper
