#include "temper/config/catalog.hpp"

#include <algorithm>

#include "src/config/keys.hpp"

namespace temper {
namespace {

// A pipe counts, and so does a broken link or a file that cannot be reached, so that reading it says what is wrong.
bool names_a_file(const fs::path& path) {
  std::error_code error;
  return fs::symlink_status(path, error).type() != fs::file_type::not_found && !fs::is_directory(path, error);
}

}  // namespace

fs::path shipped_configs_folder() {
  std::error_code error;
  const fs::path program = fs::read_symlink("/proc/self/exe", error);
  return fs::weakly_canonical(program.parent_path() / "configs", error);
}

std::vector<std::string> shipped_configs() {
  std::vector<std::string> names;
  std::error_code none_shipped;
  for (const fs::directory_entry& entry : fs::directory_iterator(shipped_configs_folder(), none_shipped)) {
    if (entry.path().extension() == ".toml") names.push_back(entry.path().filename());
  }
  std::ranges::sort(names);
  return names;
}

std::optional<fs::path> find_config(const fs::path& name, const fs::path& folder) {
  fs::path file = name;
  if (file.extension() != ".toml") file += ".toml";
  if (names_a_file(folder / name)) return folder / name;
  if (names_a_file(folder / file)) return folder / file;
  const bool is_short = !name.has_parent_path() || name.parent_path() == "configs";
  if (!is_short || std::ranges::count(shipped_configs(), file.filename().string()) == 0) return std::nullopt;
  return shipped_configs_folder() / file.filename();
}

std::vector<KeyOutline> outline_keys() {
  Config unused;
  std::vector<KeyOutline> outlines;
  for (const config::Key& key : config::bind_keys(unused)) {
    outlines.push_back({key.name, key.field.choices, key.field.is_path});
  }
  return outlines;
}

}  // namespace temper
