#pragma once

#include <string>
#include <vector>

namespace farspan {

// What a number measures, which decides its units.
enum class Quantity { kPlain, kCount, kBytes, kSeconds };

// "2.3456", "3e-4", "14.2 MB", "350 ms". A dash if the value is not finite.
std::string show_quantity(double value, Quantity quantity);

// A range of values, with ticks at round numbers. Bounds may be equal, and of any finite size.
class Axis {
 public:
  struct Tick {
    double value;
    std::string label;
  };

  // Starts on a tick, and ends on one if `round_end`.
  static Axis linear(double low, double high, Quantity quantity, bool round_end);
  // 0 < low, and high is at least ten times that.
  static Axis logarithmic(double low, double high, Quantity quantity);

  // From 0 at the start to 1 at the end.
  double place(double value) const;
  const std::vector<Tick>& ticks() const { return ticks_; }

 private:
  bool logarithmic_ = false;
  double start_ = 0;  // both are logarithms on a logarithmic axis
  double end_ = 1;
  std::vector<Tick> ticks_;
};

}  // namespace farspan
