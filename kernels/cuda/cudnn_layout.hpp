#pragma once

#include <vector>

#include "kernels/cuda/cudnn_graph.hpp"

// How a pass is presented to cuDNN.
namespace temper::cuda {

// The elements between one row's end and the next row's start.
struct RowGaps {
  auto operator<=>(const RowGaps&) const = default;

  int64_t out = 0;
  int64_t dout = 0;
};

// Everything that a plan is compiled for.
struct CudnnShape {
  auto operator<=>(const CudnnShape&) const = default;

  bool backward = false;
  int query_heads = 0;
  int key_heads = 0;
  int dim = 0;
  int slots = 0;        // for sequences; the spare ones come last, and are empty
  int64_t longest = 0;  // at least the longest sequence
  // Whether lse is [slots, heads, longest], and cuDNN's own buffers likewise. Otherwise both are packed by token.
  bool padded = false;
  int64_t token_capacity = 0;  // of a packed backward; otherwise 0
  int window = 0;              // 0 unless it hides a key of the pass
  RowGaps gaps{};
};

// Neighbouring sequences that one execution of a plan serves.
struct CudnnCall {
  int first = 0;
  int count = 0;
  CudnnShape shape;
};

inline constexpr int kMostCudnnSlots = 256;

// Whether cuDNN has both a forward and a backward for this head size.
bool cudnn_serves_head_size(int dim, int sm_version);

// Usually one call. Where cuDNN pads, as many as keep slots · longest within token_capacity(rows), so that its
// workspace is never more than if it packed.
std::vector<CudnnCall> cudnn_calls(const Sequences& sequences, int64_t rows, Heads heads, bool backward, int sm_version,
                                   RowGaps gaps = {});

CudnnGraph cudnn_graph(const CudnnShape& shape);

// What a call reads besides our tensors, at the start of the workspace. Offsets count elements, so there is a table
// for each row width. Entry b is where slot b starts, and from the first spare slot on, where the sequences end.
struct CudnnTables {
  using Offsets = int64_t[kMostCudnnSlots + 2];  // one more than needed keeps each table 16-byte aligned

  Offsets qkv;
  Offsets out;
  Offsets dout;
  Offsets query;
  Offsets key;
  Offsets stats;
  int32_t lengths[kMostCudnnSlots];
};

// The workspace holds CudnnTables, then the padded lse if any, then cuDNN's own part. Where those two start:
inline constexpr int64_t kCudnnStatsOffset = round_up(sizeof(CudnnTables), 256);
int64_t cudnn_workspace_offset(const CudnnShape& shape);

}  // namespace temper::cuda
