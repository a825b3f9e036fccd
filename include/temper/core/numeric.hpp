#pragma once

#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define TEMPER_HOST_DEVICE __host__ __device__
#else
#define TEMPER_HOST_DEVICE
#endif

namespace temper {

inline constexpr int64_t kKiB = 1024;
inline constexpr int64_t kMiB = 1024 * kKiB;
inline constexpr int64_t kGiB = 1024 * kMiB;

TEMPER_HOST_DEVICE constexpr int64_t ceil_div(int64_t n, int64_t divisor) { return (n + divisor - 1) / divisor; }
TEMPER_HOST_DEVICE constexpr int64_t round_up(int64_t n, int64_t multiple) { return ceil_div(n, multiple) * multiple; }

TEMPER_HOST_DEVICE inline uint32_t float_bits(float x) {
  uint32_t bits = 0;
  memcpy(&bits, &x, sizeof bits);
  return bits;
}

TEMPER_HOST_DEVICE inline float float_from_bits(uint32_t bits) {
  float x = 0;
  memcpy(&x, &bits, sizeof x);
  return x;
}

// The 16-bit floats as host code stores them. All arithmetic is done after widening.
struct BFloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};

inline float widen(float x) { return x; }
inline float widen(BFloat16 x) { return float_from_bits(uint32_t{x.bits} << 16); }

inline float widen(Float16 x) {
  const uint32_t sign = (x.bits & 0x8000U) << 16;
  const uint32_t shifted = (x.bits & 0x7fffU) << 13;
  if (shifted >= 0x0f800000U) return float_from_bits(sign | 0x7f800000U | shifted);  // infinity or NaN
  return float_from_bits(sign | float_bits(float_from_bits(shifted) * 0x1p112F));    // rebias, subnormals too
}

// To nearest, ties to even.
inline BFloat16 round_to_bf16(float x) {
  const uint32_t bits = float_bits(x);
  if ((bits & 0x7fffffffU) > 0x7f800000U) return {0x7fff};
  return {static_cast<uint16_t>((bits + 0x7fffU + ((bits >> 16) & 1U)) >> 16)};
}

// Up or down with the odds that make the result unbiased, given 16 uniform bits of `noise`. x must be finite.
TEMPER_HOST_DEVICE inline BFloat16 round_to_bf16_stochastic(float x, uint32_t noise) {
  return {static_cast<uint16_t>((float_bits(x) + (noise & 0xffffU)) >> 16)};
}

}  // namespace temper
