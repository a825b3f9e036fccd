#include "temper/data/step_schedule.hpp"

#include <algorithm>
#include <limits>
#include <numeric>

#include "temper/core/random.hpp"

namespace temper {
namespace {

constexpr int64_t kNoLimit = std::numeric_limits<int64_t>::max();

int64_t saturating_product(int64_t a, int64_t b) { return a > kNoLimit / b ? kNoLimit : a * b; }

}  // namespace

StepSchedule::StepSchedule(const Config& config, const Dataset& dataset, int64_t /*max_seq_len*/, int data_ranks)
    : batch_(std::min(dataset.size(), config.global_batch_size.value_or(saturating_product(
                                          config.batch_size * data_ranks, config.gradient_accumulation_steps)))),
      steps_per_epoch_(std::min(ceil_div(dataset.size(), batch_), config.max_steps_per_epoch.value_or(kNoLimit))),
      steps_(std::min(saturating_product(steps_per_epoch_, config.epochs), config.max_steps.value_or(kNoLimit))),
      shuffle_(config.dataset.shuffle),
      seed_(config.seed),
      order_(dataset.size()) {}

std::span<const int64_t> StepSchedule::examples(int64_t step) {
  if (epoch_of(step) != ordered_epoch_) {
    ordered_epoch_ = epoch_of(step);
    std::iota(order_.begin(), order_.end(), 0);
    // Fisher-Yates, written out because std::shuffle's result differs between standard libraries.
    const RandomKey key = RandomKey(seed_, RandomUse::shuffle)[ordered_epoch_];
    for (size_t i = order_.size() - 1; shuffle_ && i > 0; --i) std::swap(order_[i], order_[key.bits(i) % (i + 1)]);
  }
  const int64_t first = step % steps_per_epoch_ * batch_;
  return std::span(order_).subspan(first, std::min(batch_, std::ssize(order_) - first));
}

}  // namespace temper
