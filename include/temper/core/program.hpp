#pragma once

#include <string>

namespace temper {

// As the user typed it, for messages that give a command to run. "./train" until main() sets it.
inline std::string& program_name() {
  static std::string name = "./train";
  return name;
}

}  // namespace temper
