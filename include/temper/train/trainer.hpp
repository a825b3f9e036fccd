#pragma once

#include <string>

#include "temper/config/config.hpp"

namespace temper {

// A whole run, from its config to final/. `name` names the folder in runs/ when there is no output_dir.
// Returns 0, or the signal that stopped it.
int train(const Config& config, const std::string& name);

}  // namespace temper
