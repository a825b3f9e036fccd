#pragma once

#include <vector>

#include "temper/train/engine.hpp"
#include "temper/train/job.hpp"
#include "temper/train/run_folder.hpp"

namespace temper {

// A run's result, in the form that transformers or PEFT loads.
class FinalModel {
 public:
  // Fetches now whatever saving will need, so that the end of a long run does not depend on the network.
  explicit FinalModel(const BaseModel& base);

  // Warns if `folder`'s disk has no room for it.
  static void check_room(const fs::path& folder, Engine& engine);

  // Publishes final/. Every rank takes part, and only rank 0 has the folder.
  void save(const RunFolder* folder, Engine& engine) const;

 private:
  void write(const fs::path& to, const Llama& model, const TensorSource& source) const;

  std::string base_name_;  // as PEFT will look for it, from any working directory
  std::optional<fs::path> base_config_;
  std::vector<fs::path> companions_;
};

}  // namespace temper
