#pragma once

#include <string_view>

namespace farspan {

// What a command tells the user. Of a job's ranks, one speaks; the others have a muted console.
class Console {
 public:
  explicit Console(bool muted = false);

  // Whether standard output is a terminal, and how wide.
  bool is_terminal() const { return terminal_; }
  static int columns();

  void say(std::string_view line);   // on standard output
  void warn(std::string_view line);  // on standard error

  // On a terminal, a line that the next output replaces. Elsewhere nothing.
  void status(std::string_view line);

 private:
  bool muted_;
  bool terminal_;
  bool status_shown_ = false;
};

// The last words of a command, on standard error.
void print_error(std::string_view message);

}  // namespace farspan
