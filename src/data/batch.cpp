#include "temper/data/batch.hpp"

#include <algorithm>
#include <numeric>
#include <optional>
#include <queue>
#include <set>

#include "temper/core/error.hpp"
#include "temper/core/numeric.hpp"

namespace temper {
namespace {

struct Item {
  int32_t place;
  int length;
};

// Each into the fullest pass that has room: few passes, but the last may be nearly empty.
std::vector<PassCut> best_fit(std::span<const Item> longest_first, int64_t capacity) {
  std::vector<PassCut> passes;
  std::set<std::pair<int64_t, size_t>> by_room;
  for (const Item& item : longest_first) {
    require(item.length <= capacity, "an example of {} tokens in passes of {}", item.length, capacity);
    const auto tightest = by_room.lower_bound({item.length, 0});
    const size_t index = tightest == by_room.end() ? passes.size() : by_room.extract(tightest).value().second;
    PassCut& pass = index == passes.size() ? passes.emplace_back() : passes[index];
    pass.places.push_back(item.place);
    pass.tokens += item.length;
    if (pass.tokens < capacity) by_room.emplace(capacity - pass.tokens, index);
  }
  return passes;
}

// Each into the emptiest of `count` passes: even ones, if that fits.
std::optional<std::vector<PassCut>> deal_evenly(std::span<const Item> longest_first, int64_t capacity, size_t count) {
  using Load = std::pair<int64_t, size_t>;  // tokens, pass
  std::priority_queue<Load, std::vector<Load>, std::greater<>> emptiest;
  for (size_t i = 0; i < count; ++i) emptiest.emplace(0, i);
  std::vector<PassCut> passes(count);
  for (const Item& item : longest_first) {
    const size_t index = emptiest.top().second;
    emptiest.pop();
    passes[index].places.push_back(item.place);
    passes[index].tokens += item.length;
    if (passes[index].tokens > capacity) return std::nullopt;
    emptiest.emplace(passes[index].tokens, index);
  }
  return passes;
}

}  // namespace

void PackedPass::add(const Example& example, int32_t place) {
  const auto length = static_cast<int32_t>(example.ids.size());
  for (int32_t i = 0; i < length; ++i) {
    ids.push_back(example.ids[i]);
    positions.push_back(i);
    examples.push_back(place);
    if (i + 1 == length || example.labels[i + 1] == kNoLabel) continue;
    target_rows.push_back(starts.back() + i);
    targets.push_back(example.labels[i + 1]);
  }
  starts.push_back(starts.back() + length);
}

void PackedPass::finish(int64_t row_multiple) {
  const int64_t rows = round_up(starts.back(), row_multiple);
  for (auto* array : {&ids, &positions, &examples, &rows_by_id}) array->resize(rows);
  std::iota(rows_by_id.begin(), rows_by_id.end(), 0);
  std::ranges::stable_sort(rows_by_id, {}, [&](int32_t row) { return ids[row]; });
}

std::vector<PassCut> cut_into_passes(const Dataset& dataset, std::span<const int64_t> examples, int64_t tokens_per_pass,
                                     int ranks) {
  std::vector<Item> items;
  for (const int64_t example : examples) items.push_back({static_cast<int32_t>(items.size()), dataset.length(example)});
  std::ranges::stable_sort(items, std::greater{}, &Item::length);
  std::vector<PassCut> passes = best_fit(items, tokens_per_pass);
  if (ranks == 1) return passes;

  // Ranks wait for each other in every pass, so passes of like size run side by side.
  passes.resize(round_up(std::ssize(passes), ranks));
  if (auto even = deal_evenly(items, tokens_per_pass, passes.size())) passes = std::move(*even);
  std::ranges::stable_sort(passes, std::greater{}, &PassCut::tokens);
  return passes;
}

Batch pack_batch(const Dataset& dataset, std::span<const int64_t> examples, int64_t tokens_per_pass,
                 int64_t row_multiple, DataRank rank) {
  Batch batch;
  for (const int64_t example : examples) {
    batch.tokens += dataset.length(example);
    batch.target_count += dataset.target_count(example);
  }
  const std::vector<PassCut> cuts = cut_into_passes(dataset, examples, tokens_per_pass, rank.count);
  Example example;
  for (size_t i = rank.index; i < cuts.size(); i += rank.count) {
    PackedPass& pass = batch.passes.emplace_back();
    for (const int32_t place : cuts[i].places) {
      dataset.read(examples[place], example);
      pass.add(example, place);
    }
    if (cuts[i].places.empty()) pass.add({{0}, {kNoLabel}}, 0);
    pass.finish(row_multiple);
  }
  return batch;
}

}  // namespace temper
