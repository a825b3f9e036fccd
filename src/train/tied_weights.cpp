#include "src/train/tied_weights.hpp"

#include <algorithm>

#include "temper/model/llama.hpp"

namespace temper {
namespace {

bool same_content(const StoredTensor& a, const StoredTensor& b) {
  if (a.dtype != b.dtype || a.shape != b.shape) return false;
  std::vector<std::byte> left;
  std::vector<std::byte> right;
  for (int64_t first = 0; first < a.bytes && left == right; first += kMiB) {
    left.resize(std::min(kMiB, a.bytes - first));
    right.resize(left.size());
    a.read(first, left);
    b.read(first, right);
  }
  return left == right;
}

}  // namespace

bool merge_tied_weights(StoredTensors& stored) {
  const auto head = stored.by_name.find(kHeadTensor);
  if (head == stored.by_name.end()) return true;
  const auto [embedding, was_missing] = stored.by_name.try_emplace(kEmbeddingTensor, head->second);
  if (!was_missing && !same_content(embedding->second, head->second)) return false;
  stored.by_name.erase(head);
  return true;
}

}  // namespace temper
