#pragma once

#include <cstdint>
#include <string_view>

namespace temper {

// f16 is only ever read, from checkpoints. u8 is raw bytes.
enum class DType : uint8_t { f32, bf16, f16, i32, u8 };

constexpr int64_t size_of(DType type) {
  switch (type) {
    case DType::f32:
    case DType::i32: return 4;
    case DType::bf16:
    case DType::f16: return 2;
    case DType::u8: return 1;
  }
  return 0;
}

constexpr std::string_view name_of(DType type) {
  switch (type) {
    case DType::f32: return "fp32";
    case DType::bf16: return "bf16";
    case DType::f16: return "fp16";
    case DType::i32: return "int32";
    case DType::u8: return "uint8";
  }
  return {};
}

}  // namespace temper
