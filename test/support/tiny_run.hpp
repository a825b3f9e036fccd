#pragma once

#include <map>
#include <string>
#include <vector>

#include "test/support/support.hpp"

namespace temper::testing {

using Words = std::vector<std::string>;
using Weights = std::map<std::string, std::vector<float>>;

// Every tensor of the safetensors files in a folder, widened.
Weights read_weights(const fs::path& folder);

// |a - b| / |b| in L2, over the changes from `start` (or from zero, where it lacks the tensor), for the worst tensor.
double worst_update_error(const Weights& start, const Weights& a, const Weights& b);

struct RunResult : ProgramResult {
  fs::path folder;  // output_dir

  std::vector<double> metric(const std::string& key) const;  // from each line of metrics.jsonl; NaN for null
  Weights weights() const { return read_weights(folder / "final"); }
};

// A tiny Llama (2 layers, hidden 48, 4 query and 2 key heads of 16, vocabulary 101) in a folder, and six uneven rows
// of tokens, partly masked. The config takes 2 steps of 3 rows with LoRA on the CPU.
class TinyRun {
 public:
  explicit TinyRun(bool tied_embeddings = false);

  const TempDir& dir() const { return dir_; }
  fs::path model() const { return dir_ / "model"; }
  fs::path config() const { return dir_ / "tiny.toml"; }

  // Into a new output_dir, unless `overrides` names one.
  RunResult run(const Words& overrides = {}, const std::string& program = "./train");
  // The same, and it must succeed.
  RunResult train(const Words& overrides = {}, const std::string& program = "./train");

  // Replaces the model's weights. A tensor with an unknown name or another size is written as a vector.
  void write_model(const Weights& weights) const;

 private:
  TempDir dir_;
  int runs_ = 0;
};

Words operator+(Words a, const Words& b);

}  // namespace temper::testing
