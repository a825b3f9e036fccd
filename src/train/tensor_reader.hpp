#pragma once

#include "temper/train/weights.hpp"

namespace temper {

bool belongs(const ParameterSpec& spec, WeightSet set);

// Of the whole tensor, as files have it. For the NF4 kinds, of the matrix that they encode.
std::vector<int64_t> file_shape(const Holding& holding);

// Brings float tensors to the device: from files through a small staging buffer, or else as their initial values.
class TensorReader {
 public:
  static constexpr int64_t kStagingBytes = 8 * kMiB;

  TensorReader(Ops& ops, const ParameterStore& store, const StoredTensors* stored, int64_t seed);

  // to = that share of the tensor, in to's dtype.  to is [share.count], or whole rows with any stride.
  void read(Tensor to, const std::string& name, ParameterKind kind, const Share& share);

 private:
  void read_rows(Tensor to, const std::string& name, ParameterKind kind, const Share& share);
  void read_stored(Tensor to, const StoredTensor& from, const Share& share);

  Ops& ops_;
  const StoredTensors* stored_;
  int64_t seed_;
  Buffer staging_;
  std::vector<std::byte> host_;
};

// out = the share's elements of a stored tensor, as they are.
void read_share(std::span<std::byte> out, const StoredTensor& from, const Share& share);

}  // namespace temper
