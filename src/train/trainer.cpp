#include "temper/train/trainer.hpp"

#include <fmt/ranges.h>

#include <algorithm>

#include "src/train/final_model.hpp"
#include "src/train/tied_weights.hpp"
#include "temper/core/text.hpp"
#include "temper/formats/hf_model.hpp"
#include "temper/parallel/world.hpp"
#include "temper/profiler/profiler.hpp"
#include "temper/train/examples.hpp"
#include "temper/train/metrics.hpp"
#include "temper/train/plan.hpp"
#include "temper/train/run_folder.hpp"
#include "temper/train/weights.hpp"

namespace temper {
namespace {

std::optional<Adapter> open_initial_adapter(const Config& config) {
  if (config.method == Method::full || config.lora.init_from.empty()) return std::nullopt;
  return read_adapter(*open_repository(config.lora.init_from, RepositoryKind::model, "lora.init_from"));
}

std::optional<AdapterConfig> adapter_config(const Config& config, const std::optional<Adapter>& initial) {
  if (config.method == Method::full) return std::nullopt;
  AdapterConfig lora =
      initial ? initial->config
              : AdapterConfig{.rank = config.lora.rank, .alpha = config.lora.alpha, .targets = config.lora.targets};
  if (initial && lora.dropout != config.lora.dropout) {
    log::info("lora.dropout = {} applies; the adapter was trained with {}", config.lora.dropout, lora.dropout);
  }
  lora.dropout = config.lora.dropout;
  return lora;
}

int64_t longest_example(const Dataset& dataset, const LlamaConfig& model) {
  int longest = 0;
  for (int64_t i = 0; i < dataset.size(); ++i) longest = std::max(longest, dataset.length(i));
  if (longest > model.max_positions) {
    log::warn("examples have up to {} tokens, but the model was made for {}", longest, model.max_positions);
  }
  return longest;
}

void fill_weights(Engine& engine, WeightSet set, const StoredTensors* stored, int64_t seed) {
  if (stored != nullptr) {
    load_weights(engine.ops(), engine.model().store(), set, *stored);
  } else {
    initialize_weights(engine.ops(), engine.model().store(), set, seed);
  }
}

void announce_device(const Device& device) {
  std::string paths;
  for (const PathInUse& path : device.backend.kernels->paths()) {
    paths += fmt::format("; {}: {}", path.op, path.implementation);
  }
  log::info("device   {}, {}{}", device.backend.name, name_of(device.dtype), paths);
}

void announce_run(const Config& config, const Engine& engine, const StepSchedule& schedule, const Plan& plan) {
  const auto& lora = engine.model().spec().lora;
  log::info("method   {}: {} trainable parameters",
            lora ? fmt::format("LoRA of rank {} on {}", lora->rank, fmt::join(lora->targets, ", ")) : "full",
            format_count(engine.model().store().trainable_elements()));
  log::info("steps    {}, of {} examples each, in passes of up to {} tokens", format_count(schedule.steps()),
            schedule.examples_per_step(), format_count(plan.data.pass_tokens));
  log::info("memory   {} of {} ({})", format_bytes(plan.arena_bytes), format_bytes(plan.limit_bytes),
            describe_memory(plan.peak));
  if (config.max_steps > schedule.steps()) {
    log::warn("epochs = {} ends the run at step {}, before max_steps = {}", config.epochs, schedule.steps(),
              config.max_steps.value_or(0));
  }
  if (config.lr_scheduler.warmup_steps >= schedule.steps()) {
    log::warn("the run ends within lr_scheduler.warmup_steps = {}, so it never reaches optimizer.lr",
              config.lr_scheduler.warmup_steps);
  }
}

void run_steps(const Config& config, const Dataset& dataset, StepSchedule& schedule, const Plan& plan, Engine& engine,
               const fs::path& folder) {
  Metrics metrics(folder / "metrics.jsonl", config, schedule.steps(), engine);
  for (int64_t step = 0; step < schedule.steps(); ++step) {
    const Range range("step", step);
    const Batch batch = [&] {
      const Range data("data");
      return pack_batch(dataset, schedule.examples(step), plan.tokens_per_pass, engine.ops().traits().row_multiple);
    }();
    const double rate = learning_rate(config, step, schedule.steps());
    engine.step(step, batch, rate);
    metrics.record(step, schedule.epoch_of(step), batch, rate);
  }
  metrics.finish();
}

}  // namespace

// What is quick to check comes before what is slow to fetch, and nothing is written until all input has been read.
void train(const Config& config, const std::string& name) {
  accept_profile_requests();
  world::join(config);
  if (RunFolder::holds_finished(config)) {
    log::info("{} already holds this job, finished. Set overwrite=true to run it again", config.output_dir);
    return;
  }
  const BaseModel base = open_base_model(config);
  log::info("model    {}: {} parameters",
            base.files ? base.files->name() : config.model.preset + " with random weights",
            format_count(base.config.parameter_count()));
  const std::optional<Adapter> adapter = open_initial_adapter(config);
  Device device = open_device(config);
  announce_device(device);

  ModelSpec spec{base.config, device.dtype, adapter_config(config, adapter)};
  const PlanTarget target{device.backend.name, device.backend.traits, device.backend.memory_bytes};
  require_fit(plan_without_data(config, spec, target), config, spec, target);

  const std::unique_ptr<Dataset> dataset = load_examples(config, base);
  spec.longest_example = longest_example(*dataset, base.config);
  const auto fitting_plan = [&] {
    const Plan plan = plan_run(config, spec, target, *dataset, sequence_limit(config, base.config));
    require_fit(plan, config, spec, target);
    return plan;
  };
  Plan plan = fitting_plan();

  const FinalModel result(base);
  std::optional<StoredTensors> weights;
  if (base.files) weights = open_model_weights(*base.files);
  if (weights && spec.llama.tied_embeddings && !merge_tied_weights(*weights)) {
    log::warn("config.json ties the embedding and the head, but the stored matrices differ, so they stay separate");
    spec.llama.tied_embeddings = false;
    plan = fitting_plan();
  }
  if (weights) warn_of_untrained_tokens(config, base, *dataset, *weights);
  Engine engine(device.backend, plan.arena_bytes, config, spec, plan.data);
  fill_weights(engine, WeightSet::adapters, adapter ? &adapter->tensors : nullptr, config.seed);
  fill_weights(engine, WeightSet::base, weights ? &*weights : nullptr, config.seed);

  StepSchedule schedule(config, *dataset, sequence_limit(config, base.config), 1);
  announce_run(config, engine, schedule, plan);
  const RunFolder folder(config, name);
  log::info("output   {}", folder.path().string());
  FinalModel::check_room(folder.path(), engine);

  {
    const Profiler profiler(config, {name, folder.path(), device.backend, engine.arena(), device.dtype,
                                     schedule.steps(), schedule.steps() * plan.data.step_passes});
    run_steps(config, *dataset, schedule, plan, engine, folder.path());
  }
  log::info("saved    {}", folder.publish([&](const fs::path& to) { result.write(to, engine); }).string());
}

}  // namespace temper
