// Faults planted in the real kernels and the real training loop. Each must be caught, and by the check meant for it.
#include <cmath>

#include "test/sim/sim.hpp"
#include "test/support/tiny_run.hpp"

namespace temper::testing {
namespace {

RunResult run_with_fault(TinyRun& tiny, const std::string& fault) {
  const ScopedEnvironment planted("TEMPER_SIM_FAULT", fault);
  return tiny.run({"device=cuda", "method=full", "max_steps=1"}, "./train-sim");
}

TEST_CASE("planted faults: each is caught in a training run that passes without it") {
  TinyRun tiny;
  const RunResult sound = run_with_fault(tiny, "none");
  REQUIRE_MESSAGE(sound.status == 0, sound.err);
  REQUIRE(std::isfinite(sound.metric("grad_norm").at(0)));

  {
    INFO("without its barrier, RMSNorm's weight gradient reads shared memory that is not yet written");
    const RunResult run = run_with_fault(tiny, "skip-barrier:add_partial_sums_kernel");
    CHECK_MESSAGE(std::isnan(run.metric("grad_norm").at(0)), run.err);
  }
  {
    INFO("an overrun from one tensor into the next");
    const RunResult run = run_with_fault(tiny, "overrun:swiglu_kernel");
    CHECK(run.status == sim::kFailureStatus);
    check_contains(run.err, {"a write 0 bytes past the end of a device allocation", "swiglu_kernel"});

    const ScopedEnvironment plain_arena("TEMPER_ISOLATE_TENSORS", "0");
    const RunResult hidden = run_with_fault(tiny, "overrun:swiglu_kernel");
    CHECK_MESSAGE(hidden.status == 0, hidden.err);
  }
  {
    INFO("without its wait, the embedding looks up token ids that have not arrived");
    const RunResult run = run_with_fault(tiny, "drop-wait");
    CHECK(run.status == sim::kFailureStatus);
    check_contains(run.err, {"before a device allocation", "gather_rows_kernel"});
  }
  {
    INFO("a misspelt fault must not pass for one that went unnoticed");
    const RunResult run = run_with_fault(tiny, "drop-weight");
    CHECK(run.status == sim::kFailureStatus);
    check_contains(run.err, {"TEMPER_SIM_FAULT", "drop-weight"});
  }
}

}  // namespace
}  // namespace temper::testing
