#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace temper {

// Rows of examples, as one list: row r is examples[starts[r] .. starts[r + 1]).
struct PackedRows {
  std::vector<int64_t> examples;
  std::vector<int64_t> starts{0};
};

// Fills rows of `row_tokens` with whole examples, in n log n time. A row takes the next examples of `order` until it
// is nearly full, and then, from further on, those that fill it best. `lengths` is by example.
PackedRows pack_rows(std::span<const int64_t> order, std::span<const int> lengths, int64_t row_tokens);

}  // namespace temper
