#include "temper/device/arena.hpp"

#include "test/support/support.hpp"

namespace temper {

TEST_CASE("arena: a block is reused only when all above it are released") {
  const auto runtime = make_host_runtime();
  Arena arena(*runtime, 1024, /*isolate=*/false);
  Buffer low = arena.allocate("low", Category::parameters, DType::f32, {1, 10});
  Buffer high = arena.allocate("high", Category::activations, DType::bf16, {2, 10});
  std::byte* const bottom = low.data();
  CHECK(high.data() == bottom + 256);

  low = {};
  CHECK(arena.allocate("third", Category::temporaries, DType::u8, {1, 100}).data() == bottom + 512);
  high = {};
  CHECK(arena.allocate("fourth", Category::temporaries, DType::u8, {1, 1}).data() == bottom);

  CHECK(arena.live().total == 0);
  CHECK(arena.peak().total == 140);
  CHECK(arena.peak().by_category == std::array<int64_t, 6>{0, 0, 0, 40, 100, 0});
  CHECK(arena.high_water() == 768);
  CHECK_THROWS_AS(arena.allocate("huge", Category::temporaries, DType::u8, {1, 1025}), std::logic_error);
}

}  // namespace temper
