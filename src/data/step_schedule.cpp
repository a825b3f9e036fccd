#include "temper/data/step_schedule.hpp"

#include <algorithm>
#include <limits>
#include <numeric>
#include <unordered_map>

#include "src/data/packing.hpp"
#include "temper/core/random.hpp"

namespace temper {
namespace {

constexpr int64_t kNoLimit = std::numeric_limits<int64_t>::max();

int64_t saturating_product(int64_t a, int64_t b) { return a > kNoLimit / b ? kNoLimit : a * b; }

// 0 .. count - 1, shuffled if there is a key.
std::vector<int64_t> permutation(int64_t count, const std::optional<RandomKey>& key) {
  std::vector<int64_t> order(count);
  std::iota(order.begin(), order.end(), 0);
  // Fisher-Yates, written out because std::shuffle's result differs between standard libraries.
  for (size_t i = order.size() - 1; key && i > 0; --i) std::swap(order[i], order[key->bits(i) % (i + 1)]);
  return order;
}

}  // namespace

// Examples are packed once, so that every epoch has the same number of steps.
struct StepSchedule::Packing {
  std::vector<int> lengths;
  PackedRows rows;
};

StepSchedule::StepSchedule(const Config& config, const Dataset& dataset, int64_t max_seq_len, int data_ranks)
    : shuffle_(config.dataset.shuffle), seed_(config.seed), rows_(dataset.size()) {
  if (config.dataset.packed) {
    std::vector<int> lengths(dataset.size());
    for (int64_t i = 0; i < dataset.size(); ++i) lengths[i] = dataset.length(i);
    PackedRows rows = pack_rows(permutation(dataset.size(), epoch_key(0)), lengths, max_seq_len);
    rows_ = std::ssize(rows.starts) - 1;
    packing_ = std::make_shared<const Packing>(Packing{std::move(lengths), std::move(rows)});
  }
  batch_ = std::min(rows_, config.global_batch_size.value_or(
                               saturating_product(config.batch_size * data_ranks, config.gradient_accumulation_steps)));
  steps_per_epoch_ = std::min(ceil_div(rows_, batch_), config.max_steps_per_epoch.value_or(kNoLimit));
  steps_ = std::min(saturating_product(steps_per_epoch_, config.epochs), config.max_steps.value_or(kNoLimit));
}

std::span<const int64_t> StepSchedule::examples(int64_t step) {
  if (epoch_of(step) != ordered_epoch_) {
    ordered_epoch_ = epoch_of(step);
    const std::optional<RandomKey> key = epoch_key(ordered_epoch_);
    order_ = std::make_shared<const PackedRows>(packing_ ? deal_rows(key) : PackedRows{permutation(rows_, key)});
  }
  const auto start_of = [&](int64_t row) { return packing_ ? order_->starts[row] : row; };
  const int64_t first_row = step % steps_per_epoch_ * batch_;
  const int64_t first = start_of(first_row);
  return std::span(order_->examples).subspan(first, start_of(std::min(first_row + batch_, rows_)) - first);
}

std::optional<RandomKey> StepSchedule::epoch_key(int64_t epoch) const {
  return shuffle_ ? std::optional(RandomKey(seed_, RandomUse::shuffle)[epoch]) : std::nullopt;
}

// The rows come in a new order, and examples of one length change places, so that they meet new neighbours.
PackedRows StepSchedule::deal_rows(const std::optional<RandomKey>& key) const {
  const auto& [lengths, packed] = *packing_;
  if (!key) return packed;
  std::unordered_map<int, std::vector<int64_t>> by_length;
  for (const int64_t example : permutation(std::ssize(lengths), (*key)[0]))
    by_length[lengths[example]].push_back(example);
  PackedRows dealt;
  for (const int64_t row : permutation(rows_, (*key)[1])) {
    for (int64_t at = packed.starts[row]; at < packed.starts[row + 1]; ++at) {
      std::vector<int64_t>& alike = by_length[lengths[packed.examples[at]]];
      dealt.examples.push_back(alike.back());
      alike.pop_back();
    }
    dealt.starts.push_back(std::ssize(dealt.examples));
  }
  return dealt;
}

}  // namespace temper
