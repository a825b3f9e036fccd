#pragma once

#include <cstdint>

#include "temper/core/numeric.hpp"

namespace temper {

// What a stream of random numbers is for. The values decide every run's numbers, so they never change.
enum class RandomUse : uint64_t {
  weights = 1,
  shuffle = 2,
  dropout = 3,
  rounding = 4,
  synthetic_data = 5,
  tests = 6,
  holdout = 7,
  sampling = 8
};

// Counter-based random numbers: each is a pure function of a key and an index, the same on every device.
// So no cut of a step, recomputation or restart changes them.
class RandomKey {
 public:
  RandomKey() = default;
  RandomKey(uint64_t seed, RandomUse use) : state_(RandomKey(mix(seed)).bits(static_cast<uint64_t>(use))) {}

  // 64 uniform bits: element `index` of the SplitMix64 sequence that starts at this key.
  TEMPER_HOST_DEVICE uint64_t bits(uint64_t index) const { return mix(state_ + (index + 1) * kIncrement); }

  // An independent key for part `index` of whatever this key covers: a step, a tensor, an example.
  TEMPER_HOST_DEVICE RandomKey operator[](uint64_t index) const { return RandomKey(bits(index)); }

  // The key whose bits(i) is this one's bits(i + count).
  TEMPER_HOST_DEVICE RandomKey skipping(uint64_t count) const { return RandomKey(state_ + count * kIncrement); }

  // Uniform in [-1, 1), in steps of 2^-23. Exact in fp32, so devices agree to the bit.
  TEMPER_HOST_DEVICE float uniform(uint64_t index) const {
    return static_cast<float>(static_cast<int32_t>(bits(index) >> 40) - (1 << 23)) * 0x1p-23F;
  }

  // 16 uniform bits. Four neighbouring indices share one call of bits(), the lowest taking the low bits.
  TEMPER_HOST_DEVICE uint32_t bits16(uint64_t index) const {
    return static_cast<uint32_t>(bits(index / 4) >> (16 * (index % 4))) & 0xffffU;
  }

 private:
  static constexpr uint64_t kIncrement = 0x9e3779b97f4a7c15ULL;

  TEMPER_HOST_DEVICE explicit RandomKey(uint64_t state) : state_(state) {}

  TEMPER_HOST_DEVICE static uint64_t mix(uint64_t z) {
    z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9ULL;
    z = (z ^ (z >> 27)) * 0x94d049bb133111ebULL;
    return z ^ (z >> 31);
  }

  uint64_t state_ = 0;
};

}  // namespace temper
