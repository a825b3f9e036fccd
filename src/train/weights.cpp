#include "temper/train/weights.hpp"

#include <algorithm>
#include <cmath>
#include <map>

#include "temper/core/log.hpp"
#include "temper/core/text.hpp"

namespace temper {
namespace {

// A part of a parameter, as a file holds it.
struct FileTensor {
  TensorSpec spec;
  ParameterKind kind;
  Tensor view;  // of the most precise copy
};

bool belongs(const Parameter& parameter, WeightSet set) {
  return is_adapter(parameter.spec.kind) == (set == WeightSet::adapters);
}

std::vector<FileTensor> file_tensors(const ParameterStore& store, WeightSet set) {
  std::vector<FileTensor> tensors;
  for (const Parameter& parameter : store.parameters()) {
    if (!belongs(parameter, set)) continue;
    int64_t row = 0;
    for (const auto& [name, rows] : parameter.spec.parts) {
      const Tensor view = parameter.most_precise().slice_rows(row, rows);
      const ParameterKind kind = parameter.spec.kind;
      auto shape = kind == ParameterKind::norm ? std::vector{view.cols()} : std::vector{rows, view.cols()};
      tensors.push_back({{name, view.dtype(), std::move(shape)}, kind, view});
      row += rows;
    }
  }
  return tensors;
}

void round_masters(Ops& ops, const ParameterStore& store, WeightSet set) {
  for (const Parameter& parameter : store.parameters()) {
    if (parameter.master && belongs(parameter, set)) ops.convert(parameter.value, parameter.master);
  }
}

// By name, so that a tensor starts the same whatever else the model has.
RandomKey key_for_name(RandomKey key, std::string_view name) {
  for (const char letter : name) key = key[static_cast<uint8_t>(letter)];
  return key;
}

void check_tensors(const std::vector<FileTensor>& wanted, const StoredTensors& stored) {
  std::map<std::string, StoredTensor> unused = stored.by_name;
  for (const FileTensor& tensor : wanted) {
    stored.expect(tensor.spec.name, tensor.spec.shape);
    unused.erase(tensor.spec.name);
  }
  // Old conversions stored RoPE's frequencies, which follow from config.json.
  std::erase_if(unused, [](const auto& entry) { return entry.first.ends_with("rotary_emb.inv_freq"); });
  if (unused.empty()) return;
  throw InputError("{}: tensor {}{} is not part of the model that config.json describes", stored.origin,
                   quote(unused.begin()->first),
                   unused.size() > 1 ? fmt::format(" (and {} more)", unused.size() - 1) : "");
}

void load_tensor(Ops& ops, Tensor to, const StoredTensor& from, Tensor staging, std::span<std::byte> host) {
  const DType dtype = from.float_dtype();
  const int64_t piece = staging.bytes() / size_of(dtype);
  for (int64_t first = 0; first < to.elements(); first += piece) {
    const Tensor part = to.flat().slice_cols(first, std::min(piece, to.elements() - first));
    const Tensor landing = dtype == to.dtype() ? part : Tensor(staging.data(), dtype, part.shape());
    from.read(first * size_of(dtype), host.first(landing.bytes()));
    ops.runtime().upload(landing.data(), host.data(), landing.bytes());
    if (dtype != to.dtype()) ops.convert(part, landing);
  }
}

template <class Element>
bool all_finite(std::span<const std::byte> bytes) {
  const std::span elements(reinterpret_cast<const Element*>(bytes.data()), bytes.size() / sizeof(Element));
  return std::ranges::all_of(elements, [](Element x) { return std::isfinite(widen(x)); });
}

}  // namespace

Buffer allocate_staging(Ops& ops, const ParameterStore& store) {
  int64_t largest = 0;
  for (const Parameter& parameter : store.parameters()) largest = std::max(largest, parameter.value.elements());
  return ops.arena().allocate("staging", Category::temporaries, DType::u8,
                              {1, std::min(largest * size_of(DType::f32), 8 * kMiB)});
}

void initialize_weights(Ops& ops, const ParameterStore& store, WeightSet set, int64_t seed) {
  for (const auto& [spec, kind, view] : file_tensors(store, set)) {
    const RandomKey key = key_for_name(RandomKey(seed, RandomUse::weights), spec.name);
    switch (kind) {
      case ParameterKind::matrix: ops.fill_uniform(view, key, 0.02F * std::sqrt(3.0F)); break;
      case ParameterKind::norm: ops.fill(view, 1); break;
      case ParameterKind::lora_a: ops.fill_uniform(view, key, 1 / std::sqrt(static_cast<float>(view.cols()))); break;
      case ParameterKind::lora_b: ops.fill(view, 0); break;
    }
  }
  round_masters(ops, store, set);
}

void load_weights(Ops& ops, const ParameterStore& store, WeightSet set, const StoredTensors& stored) {
  const std::vector<FileTensor> tensors = file_tensors(store, set);
  check_tensors(tensors, stored);

  const Buffer staging = allocate_staging(ops, store);
  std::vector<std::byte> host(staging.bytes());
  const log::ProgressBar bar("load");
  for (size_t i = 0; i < tensors.size(); ++i) {
    bar.update(static_cast<double>(i) / static_cast<double>(tensors.size()),
               fmt::format("{}/{} tensors", i, tensors.size()));
    load_tensor(ops, tensors[i].view, stored.by_name.at(tensors[i].spec.name), staging, host);
  }
  round_masters(ops, store, set);
}

WeightsToSave weights_to_save(Runtime& runtime, const ParameterStore& store, WeightSet set) {
  WeightsToSave weights;
  std::map<std::string, Tensor> views;
  for (const FileTensor& tensor : file_tensors(store, set)) {
    weights.tensors.push_back(tensor.spec);
    views[tensor.spec.name] = tensor.view;
  }
  weights.source = [&runtime, views](const TensorSpec& tensor, int64_t first_byte, std::span<std::byte> out) {
    runtime.download(out.data(), views.at(tensor.name).data() + first_byte, std::ssize(out));
    if (tensor.dtype == DType::f32 ? all_finite<float>(out) : all_finite<BFloat16>(out)) return;
    throw RunError("{} is not finite after training, so the result was not saved. Lower optimizer.lr", tensor.name);
  };
  return weights;
}

}  // namespace temper
