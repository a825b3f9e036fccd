#pragma once

#include <optional>

#include "temper/formats/llama_config.hpp"
#include "temper/formats/peft.hpp"

namespace temper {

// What is trained, and in which precision.
struct ModelSpec {
  LlamaConfig llama;
  DType dtype = DType::f32;
  std::optional<AdapterConfig> lora;  // with it, only the adapters train; without it, everything does
  int64_t longest_example = 0;        // how many positions RoPE must cover

  bool trains_base() const { return !lora; }
};

}  // namespace temper
