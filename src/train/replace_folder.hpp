#pragma once

#include "temper/core/file.hpp"

namespace temper {

// `target` becomes the folder `whole`, which is beside it, durably and in one step. What it was before is removed.
void replace_folder(const fs::path& target, const fs::path& whole);

}  // namespace temper
