#pragma once

#include <span>
#include <string>

namespace temper::cli {

// For scripts/completion.bash. `words` follow the program's name, and the last is the one being typed.
// The first line is "words", "keys", "configs" or "files"; for the last two the shell adds what is on disk.
// Each further line may replace the last word, or the part of it after an '='.
std::string complete(std::span<const std::string> words);

}  // namespace temper::cli
