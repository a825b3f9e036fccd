#pragma once

#include <functional>
#include <optional>
#include <string>

#include "temper/formats/peft.hpp"
#include "temper/train/job.hpp"
#include "temper/train/plan.hpp"

// The model that `eval`, `generate` and `export` work on.
namespace temper {

// A run's final/, and the settings that made it.
struct FinishedRun {
  fs::path final_folder;
  Config config;
};

// output_dir's, or with no output_dir that of the newest runs/<name>-N that trained this model, preferring this very
// job. Says which, and how the run's settings differ. An output_dir with another model's result is an InputError.
std::optional<FinishedRun> find_finished_run(const Config& config, const std::string& name);

// The base and any adapter, before any weight is fetched.
struct ServedModel {
  // The run's result, or without one the model as configured.
  ServedModel(const Config& asked, const std::optional<FinishedRun>& run);

  ModelSpec spec(DType dtype) const;

  Config config;                                // its `model` names `base`
  std::optional<Config::Dataset> trained_with;  // none if nothing says that it was tuned
  BaseModel base;
  std::optional<Adapter> adapter;
};

// A served model on this rank's device, with no gradients and no optimizer state.
class LoadedModel {
 public:
  using Planner = std::function<Plan(const PlannedJob&)>;

  // A plan that does not fit is an InputError. With a mesh of one rank, it says nothing to the world's others.
  LoadedModel(const ServedModel& model, MeshShape shape, int64_t longest_example, const Planner& plan);

  Engine& engine() { return *engine_; }

 private:
  Device device_;
  std::optional<Engine> engine_;
};

}  // namespace temper
