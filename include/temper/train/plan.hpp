#pragma once

#include <string>

#include "temper/data/step_schedule.hpp"
#include "temper/train/engine.hpp"

namespace temper {

// The device that a run is planned for, which need not be here.
struct PlanTarget {
  std::string name;
  DeviceTraits traits;
  int64_t memory_bytes = 0;
};

// A run's memory, found by taking its largest step on the dry back end.
struct Plan {
  int64_t tokens_per_pass = 0;
  DataExtent data;
  MemoryUse peak;
  int64_t arena_bytes = 0;
  int64_t reserve_bytes = 0;  // outside the arena
  int64_t limit_bytes = 0;

  bool fits() const { return arena_bytes + reserve_bytes <= limit_bytes; }
};

// With next to no data: what the model and the optimizer need whatever the data set is.
Plan plan_without_data(const Config& config, ModelSpec model, const PlanTarget& target);

// Unless memory.tokens_per_pass is set, takes the largest passes that fit, or else the smallest possible.
Plan plan_run(const Config& config, const ModelSpec& model, const PlanTarget& target, const Dataset& dataset,
              int64_t max_seq_len);

// An InputError with the sizes and the settings that would help, unless the plan fits.
void require_fit(const Plan& plan, const Config& config, const ModelSpec& model, const PlanTarget& target);

// "parameters 12.6 GiB, gradients 76.2 MiB, ..."
std::string describe_memory(const MemoryUse& use);

}  // namespace temper
