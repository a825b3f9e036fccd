#include "temper/train/served_model.hpp"

#include "temper/core/log.hpp"
#include "temper/core/text.hpp"
#include "temper/model/tensor_split.hpp"
#include "temper/parallel/world.hpp"
#include "temper/train/model_choice.hpp"
#include "temper/train/plan_advice.hpp"

namespace temper {
namespace {

Config serving_config(Config config, const std::optional<FinishedRun>& run) {
  config.memory.offload_activations = config.memory.offload_optimizer = false;
  if (!run) return config;
  if (config.method == Method::full) {
    config.model.path = run->final_folder;
    config.model.preset.clear();
  } else {
    config.lora.init_from = run->final_folder;
    if (!config.model.preset.empty()) config.seed = run->config.seed;  // which made the base
  }
  return config;
}

}  // namespace

ServedModel::ServedModel(const Config& asked, const std::optional<FinishedRun>& run)
    : config(serving_config(asked, run)), base(open_base_model(config)), adapter(open_initial_adapter(config)) {
  if (run || adapter) trained_with = (run ? run->config : asked).dataset;
  if (adapter) config.lora.dropout = adapter->config.dropout;  // neither is used, so a difference is not worth a note
}

ModelSpec ServedModel::spec(DType dtype) const {
  ModelSpec chosen = choose_model(config, base.config, dtype, adapter);
  if (!adapter) chosen.lora.reset();  // a new one would add nothing
  chosen.frozen = true;
  return chosen;
}

LoadedModel::LoadedModel(const ServedModel& model, MeshShape shape, int64_t longest_example, const Planner& plan)
    : device_(open_device(model.config)) {
  const bool alone = shape.ranks() == 1;
  Backend& backend = device_.backend;
  PlannedJob job{model.config, model.spec(device_.dtype), shape, target_of(backend)};
  job.model.longest_example = longest_example;
  check_tensor_degree(job.model, shape.tensor);
  const auto fitting_plan = [&] {
    Layout layout = plan(job).layout;
    if (!alone) world::broadcast(std::as_writable_bytes(std::span(&layout, 1)), "rank 0's plan");
    const Plan own = dry_run(job, layout, alone ? 0 : world::rank());
    require_fit(job, own);
    return own;
  };
  Plan chosen = fitting_plan();

  const Mesh mesh = alone ? Mesh() : connect_mesh(shape, backend);
  std::optional<StoredWeights> weights;
  if (model.base.files) {
    bool changed = false;
    const auto open = [&] { weights = open_base_weights(*model.base.files, job.model, changed); };
    alone ? open() : world::first_one_then_all(open, "the weights' download");
    if (changed) chosen = fitting_plan();
  }
  log::info("memory   {} on {}, in {} ({})", format_bytes(chosen.arena_bytes), backend.name, name_of(device_.dtype),
            describe_memory(chosen.peak));
  Engine& loaded = engine_.emplace(backend, chosen.arena_bytes, mesh, job.config, job.model, chosen.layout);
  const ParameterStore& store = loaded.model().store();
  if (model.adapter) {
    const StoredWeights stored{model.adapter->tensors};
    load_weights(loaded.ops(), store, WeightSet::adapters, &stored, job.config.seed);
  }
  load_weights(loaded.ops(), store, WeightSet::base, weights ? &*weights : nullptr, job.config.seed);
  loaded.model().fill_rope_table();
  if (!alone) world::barrier("every rank to load its weights");
}

}  // namespace temper
