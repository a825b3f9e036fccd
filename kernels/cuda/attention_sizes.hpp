#pragma once

#include "temper/device/backend.hpp"

namespace temper::cuda {

inline constexpr int64_t kRowMultiple = 64;

inline int64_t attention_workspace_bytes(const AttentionSize& size) {
  return size.rows * size.heads.query * (size.backward ? 12 * size.heads.dim + 64 : 64) + kMiB;
}

}  // namespace temper::cuda
