#pragma once

#include <deque>
#include <vector>

#include "temper/data/dataset.hpp"

namespace temper {

int count_targets(const Example& example);

// Examples in memory, at four bytes and one bit a token. A label is nearly always its token or kNoLabel.
class StoredDataset : public Dataset {
 public:
  void append(const Example& example);

  int64_t size() const override { return std::ssize(entries_); }
  int length(int64_t index) const override { return entries_.at(index).length; }
  int target_count(int64_t index) const override { return entries_.at(index).targets; }
  void read(int64_t index, Example& out) const override;

 private:
  struct Entry {
    int64_t start;
    int length;
    int targets;
  };
  struct OtherLabel {
    int64_t position;
    int32_t label;
  };

  // Deques grow without copying, so loading never holds two copies.
  std::deque<Entry> entries_;
  std::deque<int32_t> ids_;
  std::vector<bool> labelled_;
  std::deque<OtherLabel> other_labels_;  // by position
};

}  // namespace temper
