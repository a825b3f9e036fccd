#include <cmath>

#include "test/support/tiny_run.hpp"

namespace temper::testing {
namespace {

// Two steps of 109 and 69 tokens in uneven rows, with GQA; the first takes two passes. With this eps an update is in
// proportion to its gradient. With the usual one, the rounding of a gradient near zero would decide a whole step.
const Words kSimulatedJob{"memory.tokens_per_pass=70", "optimizer.lr=0.5", "optimizer.eps=1"};

double worst_metric_error(const RunResult& got, const RunResult& want) {
  double worst = 0;
  for (const char* key : {"loss", "grad_norm"}) {
    for (int step = 0; step < 2; ++step) {
      const double error = std::abs(got.metric(key).at(step) / want.metric(key).at(step) - 1);
      REQUIRE(std::isfinite(error));
      worst = std::max(worst, error);
    }
  }
  return worst;
}

}  // namespace

TEST_CASE("training: whole runs in the simulator match the CPU's") {
  const Words no_adapter;
  const Words all_targets{"lora.rank=8"};
  const Words some_targets{"lora.rank=3", "lora.targets=[q_proj,v_proj,up_proj]"};
  const struct {
    Words adapter;  // a first run makes it, so that B is not zero
    Words job;
    std::string path;
    bool bf16;
    bool tied;
  } cases[] = {{no_adapter, {"method=full"}, "cuda.matmul=cublaslt", false, false},
               {all_targets, {"lora.dropout=0.1"}, "cuda.matmul=portable", false, false},
               {all_targets, {}, "cuda.attention=cudnn", true, false},
               {some_targets, {"lora.dropout=0.1"}, "cuda.attention=portable", true, true},
               {no_adapter, {"method=full", "optimizer.state_dtype=bf16"}, "cuda.attention=cudnn", true, true},
               {no_adapter, {"method=full"}, "cuda.attention=portable", true, false}};
  for (const auto& row : cases) {
    INFO("case ", &row - cases, ", ", row.path);
    TinyRun tiny(row.tied);
    fs::path start = tiny.model();
    Words job = kSimulatedJob + row.job;
    if (!row.adapter.empty()) {
      start = tiny.train(row.adapter).folder / "final";
      job.push_back("lora.init_from=" + start.string());
    }
    const Words dtype{row.bf16 ? "dtype=bf16" : "dtype=fp32"};
    const RunResult gpu = tiny.train(job + dtype + Words{row.path, "device=cuda"}, "./train-sim");
    const RunResult cpu = tiny.train(job + dtype);
    CHECK(gpu.metric("passes") == std::vector<double>{2, 1});
    CHECK_MESSAGE(gpu.err.find("warning") == std::string::npos, gpu.err);

    // In bf16 the devices round activations in different places, and a weight with no master moves by whole ulps.
    const double bf16_update_tolerance = row.adapter.empty() ? 0.1 : 0.03;
    CHECK(worst_metric_error(gpu, cpu) < (row.bf16 ? 5e-3 : 1e-5));
    CHECK(worst_update_error(read_weights(start), gpu.weights(), cpu.weights()) <
          (row.bf16 ? bf16_update_tolerance : 1e-4));
  }
}

TEST_CASE("training: the host running ahead, in the plain arena, changes no bit") {
  TinyRun tiny;
  // No clipping: isolated tensors sum the gradient's norm in another order.
  const Words job{"device=cuda", "deterministic=true", "clip_grad_norm=0", "max_seq_len=30", "batch_size=1"};
  const Weights waiting = tiny.train(job, "./train-sim").weights();
  const ScopedEnvironment plain("TEMPER_ISOLATE_TENSORS", "0");
  const ScopedEnvironment order("TEMPER_SIM_ORDER", "reverse");
  CHECK(tiny.train(job + Words{"log_every_n_steps=100"}, "./train-sim").weights() == waiting);
}

}  // namespace temper::testing
