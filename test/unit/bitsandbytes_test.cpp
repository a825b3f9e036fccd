#include "temper/formats/bitsandbytes.hpp"

#include <cstring>

#include "temper/core/json.hpp"
#include "test/support/support.hpp"

namespace temper {
namespace {

// The tensors of test/golden/nf4.safetensors, which bitsandbytes wrote, to be changed and saved again.
class Nf4Checkpoint {
 public:
  Nf4Checkpoint() {
    for (const auto& [name, tensor] : read_safetensors("test/golden/nf4.safetensors").by_name) {
      Entry& entry = entries_[name];
      entry.spec = {name, tensor.dtype == "U8" ? DType::u8 : tensor.float_dtype(), tensor.shape};
      entry.bytes.resize(tensor.bytes);
      tensor.read(0, std::as_writable_bytes(std::span(entry.bytes)));
    }
  }

  void erase(const std::string& name) { entries_.erase(name); }

  void put(const std::string& name, DType dtype, int64_t count) {
    entries_[name] = {{name, dtype, {count}}, std::string(count * size_of(dtype), '\0')};
  }

  void set_float(const std::string& name, int index, float value) {
    std::memcpy(&entries_.at(name).bytes.at(index * sizeof value), &value, sizeof value);
  }

  void set_state(const std::string& matrix, const char* key, std::string_view value) {
    Entry& entry = entries_.at(matrix + ".quant_state.bitsandbytes__nf4");
    Json state = parse_json(entry.bytes, "state");
    state[key] = parse_json(value, "value");
    entry.bytes = dump_json(state);
    entry.spec.shape = {std::ssize(entry.bytes)};
  }

  StoredTensors save(const fs::path& path) const {
    std::vector<TensorSpec> specs;
    for (const auto& [name, entry] : entries_) specs.push_back(entry.spec);
    write_safetensors(path, specs, [&](const TensorSpec& spec, int64_t first, std::span<std::byte> out) {
      std::memcpy(out.data(), entries_.at(spec.name).bytes.data() + first, out.size());
    });
    return read_safetensors(path);
  }

 private:
  struct Entry {
    TensorSpec spec;
    std::string bytes;
  };

  std::map<std::string, Entry> entries_;
};

TEST_CASE("bitsandbytes: quantized matrices are taken with all their parts, and the rest is left") {
  StoredTensors stored = read_safetensors("test/golden/nf4.safetensors");
  const std::map<std::string, StoredNf4> matrices = take_nf4_tensors(stored);
  CHECK(matrices.size() == 3);
  REQUIRE(stored.by_name.size() == 1);
  CHECK(stored.by_name.contains("norm.weight"));

  const StoredNf4& plain = matrices.at("plain.weight");
  CHECK(plain.shape == std::vector<int64_t>{5, 13});
  CHECK(plain.codes.bytes == 33);
  CHECK(plain.scales.bytes == 2 * 4);
  CHECK(!plain.nested);

  const StoredNf4& nested = matrices.at("nested.weight");
  CHECK(nested.shape == std::vector<int64_t>{257, 64});
  CHECK(nested.scales.bytes == 257);
  REQUIRE(nested.nested);
  CHECK(nested.nested->bytes == 2 * 4);
  CHECK(nested.offset == doctest::Approx(64.0 / 65).epsilon(0.01));  // the largest of 64 uniform values

  CHECK(matrices.at("bf16_storage.weight").codes.dtype == "BF16");
}

TEST_CASE("bitsandbytes: a part that is missing, stray or not the standard one is refused by name") {
  using C = Nf4Checkpoint;
  const std::pair<std::function<void(C&)>, const char*> cases[] = {
      {[](C& c) { c.erase("plain.weight"); }, R"("plain.weight" is missing)"},
      {[](C& c) { c.erase("plain.weight.absmax"); }, R"("plain.weight.absmax" is missing)"},
      {[](C& c) { c.erase("nested.weight.nested_quant_map"); }, R"(nested_quant_map" is missing)"},
      {[](C& c) { c.erase("plain.weight.quant_state.bitsandbytes__nf4"); }, R"(absmax" has no quant_state)"},
      {[](C& c) { c.put("plain.weight.nested_absmax", DType::f32, 1); }, R"(nested_absmax" has no quant_state)"},
      {[](C& c) { c.put("x.weight.quant_state.bitsandbytes__fp4", DType::u8, 1); }, R"(of type "fp4")"},
      {[](C& c) { c.put("x.SCB", DType::f32, 1); }, "8-bit"},
      {[](C& c) { c.put("plain.weight", DType::u8, 32); }, "has 32 bytes, but the codes of a [5,13] matrix take 33"},
      {[](C& c) { c.put("plain.weight.absmax", DType::f32, 1); }, "is F32 [1]: expected F32 [2]"},
      {[](C& c) { c.put("plain.weight.absmax", DType::bf16, 2); }, "is BF16 [2]: expected F32 [2]"},
      {[](C& c) { c.put("nested.weight.absmax", DType::f32, 257); }, "expected U8 [257]"},
      {[](C& c) { c.put("nested.weight.nested_absmax", DType::f32, 1); }, "expected F32 [2]"},
      {[](C& c) { c.put("plain.weight.quant_state.bitsandbytes__nf4", DType::u8, 5000); }, "is 5,000 bytes"},
      {[](C& c) { c.put("plain.weight.quant_state.bitsandbytes__nf4", DType::u8, 5); }, "bitsandbytes__nf4"},
      {[](C& c) { c.set_float("plain.weight.quant_map", 1, -0.6962F); }, "has -0.6962 at [1]"},
      {[](C& c) { c.set_float("nested.weight.nested_quant_map", 127, 1e-7F); }, "at [127]"},
      {[](C& c) { c.set_state("plain.weight", "quant_type", R"("fp4")"); }, R"(quant_type is "fp4")"},
      {[](C& c) { c.set_state("plain.weight", "blocksize", "128"); }, "blocksize is 128"},
      {[](C& c) { c.set_state("plain.weight", "dtype", R"("int8")"); }, R"(dtype is "int8")"},
      {[](C& c) { c.set_state("plain.weight", "shape", "[65]"); }, "shape is [65]"},
      {[](C& c) { c.set_state("plain.weight", "shape", "[-5, -13]"); }, "shape[0] is -5"},
      {[](C& c) { c.set_state("plain.weight", "packing", "1"); }, "packing is 1"},
      {[](C& c) { c.set_state("nested.weight", "nested_blocksize", "64"); }, "nested_blocksize is 64"},
      {[](C& c) { c.set_state("nested.weight", "nested_dtype", R"("float16")"); }, "nested_dtype is"},
      {[](C& c) { c.set_state("nested.weight", "nested_offset", "null"); }, "nested_offset is null"}};
  for (const auto& [change, message] : cases) {
    Nf4Checkpoint checkpoint;
    change(checkpoint);
    const testing::TempDir folder;
    StoredTensors stored = checkpoint.save(folder / "model.safetensors");
    testing::check_input_error([&] { take_nf4_tensors(stored); }, {message, "model.safetensors: "});
  }
}

}  // namespace
}  // namespace temper
