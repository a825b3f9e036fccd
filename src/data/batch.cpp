#include "temper/data/batch.hpp"

#include <algorithm>
#include <numeric>

#include "temper/core/error.hpp"
#include "temper/core/numeric.hpp"

namespace temper {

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

std::vector<PassCut> cut_into_passes(const Dataset& dataset, std::span<const int64_t> examples,
                                     int64_t tokens_per_pass) {
  const auto length_at = [&](int32_t place) { return dataset.length(examples[place]); };
  std::vector<int32_t> longest_first(examples.size());
  std::iota(longest_first.begin(), longest_first.end(), 0);
  std::ranges::stable_sort(longest_first, std::greater{}, length_at);

  std::vector<PassCut> passes;
  for (const int32_t place : longest_first) {
    const int length = length_at(place);
    require(length <= tokens_per_pass, "an example of {} tokens in passes of {}", length, tokens_per_pass);
    auto pass = std::ranges::find_if(passes, [&](const PassCut& p) { return p.tokens + length <= tokens_per_pass; });
    if (pass == passes.end()) pass = passes.emplace(passes.end());
    pass->places.push_back(place);
    pass->tokens += length;
  }
  return passes;
}

Batch pack_batch(const Dataset& dataset, std::span<const int64_t> examples, int64_t tokens_per_pass,
                 int64_t row_multiple) {
  Batch batch;
  Example example;
  for (const PassCut& cut : cut_into_passes(dataset, examples, tokens_per_pass)) {
    PackedPass& pass = batch.passes.emplace_back();
    for (const int32_t place : cut.places) {
      dataset.read(examples[place], example);
      pass.add(example, place);
    }
    pass.finish(row_multiple);
    batch.tokens += cut.tokens;
    batch.target_count += std::ssize(pass.targets);
  }
  return batch;
}

}  // namespace temper
