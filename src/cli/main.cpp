#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <exception>

#include "src/cli/commands.hpp"
#include "temper/core/error.hpp"
#include "temper/core/log.hpp"
#include "temper/core/text.hpp"
#include "temper/parallel/world.hpp"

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

struct Failure {
  int status;
  std::string message;
};

Failure current_failure() {
  if (!std::current_exception()) return {kFailed, "a fault in Temper itself, which is worth reporting: it terminated"};
  try {
    throw;
  } catch (const InputError& error) {
    return {kBadInput, error.what()};
  } catch (const std::bad_alloc&) {
    return {kFailed, "out of host memory"};
  } catch (const std::logic_error& error) {
    return {kFailed, fmt::format("a fault in Temper itself, which is worth reporting: {}", error.what())};
  } catch (const std::exception& error) {
    return {kFailed, error.what()};
  }
}

int run_alone(std::vector<std::string> words) {
  try {
    return run(std::move(words));
  } catch (const std::exception&) {
    const Failure failure = current_failure();
    log::line("error: " + failure.message);
    return failure.status;
  }
}

// Nothing catches an exception here, so nothing is unwound: a destructor that waits for the GPU could wait for ever,
// behind a collective that the other ranks will never join.
int run_as_rank(std::vector<std::string> words) {
  std::set_terminate([] {
    const Failure failure = current_failure();
    world::fail(failure.status, failure.message);
  });
  world::take_rank_from_launcher();
  const int status = run(std::move(words));
  world::leave();
  return status;
}

// Training and `doctor` do. Anything else is for the first process alone.
bool uses_every_rank(const std::vector<std::string>& words) {
  const auto asks_for_help = [](const std::string& word) { return word == "--help" || word == "-h"; };
  if (words.empty() || std::ranges::any_of(words, asks_for_help)) return false;
  return words.front() == kDoctorCommand.name ||
         std::ranges::none_of(kCommands, [&](const Command* command) { return command->name == words.front(); });
}

}  // namespace
}  // namespace temper::cli

int main(int argc, char** argv) {
  using namespace temper;
  std::vector<std::string> words(argv + 1, argv + argc);
  if (world::launched() && cli::uses_every_rank(words)) return cli::run_as_rank(std::move(words));
  return !world::launched() || world::launched_first() ? cli::run_alone(std::move(words)) : 0;
}
