#include "temper/train/plan.hpp"

#include <fmt/ranges.h>

#include <algorithm>

#include "temper/core/text.hpp"
#include "temper/train/weights.hpp"

namespace temper {
namespace {

constexpr int64_t kShortestExample = 2;

Plan dry_run(const Config& config, const ModelSpec& model, const PlanTarget& target, int64_t tokens_per_pass,
             const DataExtent& data) {
  Backend dry = open_dry_backend(target.traits);
  Engine engine(dry, Arena::kUnlimited, config, model, data);
  allocate_staging(engine.ops(), engine.model().store());

  Batch batch{{PackedPass()}, data.pass_tokens, data.pass_tokens - 1};
  const std::vector<int32_t> ids(data.pass_tokens);
  batch.passes[0].add({ids, ids}, 0);
  batch.passes[0].finish(target.traits.row_multiple);
  engine.step(0, batch, 0);

  const int64_t limit =
      config.memory.limit ? std::min(config.memory.limit->bytes, target.memory_bytes) : target.memory_bytes;
  return {
      tokens_per_pass, data, engine.arena().peak(), engine.arena().high_water(), target.traits.reserve_bytes, limit};
}

// The most that `measure` finds in any of the run's steps.
template <class Measure>
int64_t most_in_a_step(StepSchedule& schedule, Measure measure) {
  int64_t most = 0;
  for (int64_t step = 0; step < schedule.steps(); ++step) most = std::max(most, measure(schedule.examples(step)));
  return most;
}

// The largest size up to `most` that fits, or else `least`. It grows from below, since a dry run's own host memory
// is in proportion to its pass.
template <class Fits>
int64_t largest_fitting(int64_t least, int64_t most, Fits fits) {
  int64_t size = least;
  for (int64_t too_large = most + 1; too_large - size > 1;) {
    const int64_t trial = too_large > most ? std::min(most, 4 * size) : (size + too_large) / 2;
    (fits(trial) ? size : too_large) = trial;
  }
  return size;
}

std::vector<std::string> ways_to_fit(const Plan& plan, const Config& config, const ModelSpec& model) {
  std::vector<std::string> ways;
  if (model.trains_base()) ways.emplace_back("method=lora");
  if (model.dtype == DType::f32) ways.emplace_back("dtype=bf16");
  if (model.trains_base() && config.optimizer.state_dtype == StateDType::fp32) {
    ways.emplace_back("optimizer.state_dtype=bf16");
  }
  if (plan.data.pass_tokens > model.longest_example) {
    ways.emplace_back("a smaller memory.tokens_per_pass");
  } else if (model.longest_example > kShortestExample) {
    ways.push_back(fmt::format("a max_seq_len below {}", model.longest_example));
  }
  ways.emplace_back("a smaller model");
  return ways;
}

}  // namespace

Plan plan_without_data(const Config& config, ModelSpec model, const PlanTarget& target) {
  model.longest_example = kShortestExample;
  return dry_run(config, model, target, kShortestExample, {kShortestExample, kShortestExample, 1});
}

Plan plan_run(const Config& config, const ModelSpec& model, const PlanTarget& target, const Dataset& dataset,
              int64_t max_seq_len) {
  StepSchedule schedule(config, dataset, max_seq_len, 1);
  const int64_t fullest_step = most_in_a_step(schedule, [&](std::span<const int64_t> examples) {
    int64_t tokens = 0;
    for (const int64_t example : examples) tokens += dataset.length(example);
    return tokens;
  });
  // A run with a step limit may never reach the longest example.
  const int64_t step_tokens = std::max(fullest_step, model.longest_example);
  const auto plan_with = [&](int64_t tokens_per_pass, int64_t largest_pass) {
    return dry_run(config, model, target, tokens_per_pass,
                   {largest_pass, step_tokens, most_passes(step_tokens, tokens_per_pass)});
  };

  int64_t size = std::min(step_tokens, config.memory.tokens_per_pass.value_or(config.batch_size * max_seq_len));
  if (size < model.longest_example) {
    throw InputError(
        "memory.tokens_per_pass = {} cannot hold the longest example, of {} tokens. Raise it, or lower "
        "max_seq_len",
        size, model.longest_example);
  }
  if (!config.memory.tokens_per_pass) {
    size =
        largest_fitting(model.longest_example, size, [&](int64_t tokens) { return plan_with(tokens, tokens).fits(); });
  }
  return plan_with(size, most_in_a_step(schedule, [&](std::span<const int64_t> examples) {
                     return std::ranges::max(cut_into_passes(dataset, examples, size), {}, &PassCut::tokens).tokens;
                   }));
}

void require_fit(const Plan& plan, const Config& config, const ModelSpec& model, const PlanTarget& target) {
  if (plan.fits()) return;
  const bool with_data = plan.data.pass_tokens > kShortestExample;
  throw InputError("this run needs {} {}, but {} {}.\n  {}, and {} for the program and its libraries.\n  Try {}.",
                   format_bytes(plan.arena_bytes + plan.reserve_bytes),
                   with_data ? fmt::format("with passes of {} tokens", plan.data.pass_tokens) : "before any data",
                   plan.limit_bytes < target.memory_bytes ? "memory.limit is" : target.name + " has",
                   format_bytes(plan.limit_bytes), describe_memory(plan.peak), format_bytes(plan.reserve_bytes),
                   fmt::join(ways_to_fit(plan, config, model), ", or "));
}

std::string describe_memory(const MemoryUse& use) {
  std::vector<std::string> parts;
  for (size_t i = 0; i < kCategoryNames.size(); ++i) {
    parts.push_back(fmt::format("{} {}", kCategoryNames[i], format_bytes(use.by_category[i])));
    std::ranges::replace(parts.back(), '_', ' ');
  }
  return fmt::format("{}", fmt::join(parts, ", "));
}

}  // namespace temper
