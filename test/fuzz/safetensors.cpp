#include "temper/formats/safetensors.hpp"

#include "test/fuzz/fuzz.hpp"

namespace temper::fuzz {

// The input is a header and the tensors' bytes. An input of one part is the whole file, length and all.
extern "C" int fuzz_safetensors(const uint8_t* data, size_t size) {
  return run(data, size, [](std::string_view input) {
    std::string file(take_part(input));
    const uint64_t length = file.size();
    if (!input.empty()) file.insert(0, reinterpret_cast<const char*>(&length), sizeof length).append(input);
    const StoredTensors tensors = read_safetensors(write_scratch("model.safetensors", file));
    for (const auto& [name, tensor] : tensors.by_name) {
      require(tensor.offset >= 8 && tensor.bytes >= 0 && tensor.bytes <= std::ssize(file) - tensor.offset,
              "a tensor lies outside the file");
    }
  });
}

}  // namespace temper::fuzz
