#include "temper/train/trainer.hpp"

#include <fmt/ranges.h>

#include "src/train/final_model.hpp"
#include "temper/core/text.hpp"
#include "temper/parallel/world.hpp"
#include "temper/profiler/profiler.hpp"
#include "temper/train/examples.hpp"
#include "temper/train/metrics.hpp"
#include "temper/train/model_choice.hpp"
#include "temper/train/plan_advice.hpp"
#include "temper/train/run_folder.hpp"

namespace temper {
namespace {

template <class Value>
Value from_rank_0(Value value, std::string_view what) {
  static_assert(std::is_trivially_copyable_v<Value>);
  world::broadcast(std::as_writable_bytes(std::span(&value, 1)), what);
  return value;
}

std::string from_rank_0(std::string text, std::string_view what) {
  text.resize(from_rank_0(text.size(), what));
  world::broadcast(std::as_writable_bytes(std::span(text)), what);
  return text;
}

// For what may download: a machine's other ranks then find it in the cache.
template <class Open>
auto fetched_once(std::string_view what, Open open) {
  std::optional<decltype(open())> result;
  world::first_one_then_all([&] { result.emplace(open()); }, what);
  return std::move(*result);
}

std::unique_ptr<Dataset> load_on_every_rank(const Config& config, const BaseModel& base) {
  const auto load = [&] { return load_examples(config, base); };
  return may_download_data(config) ? fetched_once("the data set's download", load) : load();
}

// Ranks may differ in threads or memory. They must cut steps and gather weights alike, so rank 0 chooses for all.
Plan agreed_plan(const PlannedJob& job, const Dataset& dataset) {
  const Layout chosen = world::rank() == 0 ? plan_run(job, dataset).layout : Layout();
  const Layout layout = from_rank_0(chosen, "rank 0's plan");
  const Plan plan = dry_run(job, layout, world::rank());
  require_fit(job, plan);
  return plan;
}

// Each rank reads the data for itself, and on another machine the same path may hold something else.
void require_same_data(const Config& config, const Dataset& dataset) {
  if (world::size() == 1) return;
  RandomKey digest;
  for (int64_t i = 0; i < dataset.size(); ++i) digest = digest[dataset.length(i)][dataset.target_count(i)];
  if (from_rank_0(digest.bits(0), "rank 0's data set") == digest.bits(0)) return;
  throw InputError("dataset.path = {} gives this rank {} examples that differ from rank 0's", config.dataset.path,
                   dataset.size());
}

void announce_device(const Device& device) {
  std::string paths;
  for (const PathInUse& path : device.backend.kernels->paths()) {
    paths += fmt::format("; {}: {}", path.op, path.implementation);
  }
  log::info("device   {}, {}{}", device.backend.name, name_of(device.dtype), paths);
}

void announce_run(const PlannedJob& job, const Plan& plan, const StepSchedule& schedule) {
  const Config& config = job.config;
  const auto& lora = job.model.lora;
  log::info("method   {}: {} trainable parameters",
            lora ? fmt::format("{} of rank {} on {}", job.model.nf4 ? "QLoRA" : "LoRA", lora->rank,
                               fmt::join(lora->targets, ", "))
                 : "full",
            format_count(plan.trainable_elements));
  if (job.mesh.ranks() > 1) log::info("ranks    {}: {}", job.mesh.ranks(), describe_mesh(job.mesh, plan.layout));
  log::info("steps    {}, of {} {} each, in passes of up to {} tokens", format_count(schedule.steps()),
            schedule.examples_per_step(), config.dataset.packed ? "packed rows" : "examples",
            format_count(plan.layout.data.pass_tokens));
  log::info("memory   {} of {} ({}); recompute: {}", format_bytes(plan.arena_bytes), format_bytes(plan.limit_bytes),
            describe_memory(plan.peak), describe_recomputation(plan.layout, job.model.llama.layers));
  if (config.max_steps > schedule.steps()) {
    log::warn("epochs = {} ends the run at step {}, before max_steps = {}", config.epochs, schedule.steps(),
              config.max_steps.value_or(0));
  }
  if (config.lr_scheduler.warmup_steps >= schedule.steps()) {
    log::warn("the run ends within lr_scheduler.warmup_steps = {}, so it never reaches optimizer.lr",
              config.lr_scheduler.warmup_steps);
  }
}

// A run's steps, as this rank takes them.
struct Batches {
  const Dataset& dataset;
  StepSchedule schedule;
  int64_t tokens_per_pass;
  int64_t row_multiple;
  DataRank own;

