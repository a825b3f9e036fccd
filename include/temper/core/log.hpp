#pragma once

#include <fmt/core.h>

#include <string>
#include <string_view>
#include <utility>

// Everything here goes to standard error. Standard output is for results.
namespace temper::log {

// Prints one line, above the status line if there is one.
void line(std::string_view text);

template <class... Args>
void info(fmt::format_string<Args...> format, Args&&... args) {
  line(fmt::format(format, std::forward<Args>(args)...));
}

template <class... Args>
void warn(fmt::format_string<Args...> format, Args&&... args) {
  line("warning: " + fmt::format(format, std::forward<Args>(args)...));
}

// Only rank 0 prints, and on other ranks everything above is silent, but for what is said through this.
// Among several ranks it puts "rank R: " first.
void line_from_any_rank(std::string_view text);
void set_rank(int rank, int ranks);

bool is_terminal();

// A progress bar that redraws itself on a terminal's last line, and prints nothing elsewhere.
class ProgressBar {
 public:
  explicit ProgressBar(std::string label) : label_(std::move(label)) {}
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;
  ~ProgressBar();  // erases the bar

  void update(double fraction, std::string_view detail) const;

 private:
  std::string label_;
};

}  // namespace temper::log
