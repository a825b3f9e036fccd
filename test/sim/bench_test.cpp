#include "kernels/bench/suite.hpp"
#include "test/support/support.hpp"

namespace temper {
namespace {

Json run_simulated_benchmarks(std::vector<std::string> filters) {
  const bench::Options options{.filters = std::move(filters),
                               .device = "cuda",
                               .models = {"tiny"},
                               .length = 9,
                               .cache_bytes = 32 * kKiB,
                               .seconds = 0};
  return bench::run_suite(bench::select_entries(options), options, [](const std::string& /*line*/) {});
}

TEST_CASE("bench: on a GPU each path runs and is checked, and one that is wrong fails alone") {
  const testing::ScopedEnvironment wrong("TEMPER_SIM_CUBLASLT", "wrong");
  const Json report = run_simulated_benchmarks({"lora_a.y", "attention_backward", "rmsnorm/"});
  std::string outcomes;
  for (const Json& result : report["devices"][0]["results"]) {
    outcomes += fmt::format("{} {}\n", result["name"].get<std::string>(), result.contains("failure") ? "fails" : "ok");
  }
  CHECK(outcomes ==
        "matmul.lora_a.y/tiny/cublaslt fails\n"
        "matmul.lora_a.y/tiny/portable ok\n"
        "attention_backward/tiny/cudnn ok\n"
        "attention_backward/tiny/flash ok\n"
        "attention_backward/tiny/portable ok\n"
        "rmsnorm/tiny ok\n");
  CHECK(report["failed"] == 1);
}

}  // namespace
}  // namespace temper
