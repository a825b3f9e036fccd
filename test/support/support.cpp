#include "test/support/support.hpp"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>

#include "temper/core/error.hpp"
#include "temper/core/text.hpp"

namespace temper::testing {
namespace {

void set_variable(const std::string& name, const std::optional<std::string>& value) {
  if (value) {
    setenv(name.c_str(), value->c_str(), 1);
  } else {
    unsetenv(name.c_str());
  }
}

}  // namespace

TempDir::TempDir() {
  std::string pattern = fs::temp_directory_path() / "temper-test-XXXXXX";
  require(mkdtemp(pattern.data()) != nullptr, "cannot create {}", pattern);
  path_ = pattern;
}

TempDir::~TempDir() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
}

fs::path TempDir::write(const fs::path& name, std::string_view content) const {
  make_directories((path_ / name).parent_path());
  File::create(path_ / name).write(content);
  return path_ / name;
}

ScopedEnvironment::ScopedEnvironment(std::string name, const std::optional<std::string>& value)
    : name_(std::move(name)), before_(environment(name_.c_str())) {
  set_variable(name_, value);
}

ScopedEnvironment::~ScopedEnvironment() { set_variable(name_, before_); }

ProgramResult run_program(const std::vector<std::string>& arguments) {
  const TempDir streams;
  const fs::path out = streams / "out";
  const fs::path err = streams / "err";
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, out.c_str(), O_WRONLY | O_CREAT, 0600);
  posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, err.c_str(), O_WRONLY | O_CREAT, 0600);
  std::vector<char*> argv(arguments.size() + 1);
  for (size_t i = 0; i < arguments.size(); ++i) argv[i] = const_cast<char*>(arguments[i].c_str());

  pid_t child = 0;
  const int error = posix_spawnp(&child, argv[0], &actions, nullptr, argv.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  require(error == 0, "cannot start {}: {}", arguments[0], std::strerror(error));
  int status = 0;
  TEMP_FAILURE_RETRY(waitpid(child, &status, 0));
  return {WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status), read_file(out), read_file(err)};
}

void check_contains(const std::string& text, std::initializer_list<std::string_view> parts) {
  for (const std::string_view part : parts) {
    CHECK_MESSAGE(text.find(part) != std::string::npos, fmt::format("no '{}' in: {}", part, text));
  }
}

void check_input_error(const std::function<void()>& action, std::initializer_list<std::string_view> parts) {
  try {
    action();
    FAIL_CHECK(fmt::format("no InputError; expected one with '{}'", *parts.begin()));
  } catch (const InputError& error) {
    check_contains(error.what(), parts);
  }
}

doctest::skip skip_unless(bool runnable, std::string_view why) {
  if (!runnable) fmt::print("SKIPPED a test: {}\n", why);
  return doctest::skip(!runnable);
}

fs::path external_data(const fs::path& name) {
  return fs::path(environment("TEMPER_TEST_DATA").value_or("../shared/data")) / name;
}

doctest::skip skip_without_external(const fs::path& name) {
  return skip_unless(fs::exists(external_data(name)), external_data(name).string() + " is missing");
}

}  // namespace temper::testing
