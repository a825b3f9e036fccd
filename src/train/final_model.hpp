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
  FinalModel(const Config& config, const BaseModel& base);

  // Warns if `folder`'s disk has no room for it and for the checkpoints of `steps` steps.
  static void check_room(const fs::path& folder, const Config& config, int64_t steps, Engine& engine);

  // Publishes final/, or another such folder. Every rank takes part, and only rank 0 has the folder.
  void save(const RunFolder* folder, Engine& engine, const std::string& name = kFinalFolder) const;

 private:
  void write(const fs::path& to, const Llama& model, const TensorSource& source) const;

  std::string base_name_;  // as PEFT will look for it, from any working directory
  std::optional<fs::path> base_config_;
  std::vector<fs::path> companions_;
  std::optional<std::string> chat_template_;  // if training used another than the model's
};

}  // namespace temper