  Batch pack(int64_t step) {
    const Range range("data");
    return pack_batch(dataset, schedule.examples(step), tokens_per_pass, row_multiple, own);
  }

  int64_t count_passes() {
    int64_t passes = 0;
    for (int64_t step = 0; step < schedule.steps(); ++step) {
      passes += std::ssize(cut_into_passes(dataset, schedule.examples(step), tokens_per_pass, own.count)) / own.count;
    }
    return passes;
  }
};

void run_steps(const Config& config, Batches& batches, Engine& engine, const ProfiledRun& run) {
  Metrics metrics(run.output_dir / "metrics.jsonl", config, run.steps, engine);
  const Profiler profiler(config, run);
  for (int64_t step = 0; step < run.steps; ++step) {
    const Range range("step", step);
    const Batch batch = batches.pack(step);
    const double rate = learning_rate(config, step, run.steps);
    engine.step(step, batch, rate);
    metrics.record(step, batches.schedule.epoch_of(step), batch, rate);
  }
  metrics.finish();
}

}  // namespace

// What is quick to check comes before what is slow to fetch, and nothing is written until all input has been read.
void train(const Config& config, const std::string& name) {
  accept_profile_requests();
  world::join(config);
  const MeshShape shape = mesh_shape(config, world::size());
  if (from_rank_0(world::rank() == 0 && RunFolder::holds_finished(config), "rank 0 to look at output_dir")) {
    log::info("{} already holds this job, finished. Set overwrite=true to run it again", config.output_dir);
    return;
  }
  const BaseModel base = fetched_once("the model's config.json", [&] { return open_base_model(config); });
  log::info("model    {}: {} parameters",
            base.files ? base.files->name() : config.model.preset + " with random weights",
            format_count(base.config.parameter_count()));
  const std::optional<Adapter> adapter =
      fetched_once("the initial adapter", [&] { return open_initial_adapter(config); });
  Device device = open_device(config);
  announce_device(device);

  const Backend& backend = device.backend;
  PlannedJob job{config,
                 choose_model(config, base.config, device.dtype, adapter),
                 shape,
                 {backend.name, backend.traits, backend.memory_bytes, host_memory_bytes() / world::local_size(),
                  backend.cuda_device < 0}};
  check_tensor_degree(job.model, shape.tensor);
  require_fit(job, plan_without_data(job));

  const FinalModel result = fetched_once("the tokenizer's download", [&] { return FinalModel(base); });
  const std::unique_ptr<Dataset> dataset = load_on_every_rank(config, base);
  require_same_data(config, *dataset);
  job.model.longest_example = longest_example(*dataset, base.config);
  Plan plan = agreed_plan(job, *dataset);

  const Mesh mesh = connect_mesh(shape, device.backend);
  std::optional<StoredWeights> weights;
  if (base.files) {
    bool changed = false;
    weights = fetched_once("the weights' download", [&] { return open_base_weights(*base.files, job.model, changed); });
    if (changed) plan = agreed_plan(job, *dataset);
    if (world::rank() == 0) warn_of_untrained_tokens(config, base, *dataset, weights->floats);
  }
  Engine engine(device.backend, plan.arena_bytes, mesh, config, job.model, plan.layout);
  const std::optional<StoredWeights> initial = adapter ? std::optional(StoredWeights{adapter->tensors}) : std::nullopt;
  load_weights(engine.ops(), engine.model().store(), WeightSet::adapters, initial ? &*initial : nullptr, config.seed);
  load_weights(engine.ops(), engine.model().store(), WeightSet::base, weights ? &*weights : nullptr, config.seed);
  engine.model().fill_rope_table();
  world::barrier("every rank to load its weights");

  Batches batches{*dataset,
                  StepSchedule(config, *dataset, sequence_limit(config, base.config), shape.data_ranks()),
                  plan.layout.tokens_per_pass,
                  backend.traits.row_multiple,
                  {mesh.data_rank(), shape.data_ranks()}};
  announce_run(job, plan, batches.schedule);
  std::optional<RunFolder> folder;
  if (world::rank() == 0) FinalModel::check_room(folder.emplace(config, name).path(), engine);
  const fs::path output_dir =
      from_rank_0(folder ? folder->path().string() : std::string(), "rank 0 to take output_dir");
  log::info("output   {}", output_dir.string());

  run_steps(config, batches, engine,
            {name, output_dir, device.backend, engine.arena(), device.dtype, batches.schedule.steps(),
             batches.count_passes(), world::rank(), world::size()});
  result.save(folder ? &*folder : nullptr, engine);
}

}  // namespace temper
