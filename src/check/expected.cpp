#include "temper/check/expected.hpp"

#include <limits>

#include "temper/core/numeric.hpp"

namespace temper::check {
namespace {

constexpr double kUnderflow = 1e-30;  // a device may flush what is smaller to zero

double nearest_in(DType dtype, double value) {
  const auto single = static_cast<float>(value);
  return dtype == DType::bf16 ? widen(round_to_bf16(single)) : single;
}

}  // namespace

double tolerance_in(DType dtype, Expected want) {
  if (want.slack == 0 || !std::isfinite(want.value)) return 0;
  const int exponent = std::ilogb(std::abs(want.value) + want.slack);
  return want.slack + std::ldexp(1.0, exponent - (dtype == DType::bf16 ? 8 : 24)) + kUnderflow;
}

double share_of_tolerance(DType dtype, double got, Expected want) {
  constexpr double kWrong = std::numeric_limits<double>::infinity();
  if (std::isnan(want.value) || std::isnan(got)) return std::isnan(want.value) && std::isnan(got) ? 0 : kWrong;
  const double tolerance = tolerance_in(dtype, want);
  if (tolerance == 0) return got == nearest_in(dtype, want.value) ? 0 : kWrong;
  return std::abs(got - want.value) / tolerance;
}

}  // namespace temper::check
