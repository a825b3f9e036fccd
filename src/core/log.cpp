#include "temper/core/log.hpp"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <mutex>

#include "temper/core/text.hpp"

namespace temper::log {
namespace {

constexpr std::string_view kEraseLine = "\r\033[K";

int own_rank = 0;
int rank_count = 1;
std::mutex mutex;
std::string status_line;  // what the terminal's last line shows now

void write(const std::string& text) { std::fwrite(text.data(), 1, text.size(), stderr); }

int terminal_columns() {
  winsize size{};
  return ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

void set_status_line(std::string text) {
  const std::lock_guard lock(mutex);
  if (text == status_line) return;
  status_line = std::move(text);
  write(fmt::format("{}{}", kEraseLine, status_line));
}

void print_line(std::string_view text) {
  const std::lock_guard lock(mutex);
  write(fmt::format("{}{}\n{}", status_line.empty() ? "" : kEraseLine, printable(text), status_line));
}

}  // namespace

void line(std::string_view text) {
  if (own_rank == 0) print_line(text);
}

void line_from_any_rank(std::string_view text) {
  print_line(rank_count > 1 ? fmt::format("rank {}: {}", own_rank, text) : std::string(text));
}

void set_rank(int rank, int ranks) {
  own_rank = rank;
  rank_count = ranks;
}

bool is_terminal() {
  static const bool terminal = isatty(STDERR_FILENO) == 1 && environment("TERM").value_or("dumb") != "dumb";
  return terminal && own_rank == 0;
}

ProgressBar::~ProgressBar() { set_status_line(""); }

void ProgressBar::update(double fraction, std::string_view detail) const {
  if (!is_terminal()) return;
  // A line that wraps cannot be redrawn, so the bar takes the room that the words leave.
  const int columns = terminal_columns() - 1;
  const int width = std::clamp(columns - static_cast<int>(label_.size() + detail.size()) - 4, 0, 30);
  const int filled = static_cast<int>(std::clamp(fraction, 0.0, 1.0) * width);
  const std::string bar = width < 5 ? "" : fmt::format("[{:=<{}}{:<{}}] ", "", filled, "", width - filled);
  set_status_line(printable(fmt::format("{} {}{}", label_, bar, detail).substr(0, columns)));
}

}  // namespace temper::log
