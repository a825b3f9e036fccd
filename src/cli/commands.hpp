#pragma once

#include <array>
#include <string_view>

#include "src/cli/arguments.hpp"

namespace temper::cli {

struct Command {
  std::string_view name;
  std::string_view usage;    // what follows the program's name
  std::string_view summary;  // one line
  std::string_view details;  // options and examples, for --help
  int (*run)(Arguments& arguments);
};

extern const Command kTrainCommand;
extern const Command kConfigCommand;
extern const Command kTokenizeCommand;
extern const Command kPlanCommand;
extern const Command kEvalCommand;
extern const Command kGenerateCommand;
extern const Command kExportCommand;
extern const Command kTraceCommand;
extern const Command kDoctorCommand;

inline constexpr std::array kCommands{&kTrainCommand,  &kConfigCommand, &kTokenizeCommand,
                                      &kPlanCommand,   &kEvalCommand,   &kGenerateCommand,
                                      &kExportCommand, &kTraceCommand,  &kDoctorCommand};

}  // namespace temper::cli
