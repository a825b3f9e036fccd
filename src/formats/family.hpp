#pragma once

#include <array>
#include <optional>
#include <string_view>

#include "temper/formats/llama_config.hpp"

namespace temper {

// What transformers calls a family, and what it assumes where config.json lacks a key.
struct FamilyFacts {
  Family family;
  std::string_view model_type;
  std::string_view architecture;
  int64_t max_positions;
  std::optional<int64_t> key_value_heads;  // otherwise one for each query head
  std::optional<int64_t> head_dim;         // otherwise hidden / query heads
  std::optional<int32_t> eos;
};

// In the order of the enum.
inline constexpr std::array<FamilyFacts, 4> kFamilies{{
    {Family::llama, "llama", "LlamaForCausalLM", 2048, {}, {}, 2},
    {Family::mistral, "mistral", "MistralForCausalLM", 131072, 8, {}, 2},
    {Family::qwen2, "qwen2", "Qwen2ForCausalLM", 32768, 32, {}, {}},
    {Family::qwen3, "qwen3", "Qwen3ForCausalLM", 32768, 32, 128, {}},
}};

inline const FamilyFacts& facts_of(Family family) { return kFamilies.at(static_cast<size_t>(family)); }

inline constexpr std::string_view kFullLayer = "full_attention";
inline constexpr std::string_view kSlidingLayer = "sliding_attention";

}  // namespace temper
