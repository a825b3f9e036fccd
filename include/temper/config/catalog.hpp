#pragma once

#include <optional>
#include <string>
#include <vector>

#include "temper/core/file.hpp"

// What a user can name: the configs that come with Temper, and the keys.
namespace temper {

// configs/ beside the program's file, in a checkout, the tarball and an installation alike.
fs::path shipped_configs_folder();

// Their file names, sorted.
std::vector<std::string> shipped_configs();

// The first that exists of `folder`/`name`, that with ".toml", and the shipped config that `name` is short for:
// "demo", "demo.toml" and "configs/demo.toml" are the same one.
std::optional<fs::path> find_config(const fs::path& name, const fs::path& folder = {});

struct KeyOutline {
  std::string name;
  std::vector<std::string> choices;  // empty unless the key takes only these
  bool is_path = false;
};

std::vector<KeyOutline> outline_keys();

}  // namespace temper
