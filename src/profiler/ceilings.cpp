#include "temper/profiler/ceilings.hpp"

#include <algorithm>
#include <functional>

#include "src/profiler/recording.hpp"
#include "temper/core/numeric.hpp"
#include "temper/core/random.hpp"

namespace temper::recording {
namespace {

// A problem doubles until one call takes this long, so that each device gets a size that suits it.
constexpr double kLongEnough = 4e-3;

// The best of a few rounds. A round queues enough calls to hide the wait that ends it.
double seconds_per_call(Runtime& runtime, const std::function<void()>& call) {
  const auto round = [&](int calls) {
    const int64_t begin = now();
    for (int i = 0; i < calls; ++i) call();
    runtime.synchronize();
    return static_cast<double>(std::max<int64_t>(now() - begin, 1)) * 1e-9 / calls;
  };
  round(1);  // pages are touched, and libraries plan
  double best = round(1);
  for (int i = 0; i < 2; ++i) best = std::min(best, round(static_cast<int>(std::clamp(kLongEnough / best, 1.0, 16.0))));
  return best;
}

// Random, since a GPU draws less power on zeros and so runs faster than it ever does in training.
Buffer random_matrix(Backend& backend, Arena& arena, DType dtype, Shape shape) {
  Buffer matrix = arena.allocate("ceiling", Category::temporaries, dtype, shape);
  backend.kernels->fill_uniform(matrix, RandomKey(0, RandomUse::tests), 1);
  return matrix;
}

double matmul_ceiling(Backend& backend, Arena& arena, DType dtype) {
  constexpr int64_t kLargest = 4096;
  const Buffer workspace =
      arena.allocate("workspace", Category::temporaries, DType::u8, {1, backend.traits.workspace_bytes});
  double best = 0;
  for (int64_t n = 64;; n *= 2) {
    const Buffer a = random_matrix(backend, arena, dtype, {n, n});
    const Buffer b = random_matrix(backend, arena, dtype, {n, n});
    const Buffer c = arena.allocate("ceiling", Category::temporaries, dtype, {n, n});
    const double seconds =
        seconds_per_call(*backend.runtime, [&] { backend.kernels->matmul(c, a, b, {.transpose_b = true}, workspace); });
    best = std::max(best, 2 * static_cast<double>(n * n * n) / seconds);
    if (seconds >= kLongEnough || n == kLargest) return best;
  }
}

// Only the last size counts: the smaller ones fit in a cache.
double memory_ceiling(Backend& backend, Arena& arena) {
  constexpr int64_t kColumns = 4096;
  constexpr int64_t kLargestBytes = 128 * kMiB;
  for (int64_t rows = 8;; rows *= 2) {
    const Buffer from = arena.allocate("ceiling", Category::temporaries, DType::f32, {rows, kColumns});
    const Buffer to = arena.allocate("ceiling", Category::temporaries, DType::f32, {rows, kColumns});
    backend.kernels->fill(from, 1);
    const double seconds = seconds_per_call(*backend.runtime, [&] { backend.kernels->convert(to, from); });
    if (seconds >= kLongEnough || from.bytes() == kLargestBytes) return 2 * static_cast<double>(from.bytes()) / seconds;
  }
}

}  // namespace

Ceilings measure_ceilings(Backend& backend, DType dtype) {
  require(backend.kernels != nullptr, "the {} back end computes nothing", backend.name);
  Arena arena(*backend.runtime, Arena::kUnlimited, /*isolate=*/true);
  const Ceilings ceilings{matmul_ceiling(backend, arena, dtype), memory_ceiling(backend, arena)};
  backend.runtime->synchronize();  // its memory is free again
  return ceilings;
}

}  // namespace temper::recording
