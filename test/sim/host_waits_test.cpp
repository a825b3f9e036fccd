#include <cstdio>

#include "test/support/tiny_run.hpp"

namespace temper::testing {
namespace {

struct RunCounts {
  int launches = 0;
  int host_waits = 0;
};

RunCounts counts_of_run(TinyRun& tiny, const Words& overrides) {
  const ScopedEnvironment counting("TEMPER_SIM_COUNTS", "1");
  const std::string err = tiny.train(Words{"device=cuda", "log_every_n_steps=100"} + overrides, "./train-sim").err;
  RunCounts counts;
  REQUIRE(std::sscanf(err.substr(err.rfind("simulator: ")).c_str(), "simulator: %d launches, %d host waits",
                      &counts.launches, &counts.host_waits) == 2);
  return counts;
}

TEST_CASE("host waits: there is none inside a step") {
  TinyRun tiny;
  for (const Words& method : {Words{"method=full"}, Words{"method=lora", "lora.dropout=0.1"},
                              Words{"method=qlora", "memory.recompute=full", "memory.offload_activations=true",
                                    "memory.offload_optimizer=true"}}) {
    INFO(method[0]);
    const RunCounts two_steps = counts_of_run(tiny, method);
    const RunCounts more =
        counts_of_run(tiny, method + Words{"epochs=2", "max_seq_len=70", "memory.tokens_per_pass=70"});
    CHECK(more.launches > two_steps.launches);
    // Two more steps, and more passes. Before each step the host waits once, for the step before the last.
    CHECK(more.host_waits == two_steps.host_waits + 2);
  }
}

}  // namespace
}  // namespace temper::testing
