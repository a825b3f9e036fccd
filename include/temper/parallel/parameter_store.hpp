#pragma once

#include <deque>
#include <span>
#include <string>
#include <vector>

#include "temper/device/ops.hpp"

namespace temper {

enum class ParameterKind : uint8_t { matrix, norm, lora_a, lora_b };

constexpr bool is_adapter(ParameterKind kind) { return kind == ParameterKind::lora_a || kind == ParameterKind::lora_b; }

// Some rows of a parameter, which files hold as one tensor.
struct ParameterPart {
  std::string name;  // as in safetensors files
  int64_t rows = 0;
};

struct ParameterSpec {
  std::string name;
  ParameterKind kind = ParameterKind::matrix;
  bool trainable = false;
  int64_t cols = 0;
  std::vector<ParameterPart> parts;  // stacked from the top: q, k and v make one matrix

  Shape shape() const;
};

// A weight as the model computes with it. The views are set by ParameterStore::allocate.
struct Parameter {
  ParameterSpec spec;
  Tensor value;     // in the run's dtype
  Tensor gradient;  // fp32, summed over a step's passes; not given if frozen
  Tensor master;    // the fp32 original of a bf16 adapter; else not given

  Tensor most_precise() const { return master ? master : value; }
};

// Neighbouring parameters of one unit that the optimizer treats alike, as flat buffers.
struct ParameterGroup {
  std::string name;
  bool decays = false;
  int64_t first_index = 0;  // of its first element among all trainable ones
  Buffer value;
  Buffer gradient;  // not given if frozen
  Buffer master;
};

// Owns every weight and gradient. The model declares them in the order of the forward pass, a unit at a time:
// the embedding, each block, the head. No group spans two units.
class ParameterStore {
 public:
  explicit ParameterStore(DType dtype) : dtype_(dtype) {}

  void begin_unit(std::string name) { units_.push_back({std::move(name), {}}); }
  const Parameter& declare(ParameterSpec spec);

  // Of those declared so far. While it is 0, nothing needs the gradient of the activations.
  int64_t trainable_elements() const { return trainable_elements_; }

  // Gives every parameter its memory, zeroed. An isolating arena gets one group for each parameter.
  void allocate(Ops& ops);

  const std::deque<Parameter>& parameters() const { return parameters_; }
  std::span<const ParameterGroup> groups() const { return groups_; }

 private:
  struct Unit {
    std::string name;
    std::vector<Parameter*> members;
  };

  void allocate_group(Ops& ops, std::string name, std::span<Parameter* const> members);

  DType dtype_;
  std::deque<Parameter> parameters_;  // a deque, since the model keeps references
  std::vector<Unit> units_;
  std::vector<ParameterGroup> groups_;
  int64_t trainable_elements_ = 0;
  int64_t next_index_ = 0;
};

}  // namespace temper
