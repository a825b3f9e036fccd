#pragma once

#include "temper/formats/safetensors.hpp"

namespace temper {

// For a model whose config ties the embedding and the head. Checkpoints store either matrix or both; this leaves one,
// under the embedding's name. If two are stored and differ, it leaves both and returns false.
bool merge_tied_weights(StoredTensors& stored);

}  // namespace temper
