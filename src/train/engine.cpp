#include "temper/train/engine.hpp"

#include <utility>

namespace temper {

Engine::Engine(Backend& backend, int64_t arena_bytes, const Config& config, const ModelSpec& model,
               const DataExtent& data)
    : arena_(*backend.runtime, arena_bytes, Arena::isolation_requested()),
      ops_(backend, arena_),
      model_(ops_, model),
      optimizer_(ops_, model_.store(), config),
      feed_(ops_, data.step_tokens, data.step_passes),
      sums_(arena_.allocate("step sums", Category::temporaries, DType::f32, {kMaxUncollected, 2})),
      dropout_(config.seed, RandomUse::dropout) {}

void Engine::step(int64_t index, const Batch& batch, double learning_rate) {
  arena_.reset_peak();
  const Tensor sums = sums_.slice_rows(uncollected_++, 1);
  const std::vector<Pass> passes = feed_.send(batch, dropout_[index]);
  ops_.fill(sums, 0);
  for (const Pass& pass : passes) {
    const Range range("pass", &pass - passes.data());
    model_.accumulate_gradients(pass, sums.slice_cols(0, 1), 1 / static_cast<float>(batch.target_count));
  }
  optimizer_.update(index, learning_rate, sums.slice_cols(1, 1));
}

std::vector<StepSums> Engine::collect() {
  std::vector<StepSums> sums(std::exchange(uncollected_, 0));
  ops_.runtime().download(sums.data(), sums_.data(), sums_.slice_rows(0, std::ssize(sums)).bytes());
  return sums;
}

}  // namespace temper
