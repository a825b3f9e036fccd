#include <array>
#include <cerrno>
#include <cstdio>
#include <cstring>

#include "src/cli/commands.hpp"
#include "temper/core/error.hpp"
#include "temper/core/log.hpp"
#include "temper/core/text.hpp"

namespace temper::cli {
namespace {

constexpr int kFailed = 1;
constexpr int kBadInput = 2;

void print_help(std::FILE* to, const Command& command) {
  if (&command == &kTrainCommand) fmt::print(to, "Temper fine-tunes Llama models.\n\n");
  fmt::print(to, "Usage:\n");
  for (const Command* listed : kCommands) {
    if (listed != &command && &command != &kTrainCommand) continue;
    fmt::print(to, "  ./train {:<33} {}\n", listed->usage, listed->summary);
  }
  fmt::print(to, "\n{}", command.details);
}

// A first word that names no command is the config to train.
const Command& command_for(const std::string& word) {
  std::vector<std::string> names;
  for (const Command* command : kCommands) {
    if (command == &kTrainCommand) continue;
    if (command->name == word) return *command;
    names.emplace_back(command->name);
  }
  if (word.find_first_of("-./") != std::string::npos || fs::is_regular_file(word)) return kTrainCommand;
  const auto meant = nearest(word, names);
  throw InputError("{} is neither a config file nor a command{}", quote(word),
                   meant ? fmt::format(". Did you mean {}?", *meant) : "; see --help");
}

int run(std::vector<std::string> words) {
  if (words.empty()) {
    print_help(stderr, kTrainCommand);
    return kBadInput;
  }
  const Command& command = command_for(words.front());
  if (&command != &kTrainCommand) words.erase(words.begin());
  Arguments arguments(std::move(words));
  if (arguments.take_flag("--help") || arguments.take_flag("-h")) {
    print_help(stdout, command);
    return 0;
  }
  const int status = command.run(arguments);
  if (std::fflush(stdout) != 0) throw RunError("cannot write to standard output: {}", std::strerror(errno));
  return status;
}

}  // namespace
}  // namespace temper::cli

int main(int argc, char** argv) {
  using namespace temper;
  try {
    return cli::run({argv + 1, argv + argc});
  } catch (const InputError& error) {
    log::info("error: {}", error.what());
    return cli::kBadInput;
  } catch (const std::bad_alloc&) {
    log::line("error: out of host memory");
  } catch (const std::logic_error& error) {
    log::info("error: a fault in Temper itself, which is worth reporting: {}", error.what());
  } catch (const std::exception& error) {
    log::info("error: {}", error.what());
  }
  return cli::kFailed;
}
