#pragma once

#include "kernels/cpu/simd.hpp"

// One thread's work on blocks that fit in its caches. Matrix products and attention are made of these.
namespace temper::cpu {

// A tile of the output is held in registers, leaving a few for the operands.
inline constexpr int kTileRows = 6;
inline constexpr int kTileVectors = kRegisters / 8;
inline constexpr int64_t kTileCols = int64_t{kTileVectors} * kLanes;

void clear_block(Out to, Shape shape);

// These convert as they go. `shape` is that of `from`.
void copy_block(Out to, In from, Shape shape);
void transpose_block(Out to, In from, Shape shape);

// The left operand, in fp32. Element (i, k) is data[i · row_stride + k · depth_stride].
struct Left {
  const float* data;
  int64_t row_stride;
  int64_t depth_stride;
};

inline Left as_stored(In block) { return {block.floats(), block.stride, 1}; }
inline Left transposed(In block) { return {block.floats(), 1, block.stride}; }

// The right operand, in fp32, as panels of kTileCols columns. Its rows can be read to the end of their last vector.
// Element (k, j) of panel p is data[p · panel_stride + k · depth_stride + j].
struct Right {
  const float* data;
  int64_t depth_stride;
  int64_t panel_stride;
};

inline Right as_panels(In block) { return {block.floats(), block.stride, kTileCols}; }

// scale · a · b, of `shape`, to be stored or added.
struct Product {
  Left a;
  Right b;
  Shape shape;
  int64_t depth;
  float scale = 1;
  bool accumulate = false;
};

// c is fp32. Each element is summed in order of k, so its bits do not depend on where in a block it lies.
void multiply_block(Out c, const Product& product);

}  // namespace temper::cpu
