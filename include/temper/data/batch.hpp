#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "temper/data/dataset.hpp"

namespace temper {

// Whole examples laid end to end, then filler rows (token 0, no target) up to the device's row multiple.
struct PackedPass {
  std::vector<int32_t> ids;          // [rows]
  std::vector<int32_t> positions;    // [rows] from 0 in each example
  std::vector<int32_t> examples;     // [rows] the example's place in its step
  std::vector<int32_t> rows_by_id;   // [rows] row numbers, by rising id
  std::vector<int32_t> starts{0};    // [examples + 1] each one's first row, then the end
  std::vector<int32_t> target_rows;  // [targets] the rows whose next token is learnt, rising
  std::vector<int32_t> targets;      // [targets] those next tokens

  void add(const Example& example, int32_t place);
  void finish(int64_t row_multiple);
};

// One optimizer step's data, for one rank.
struct Batch {
  std::vector<PackedPass> passes;
  int64_t tokens = 0;        // on all ranks
  int64_t target_count = 0;  // likewise
};

// A pass, as places in its step's list of examples.
struct PassCut {
  std::vector<int32_t> places;
  int64_t tokens = 0;
};

// Deals whole examples into few passes of at most `tokens_per_pass`, which must hold the longest.
// Every rank gets the same number, some perhaps empty: cut i is rank i % ranks's. Rank 0 gets the largest.
std::vector<PassCut> cut_into_passes(const Dataset& dataset, std::span<const int64_t> examples, int64_t tokens_per_pass,
                                     int ranks = 1);

// No cut of `tokens` has more passes than this: any two of them together overflow one.
inline int64_t most_passes(int64_t tokens, int64_t tokens_per_pass) {
  return tokens <= tokens_per_pass ? 1 : 2 * tokens / tokens_per_pass + 1;
}

struct DataRank {
  int index = 0;
  int count = 1;
};

// An empty cut becomes a pass of one token with nothing to learn, so that the rank still joins every collective.
Batch pack_batch(const Dataset& dataset, std::span<const int64_t> examples, int64_t tokens_per_pass,
                 int64_t row_multiple, DataRank rank = {});

}  // namespace temper
