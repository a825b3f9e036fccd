#include "src/data/packing.hpp"

#include <algorithm>
#include <map>
#include <optional>

namespace temper {
namespace {

// The examples that no row has yet. Of those with one length, the earliest always goes first.
class WaitingExamples {
 public:
  WaitingExamples(std::span<const int64_t> order, std::span<const int> lengths)
      : order_(order), lengths_(lengths), taken_(order.size()) {
    for (int64_t place = std::ssize(order) - 1; place >= 0; --place) places_[lengths[order[place]]].push_back(place);
  }

  bool empty() const { return places_.empty(); }
  int earliest_length() const { return lengths_[order_[earliest_]]; }

  // The length that fills the room, or `in_pairs` does so with one other, or else the longest that fits.
  std::optional<int> best_length_for(int64_t room, bool in_pairs) const {
    constexpr int kMostTried = 64;
    const auto longest = std::make_reverse_iterator(places_.upper_bound(room));
    if (longest == places_.rend()) return std::nullopt;
    auto first = longest;
    for (int tried = 0; in_pairs && tried < kMostTried && first != places_.rend(); ++tried, ++first) {
      const auto& [length, places] = *first;
      const int64_t rest = room - length;
      if (rest == 0 || (rest == length ? places.size() > 1 : places_.contains(rest))) return length;
    }
    return longest->first;
  }

  int64_t take(int length) {
    const auto found = places_.find(length);
    const int64_t place = found->second.back();
    found->second.pop_back();
    if (found->second.empty()) places_.erase(found);
    taken_[place] = true;
    while (!empty() && taken_[earliest_]) ++earliest_;
    return order_[place];
  }

 private:
  std::span<const int64_t> order_;
  std::span<const int> lengths_;
  std::map<int64_t, std::vector<int64_t>> places_;  // in `order`, by length; the earliest is last
  std::vector<bool> taken_;                         // by place
  int64_t earliest_ = 0;
};

int median_length(std::span<const int> lengths) {
  std::vector<int> sorted(lengths.begin(), lengths.end());
  const auto middle = sorted.begin() + std::ssize(sorted) / 2;
  std::ranges::nth_element(sorted, middle);
  return *middle;
}

}  // namespace

PackedRows pack_rows(std::span<const int64_t> order, std::span<const int> lengths, int64_t row_tokens) {
  // Many examples are about this long, so a gap that is no smaller can be closed almost exactly.
  const int closable = median_length(lengths);
  PackedRows rows;
  for (WaitingExamples waiting(order, lengths); !waiting.empty(); rows.starts.push_back(std::ssize(rows.examples))) {
    int64_t room = row_tokens;
    for (std::optional<int> length = waiting.earliest_length(); length;) {
      rows.examples.push_back(waiting.take(*length));
      room -= *length;
      const bool in_order = !waiting.empty() && room - waiting.earliest_length() >= closable;
      // A wide gap is better spent on one long example, which would be harder to place later.
      length =
          in_order ? waiting.earliest_length() : waiting.best_length_for(room, /*in_pairs=*/room <= row_tokens / 4);
    }
  }
  return rows;
}

}  // namespace temper
