#include "base/console.h"

#include <fmt/format.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <utility>

namespace farspan {
namespace {

constexpr std::string_view kEraseLine = "\r\x1b[K";

// A closed or full output must not end a run, so failures are ignored.
void emit(std::FILE* stream, std::string_view text) {
  static_cast<void>(std::fwrite(text.data(), 1, text.size(), stream));
  static_cast<void>(std::fflush(stream));
}

bool redraws(int descriptor) {
  const char* kind = std::getenv("TERM");
  return ::isatty(descriptor) != 0 && (kind == nullptr || std::string_view(kind) != "dumb");
}

}  // namespace

Console::Console(bool muted) : muted_(muted), terminal_(redraws(STDOUT_FILENO)) {}

int Console::columns() {
  winsize size{};
  return ::ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

void Console::say(std::string_view line) {
  if (muted_) return;
  emit(stdout, fmt::format("{}{}\n", std::exchange(status_shown_, false) ? kEraseLine : "", line));
}

void Console::warn(std::string_view line) {
  if (muted_) return;
  if (std::exchange(status_shown_, false)) emit(stdout, kEraseLine);
  emit(stderr, fmt::format("farspan: warning: {}\n", line));
}

void Console::status(std::string_view line) {
  if (muted_ || !terminal_) return;
  emit(stdout, fmt::format("{}{}", kEraseLine, line.substr(0, columns() - 1)));
  status_shown_ = true;
}

void print_error(std::string_view message) {
  emit(stderr,
       fmt::format("{}farspan: error: {}\n", redraws(STDERR_FILENO) ? kEraseLine : "", message));
}

}  // namespace farspan
