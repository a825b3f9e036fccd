#pragma once

#include <unistd.h>

#include <cstdint>
#include <string_view>

#include "temper/core/error.hpp"
#include "temper/core/file.hpp"

// What the fuzz targets share. Each is a function fuzz_NAME, which the linker makes libFuzzer's entry point.
namespace temper::fuzz {

// An InputError is the right answer to bad input. Any other exception ends the program, and so is a finding.
inline int run(const uint8_t* data, size_t size, void (*parse)(std::string_view input)) {
  try {
    parse({reinterpret_cast<const char*>(data), size});
  } catch (const InputError&) {
    return 0;
  }
  return 0;
}

// An input may have several parts, with a line of "---" between them. Removes the first, and returns it.
inline std::string_view take_part(std::string_view& input) {
  constexpr std::string_view kSeparator = "\n---\n";
  const std::string_view part = input.substr(0, input.find(kSeparator));
  input.remove_prefix(std::min(part.size() + kSeparator.size(), input.size()));
  return part;
}

// This process's own folder, for parsers that read files.
inline const fs::path& scratch() {
  struct Folder {
    fs::path path = fs::temp_directory_path() / fmt::format("temper-fuzz-{}", getpid());

    Folder() { require(fs::create_directory(path), "{} is in the way", path.string()); }
    ~Folder() { fs::remove_all(path); }
  };
  static const Folder kFolder;
  return kFolder.path;
}

inline fs::path write_scratch(const fs::path& name, std::string_view content) {
  fs::path path = scratch() / name;
  fs::remove(path);  // emptying a file instead makes some file systems flush it
  File::create(path).write(content);
  return path;
}

}  // namespace temper::fuzz
