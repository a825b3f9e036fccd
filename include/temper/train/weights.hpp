#pragma once

#include "temper/formats/safetensors.hpp"
#include "temper/parallel/parameter_store.hpp"

// Moves weights between files and a store, a piece of a tensor at a time.
namespace temper {

enum class WeightSet : uint8_t { base, adapters };

// Where pieces wait on the device to be converted. A plan counts it too.
Buffer allocate_staging(Ops& ops, const ParameterStore& store);

// Base matrices get a deviation of 0.02 and norms 1. Adapters start as PEFT's do: A uniform, B zero.
void initialize_weights(Ops& ops, const ParameterStore& store, WeightSet set, int64_t seed);

// `stored` must hold the set's tensors, in their shapes and a float type, and nothing else. That is checked first.
void load_weights(Ops& ops, const ParameterStore& store, WeightSet set, const StoredTensors& stored);

// For the writers of src/formats. Adapters come in fp32, base weights in the run's dtype.
// A value that is not finite is a RunError.
struct WeightsToSave {
  std::vector<TensorSpec> tensors;
  TensorSource source;
};

WeightsToSave weights_to_save(Runtime& runtime, const ParameterStore& store, WeightSet set);

}  // namespace temper
