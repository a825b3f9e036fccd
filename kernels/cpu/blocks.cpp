#include "kernels/cpu/blocks.hpp"

#include <array>
#include <utility>

namespace temper::cpu {
namespace {

// Interleaves the lanes of a and b, from lane `kFirst` of each.
template <int kFirst, size_t... kLane>
TEMPER_INLINE Vec zip(Vec a, Vec b, std::index_sequence<kLane...> /*lanes*/) {
  return __builtin_shufflevector(a, b, (kFirst + kLane / 2 + kLane % 2 * kLanes)...);
}

// At most kLanes each way. A perfect shuffle of the rows, done log2(kLanes) times, is a transpose.
TEMPER_INLINE void transpose_square(Out to, In from, int rows, int cols) {
  constexpr auto kEachLane = std::make_index_sequence<kLanes>();
  Vec square[kLanes];
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) square[i] = i < rows ? load(from.at(i), 0, cols) : Vec{};
#pragma GCC unroll 4
  for (int round = 0; round < __builtin_ctz(kLanes); ++round) {
    Vec zipped[kLanes];
#pragma GCC unroll 8
    for (int64_t i = 0; i < kLanes / 2; ++i) {
      zipped[2 * i] = zip<0>(square[i], square[i + kLanes / 2], kEachLane);
      zipped[2 * i + 1] = zip<kLanes / 2>(square[i], square[i + kLanes / 2], kEachLane);
    }
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) square[i] = zipped[i];
  }
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) {
    if (i < cols) store(to.at(i), 0, square[i], rows);
  }
}

// Steps of k between calls for the memory ahead: a few hundred cycles.
constexpr int64_t kFetchInterval = kLanes == 16 ? 16 : 48;

// With AVX-512 a panel streams from the L2 cache faster than the hardware foresees, so it is asked for this far ahead.
constexpr int64_t kPanelLead = 8 * kTileCols;

// Spreads the memory ahead evenly over a product.
struct Fetcher {
  TEMPER_INLINE void fetch() { (first.lines() > 0 ? first : second).fetch(lines_at_a_time); }

  Lookahead first;
  Lookahead second;
  int64_t lines_at_a_time;
};

// Bound by the multiply-add units: each step of k loads kVectors + kRows values for kVectors · kRows of them.
template <int kRows, int kVectors>
void multiply_tile(float* c, int64_t c_stride, const float* a, const float* b, const Product& product, int last_lanes,
                   Fetcher& fetcher) {
  const int64_t a_row = product.a.row_stride;
  const int64_t a_step = product.a.depth_stride;
  const int64_t b_step = product.b.depth_stride;

  Vec sums[kRows][kVectors];
#pragma GCC unroll 8
  for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 4
    for (int j = 0; j < kVectors; ++j) sums[i][j] = Vec{};
  }
#pragma GCC unroll 1
  for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 4
    for (int64_t j = 0; j < int64_t{kVectors} * kLanes; j += 16) __builtin_prefetch(c + i * c_stride + j, 1);
  }

  for (int64_t left_to_do = product.depth; left_to_do > 0; left_to_do -= kFetchInterval) {
    if (fetcher.lines_at_a_time > 0) fetcher.fetch();
    for (int64_t k = std::min(kFetchInterval, left_to_do); k > 0; --k, a += a_step, b += b_step) {
      Vec right[kVectors];
#pragma GCC unroll 4
      for (int64_t j = 0; j < kVectors; ++j) {
        right[j] = load(b + j * kLanes);
        if (kLanes == 16) __builtin_prefetch(b + kPanelLead + j * kLanes);
      }
#pragma GCC unroll 8
      for (int i = 0; i < kRows; ++i) {
        const Vec left = splat(a[i * a_row]);
#pragma GCC unroll 4
        for (int j = 0; j < kVectors; ++j) sums[i][j] = mul_add(left, right[j], sums[i][j]);
      }
    }
  }

  const Vec scale = splat(product.scale);
  const bool accumulate = product.accumulate;
