#include "temper/formats/bitsandbytes.hpp"

#include <algorithm>
#include <array>
#include <cmath>

#include "temper/core/error.hpp"
#include "temper/core/json_field.hpp"
#include "temper/core/text.hpp"
#include "temper/device/nf4.hpp"
#include "temper/device/op_arguments.hpp"

// A matrix X is the tensors X (its codes), X.absmax, X.quant_map and X.quant_state.bitsandbytes__nf4 (JSON text),
// and with double quantization X.nested_absmax and X.nested_quant_map.
namespace temper {
namespace {

constexpr std::string_view kStateInfix = ".quant_state.bitsandbytes__";
constexpr int64_t kMaxStateBytes = 4 * kKiB;
constexpr int64_t kMaxMatrixSide = 1 << 24;

std::string place_of(const StoredTensor& tensor) {
  return fmt::format("{}: tensor {}", tensor.file->path().string(), quote(tensor.name));
}

// Takes one matrix's tensors out of a checkpoint.
class Nf4Parts {
 public:
  Nf4Parts(StoredTensors& stored, std::string matrix) : stored_(stored), matrix_(std::move(matrix)) {}

  StoredTensor take(std::string_view suffix) {
    const std::string name = matrix_ + std::string(suffix);
    auto node = stored_.by_name.extract(name);
    if (!node) throw InputError("{}: tensor {} is missing from a quantized matrix", stored_.origin, quote(name));
    return std::move(node.mapped());
  }

  StoredTensor take_list(std::string_view suffix, std::string_view dtype, int64_t count) {
    StoredTensor list = take(suffix);
    if (list.dtype != dtype || list.shape != std::vector{count}) {
      throw InputError("{} is {} {}: expected {} [{}]", place_of(list), list.dtype, describe_json(list.shape), dtype,
                       count);
    }
    return list;
  }

  // The kernels use their own table. The writer's last bits depend on its machine's arithmetic.
  void take_table(std::string_view suffix, std::span<const float> standard) {
    const StoredTensor table = take_list(suffix, "F32", std::ssize(standard));
    std::vector<float> values(standard.size());
    table.read(0, std::as_writable_bytes(std::span(values)));
    for (size_t i = 0; i < values.size(); ++i) {
      if (std::abs(values[i] - standard[i]) <= 1e-6F * std::abs(standard[i])) continue;
      throw InputError("{} has {} at [{}], where bitsandbytes' table has {}: no other table is supported",
                       place_of(table), values[i], i, standard[i]);
    }
  }

 private:
  StoredTensors& stored_;
  std::string matrix_;
};

Json read_quant_state(const StoredTensor& state) {
  if (state.dtype != "U8" || state.bytes > kMaxStateBytes) {
    throw InputError("{} is {} bytes of {}: expected JSON text, as at most {} of U8", place_of(state),
                     format_count(state.bytes), state.dtype, format_count(kMaxStateBytes));
  }
  std::string text(state.bytes, '\0');
  state.read(0, std::as_writable_bytes(std::span(text)));
  return parse_json(text, place_of(state));
}

void check_quant_state(const JsonField& state, bool nested) {
  constexpr std::array<std::string_view, 7> kKeys{"quant_type",       "blocksize",    "dtype",        "shape",
                                                  "nested_blocksize", "nested_dtype", "nested_offset"};
  for (const std::string& key : state.names()) {
    if (std::ranges::find(kKeys, key) == kKeys.end()) state[key].refuse("bitsandbytes has no such key");
  }
  if (state["quant_type"].text() != "nf4") state["quant_type"].unsupported("\"nf4\"");
  if (state["blocksize"].number() != kNf4Block) state["blocksize"].unsupported(std::to_string(kNf4Block));
  const std::string& dtype = state["dtype"].text();
  if (dtype != "float32" && dtype != "bfloat16" && dtype != "float16") {
    state["dtype"].unsupported("float32, bfloat16 or float16");
  }
  if (!nested) return;
  if (state["nested_blocksize"].number() != kNf4NestedBlock) {
    state["nested_blocksize"].unsupported(std::to_string(kNf4NestedBlock));
  }
  if (state["nested_dtype"].text() != "float32") state["nested_dtype"].unsupported("float32");
}

StoredNf4 take_nf4_matrix(Nf4Parts parts) {
  const StoredTensor state_tensor = parts.take(std::string(kStateInfix) + "nf4");
  const Json json = read_quant_state(state_tensor);
  const JsonField state = JsonField(json, place_of(state_tensor)).object();
  const bool nested = state["nested_offset"] || state["nested_blocksize"] || state["nested_dtype"];
  check_quant_state(state, nested);

  StoredNf4 matrix;
  for (const JsonField& size : state["shape"].items()) matrix.shape.push_back(size.integer(1, kMaxMatrixSide));
  if (matrix.shape.size() != 2) state["shape"].refuse("expected a matrix's two sizes");
  const int64_t values = matrix.shape[0] * matrix.shape[1];
  const int64_t blocks = ceil_div(values, kNf4Block);

  matrix.codes = parts.take("");
  if (matrix.codes.bytes != ceil_div(values, 2)) {
    throw InputError("{} has {} bytes, but the codes of a {} matrix take {}", place_of(matrix.codes),
                     format_count(matrix.codes.bytes), describe_json(matrix.shape), format_count(ceil_div(values, 2)));
  }
  matrix.scales = parts.take_list(".absmax", nested ? "U8" : "F32", blocks);
  parts.take_table(".quant_map", kNf4CodeBook);
  if (nested) {
    matrix.nested = parts.take_list(".nested_absmax", "F32", ceil_div(blocks, kNf4NestedBlock));
    parts.take_table(".nested_quant_map", kNf4ScaleCodeBook);
    matrix.offset = static_cast<float>(state["nested_offset"].number());
  }
  return matrix;
}

void refuse_stray_parts(const StoredTensors& stored) {
  for (const auto& [name, tensor] : stored.by_name) {
    if (name.ends_with(".SCB"))
      throw InputError("{} is of bitsandbytes' 8-bit format: only NF4 is supported", place_of(tensor));
    for (const std::string_view suffix : {".absmax", ".quant_map", ".nested_absmax", ".nested_quant_map"}) {
      if (name.ends_with(suffix)) throw InputError("{} has no quant_state that calls for it", place_of(tensor));
    }
  }
}

}  // namespace

std::map<std::string, StoredNf4> take_nf4_tensors(StoredTensors& stored) {
  std::map<std::string, StoredNf4> matrices;
  for (const auto& [name, tensor] : stored.by_name) {
    const size_t infix = name.rfind(kStateInfix);
    if (infix == std::string::npos) continue;
    const std::string type = name.substr(infix + kStateInfix.size());
    if (type != "nf4") throw InputError("{} is of type {}: only NF4 is supported", place_of(tensor), quote(type));
    matrices.try_emplace(name.substr(0, infix));
  }
  for (auto& [name, matrix] : matrices) matrix = take_nf4_matrix({stored, name});
  refuse_stray_parts(stored);
  return matrices;
}

}  // namespace temper
