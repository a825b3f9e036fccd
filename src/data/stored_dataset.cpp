#include "src/data/stored_dataset.hpp"

#include <algorithm>

namespace temper {

int count_targets(const Example& example) {
  if (example.labels.empty()) return 0;
  return static_cast<int>(
      std::count_if(example.labels.begin() + 1, example.labels.end(), [](int32_t label) { return label != kNoLabel; }));
}

void StoredDataset::append(const Example& example) {
  const int64_t start = std::ssize(ids_);
  const auto length = static_cast<int>(example.ids.size());
  entries_.push_back({start, length, count_targets(example)});
  ids_.insert(ids_.end(), example.ids.begin(), example.ids.end());
  for (int i = 0; i < length; ++i) {
    const int32_t label = example.labels[i];
    labelled_.push_back(label != kNoLabel);
    if (label != kNoLabel && label != example.ids[i]) other_labels_.push_back({start + i, label});
  }
}

void StoredDataset::read(int64_t index, Example& out) const {
  const auto [start, length, targets] = entries_.at(index);
  out.ids.assign(ids_.begin() + start, ids_.begin() + start + length);
  out.labels.resize(length);
  for (int i = 0; i < length; ++i) out.labels[i] = labelled_[start + i] ? out.ids[i] : kNoLabel;
  for (auto other = std::ranges::lower_bound(other_labels_, start, {}, &OtherLabel::position);
       other != other_labels_.end() && other->position < start + length; ++other) {
    out.labels[other->position - start] = other->label;
  }
}

}  // namespace temper
