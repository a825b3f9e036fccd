#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "temper/formats/safetensors.hpp"

// Checkpoints that bitsandbytes has already quantized.
namespace temper {

// A matrix in NF4 with the standard tables and block sizes. Every size has been checked against `shape`.
struct StoredNf4 {
  std::vector<int64_t> shape;          // [out, in]
  StoredTensor codes;                  // Nf4Values::codes, whatever dtype the file gives the bytes
  StoredTensor scales;                 // Nf4Values::scales
  std::optional<StoredTensor> nested;  // Nf4Values::nested without its last element; only with double quantization
  float offset = 0;                    // that last element
};

// Moves each quantized matrix, with all that belongs to it, out of `stored`. Keys are names such as
// "model.layers.0.mlp.up_proj.weight". FP4, another block size or table, or a missing part is an InputError.
std::map<std::string, StoredNf4> take_nf4_tensors(StoredTensors& stored);

}  // namespace temper
