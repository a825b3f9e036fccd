#include "temper/train/plan.hpp"

#include "temper/cuda/backend.hpp"
#include "temper/train/job.hpp"
#include "test/support/support.hpp"

namespace temper {
namespace {

// What the driver reports for an "80 GB" H100 is 79.1 GiB.
const PlanTarget kH100{"an H100", cuda_traits(), 79 * kGiB};

struct PlannedRecipe {
  Config config;
  ModelSpec model;
  Plan plan;
};

// A shipped recipe, with rows as long as it allows.
PlannedRecipe plan_recipe(const std::string& recipe, const std::string& preset, std::vector<std::string> overrides) {
  overrides.insert(overrides.end(), {"model.preset=" + preset, "dataset.format=synthetic"});
  const Config config = load_config("configs/" + recipe, overrides);
  const LlamaConfig llama = llama_preset(preset);
  const int64_t length = sequence_limit(config, llama);
  ModelSpec model{llama, DType::bf16, {}, length};
  if (config.method == Method::lora) {
    model.lora = {config.lora.rank, config.lora.alpha, config.lora.dropout, false, config.lora.targets};
  }
  const auto data = load_dataset({config.dataset, length, llama.vocabulary}).examples;
  return {config, model, plan_run(config, model, kH100, *data, length)};
}

}  // namespace

TEST_CASE("plan: every shipped recipe fits one 80 GB GPU, even if all rows are full") {
  for (const auto& [recipe, preset] :
       std::vector<std::pair<std::string, std::string>>{{"llama2_7b_lora.toml", "llama2-7b"},
                                                        {"llama2_7b_full.toml", "llama2-7b"},
                                                        {"llama3_1_8b_lora.toml", "llama3.1-8b"},
                                                        {"llama3_2_1b_lora.toml", "llama3.2-1b"},
                                                        {"llama3_2_1b_full.toml", "llama3.2-1b"}}) {
    const Plan plan = plan_recipe(recipe, preset, {}).plan;
    const std::string sizes = recipe + ": " + describe_memory(plan.peak);
    CHECK_MESSAGE(plan.fits(), sizes);
  }
}

TEST_CASE("plan: full Llama 2 7B takes 2 bytes a weight, 4 a gradient and 4 for bf16 moments") {
  constexpr int64_t kParameters = 6'738'415'616;
  const auto bytes = plan_recipe("llama2_7b_full.toml", "llama2-7b", {}).plan.peak.by_category;
  CHECK(bytes[static_cast<size_t>(Category::parameters)] == 2 * kParameters + kMiB);  // and RoPE's table
  CHECK(bytes[static_cast<size_t>(Category::gradients)] == 4 * kParameters);
  CHECK(bytes[static_cast<size_t>(Category::optimizer_state)] == 4 * kParameters);
}

TEST_CASE("plan: passes shrink to fit the limit, unless their size was set") {
  CHECK(plan_recipe("llama2_7b_lora.toml", "llama2-7b", {}).plan.data.pass_tokens == 8192);
  const Plan shrunk = plan_recipe("llama2_7b_lora.toml", "llama2-7b", {"memory.limit=40GiB"}).plan;
  CHECK(shrunk.fits());
  CHECK(shrunk.data.pass_tokens == 4096);

  const PlannedRecipe fixed =
      plan_recipe("llama2_7b_lora.toml", "llama2-7b", {"memory.limit=40GiB", "memory.tokens_per_pass=8192"});
  testing::check_input_error(
      [&] { require_fit(fixed.plan, fixed.config, fixed.model, kH100); },
      {"passes of 8192 tokens", "memory.limit is 40.0 GiB", "parameters 12.6 GiB", "a smaller memory.tokens_per_pass"});
}

TEST_CASE("plan: full Llama 2 7B with fp32 moments is refused, with the setting that helps") {
  const PlannedRecipe run = plan_recipe("llama2_7b_full.toml", "llama2-7b", {"optimizer.state_dtype=fp32"});
  testing::check_input_error(
      [&] { require_fit(plan_without_data(run.config, run.model, kH100), run.config, run.model, kH100); },
      {"before any data", "an H100 has 79.0 GiB", "optimizer state 50.2 GiB", "optimizer.state_dtype=bf16"});
}

}  // namespace temper
