#include "temper/parallel/parameter_store.hpp"

#include <map>

namespace temper {
namespace {

// Parameters in a group start 256 bytes apart at least, as cuBLASLt likes. The gaps hold zeros, which AdamW keeps.
int64_t padded_elements(const Parameter& parameter) { return round_up(parameter.spec.shape().elements(), 128); }

std::string_view group_name(const ParameterSpec& spec) {
  if (!spec.trainable) return "frozen";
  if (is_adapter(spec.kind)) return "adapters";
  return spec.kind == ParameterKind::norm ? "norms" : "matrices";
}

}  // namespace

Shape ParameterSpec::shape() const {
  Shape whole{0, cols};
  for (const ParameterPart& part : parts) whole.rows += part.rows;
  return whole;
}

const Parameter& ParameterStore::declare(ParameterSpec spec) {
  if (spec.trainable) trainable_elements_ += spec.shape().elements();
  Parameter& parameter = parameters_.emplace_back(Parameter{std::move(spec)});
  units_.back().members.push_back(&parameter);
  return parameter;
}

void ParameterStore::allocate(Ops& ops) {
  groups_.reserve(parameters_.size());  // the arena refers to the groups' names, so they must not move
  for (const Unit& unit : units_) {
    std::map<std::string_view, std::vector<Parameter*>> alike;
    for (Parameter* parameter : unit.members) alike[group_name(parameter->spec)].push_back(parameter);
    for (const auto& [name, members] : alike) {
      if (ops.arena().isolates()) {
        for (Parameter* const& member : members) allocate_group(ops, member->spec.name, {&member, 1});
      } else {
        allocate_group(ops, fmt::format("{} {}", unit.name, name), members);
      }
    }
  }
}

void ParameterStore::allocate_group(Ops& ops, std::string name, std::span<Parameter* const> members) {
  const ParameterSpec& spec = members.front()->spec;
  int64_t padded = 0;
  for (const Parameter* member : members) padded += padded_elements(*member);
  const Shape flat{1, padded - padded_elements(*members.back()) + members.back()->spec.shape().elements()};

  ParameterGroup& group =
      groups_.emplace_back(ParameterGroup{std::move(name), spec.kind != ParameterKind::norm, next_index_});
  const auto zeros = [&](Category category, DType dtype) {
    Buffer buffer = ops.arena().allocate(group.name, category, dtype, flat);
    ops.fill(buffer, 0);
    return buffer;
  };
  group.value = zeros(Category::parameters, dtype_);
  if (spec.trainable) {
    group.gradient = zeros(Category::gradients, DType::f32);
    if (is_adapter(spec.kind) && dtype_ != DType::f32) group.master = zeros(Category::optimizer_state, DType::f32);
    next_index_ += padded;
  }

  int64_t offset = 0;
  for (Parameter* member : members) {
    const Shape shape = member->spec.shape();
    const auto view = [&](Tensor all) { return all ? all.slice_cols(offset, shape.elements()).reshaped(shape) : all; };
    member->value = view(group.value);
    member->gradient = view(group.gradient);
    member->master = view(group.master);
    offset += padded_elements(*member);
  }
}

}  // namespace temper
