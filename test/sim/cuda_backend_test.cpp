#include "temper/check/op_table.hpp"
#include "temper/cuda/backend.hpp"
#include "test/sim/sim.hpp"
#include "test/support/support.hpp"

namespace temper {
namespace {

using namespace testing;

void check_op_table_in(sim::Order order) {
  Backend backend = open_cuda_backend({});
  sim::set_order(order);
  int cases = 0;
  run_op_table(backend, OpTableSize::small, "", [&](const OpCaseResult& result) {
    ++cases;
    CHECK_MESSAGE(result.failure.empty(), fmt::format("{}, {}: {}", result.op, result.why, result.failure));
  });
  sim::set_order(sim::Order::mixed);
  CHECK(cases > 0);
}

TEST_CASE("cuda backend: every op matches float64 in forward order") { check_op_table_in(sim::Order::forward); }
TEST_CASE("cuda backend: every op matches float64 in reverse order") { check_op_table_in(sim::Order::reverse); }
TEST_CASE("cuda backend: every op matches float64 in shuffled order") { check_op_table_in(sim::Order::shuffled); }

TEST_CASE("cuda backend: a machine that cannot be used says why") {
  const struct {
    const char* machine;
    const char* reason;
  } cases[] = {{"no-driver", "no NVIDIA driver was found"},
               {"old-driver", "the NVIDIA driver supports CUDA 11.4"},
               {"no-gpu", "sees no GPU"},
               {"sm_75", "is sm_75, and Temper needs sm_80"}};
  for (const auto& c : cases) {
    const ScopedEnvironment machine("TEMPER_SIM_MACHINE", c.machine);
    const CudaDevices devices = find_cuda_devices();
    CHECK(devices.count == 0);
    check_contains(devices.why_none, {c.reason});
    check_input_error([] { open_cuda_backend({}); }, {"device = cuda", c.reason});
  }
  CHECK(find_cuda_devices().count == 1);
  check_input_error([] { open_cuda_backend({.device = 1}); }, {"there is no GPU 1"});
}

TEST_CASE("cuda backend: running out of memory gives the sizes") {
  const Backend backend = open_cuda_backend({.matmul = PathChoice::portable, .attention = PathChoice::portable});
  CHECK_THROWS_WITH_AS(backend.runtime->allocate(9 * kGiB), doctest::Contains("out of GPU memory: cannot allocate 9"),
                       RunError);
}

}  // namespace
}  // namespace temper