#pragma GCC unroll 8
  for (int i = 0; i < kRows; ++i, c += c_stride) {
#pragma GCC unroll 4
    for (int64_t j = 0; j < kVectors; ++j) {
      const int lanes = j + 1 < kVectors ? kLanes : last_lanes;
      store(c + j * kLanes, mul_add(sums[i][j], scale, accumulate ? load(c + j * kLanes, lanes) : Vec{}), lanes);
    }
  }
}

template <size_t... kIndex>
constexpr auto list_tiles(std::index_sequence<kIndex...> /*indices*/) {
  return std::array{&multiply_tile<kIndex / kTileVectors + 1, kIndex % kTileVectors + 1>...};
}

// By rows, then by vectors.
constexpr auto kTiles = list_tiles(std::make_index_sequence<size_t{kTileRows} * kTileVectors>());

// Runs body(to, from) with the types known to the compiler in the cases that feed a product.
template <class Body>
[[gnu::flatten]] void with_known_types(Out to, In from, Body body) {
  if (to.narrow) {
    body(to, from);
  } else if (from.narrow) {
    from.narrow = true;
    body(Out(to.floats(), to.stride), from);
  } else {
    body(Out(to.floats(), to.stride), In(from.floats(), from.stride));
  }
}

}  // namespace

void clear_block(const Out& to, Shape shape) {
  for (int64_t row = 0; row < shape.rows; ++row) memset(to.at(row).data, 0, shape.cols * to.element_bytes());
}

void copy_block(const Out& to, const In& from, Shape shape) {
  with_known_types(to, from, [shape](Out target, In source) {
    for (int64_t row = 0; row < shape.rows; ++row, target = target.at(1), source = source.at(1)) {
      for_vectors(shape.cols, [=](int64_t i, int lanes) { store(target, i, load(source, i, lanes), lanes); });
    }
  });
}

void transpose_block(const Out& to, const In& from, Shape shape) {
  for (int64_t row = 0; row < shape.rows; row += kLanes) {
    const int rows = static_cast<int>(std::min<int64_t>(kLanes, shape.rows - row));
    int64_t col = 0;
    if (rows == kLanes && !to.narrow) {
      with_known_types(Out(to.floats(), to.stride), from, [&](Out target, In source) {
        for (; col + kLanes <= shape.cols; col += kLanes) {
          transpose_square(target.at(col, row), source.at(row, col), kLanes, kLanes);
        }
      });
    }
    for (; col < shape.cols; col += kLanes) {
      transpose_square(to.at(col, row), from.at(row, col), rows,
                       static_cast<int>(std::min<int64_t>(kLanes, shape.cols - col)));
    }
  }
}

// A strip of a stays in the L1 cache while it meets each panel of b.
void multiply_block(const Out& c, const Product& product, Lookahead first, Lookahead second) {
  const int64_t fetches = ceil_div(product.shape.rows, kTileRows) * ceil_div(product.shape.cols, kTileCols) *
                          ceil_div(product.depth, kFetchInterval);
  Fetcher fetcher{first, second, ceil_div(first.lines() + second.lines(), fetches)};
  for (int64_t row = 0; row < product.shape.rows; row += kTileRows) {
    const int64_t rows = std::min<int64_t>(kTileRows, product.shape.rows - row);
    const float* a = product.a.data + row * product.a.row_stride;
    const float* b = product.b.data;
    for (int64_t col = 0; col < product.shape.cols; col += kTileCols, b += product.b.panel_stride) {
      const int64_t last = std::min(kTileCols, product.shape.cols - col) - 1;
      kTiles[(rows - 1) * kTileVectors + last / kLanes](c.floats() + row * c.stride + col, c.stride, a, b, product,
                                                        static_cast<int>(last % kLanes) + 1, fetcher);
    }
  }
}

}  // namespace temper::cpu
