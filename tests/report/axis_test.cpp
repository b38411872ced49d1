#include "report/axis.h"

#include <gtest/gtest.h>

#include <cfloat>
#include <cmath>
#include <set>

namespace farspan {
namespace {

using enum Quantity;

std::string labels_of(const Axis& axis) {
  std::string text;
  for (const Axis::Tick& tick : axis.ticks()) text += (text.empty() ? "" : "|") + tick.label;
  return text;
}

TEST(Axis, TicksAtRoundNumbersOfOneUnit) {
  EXPECT_EQ(labels_of(Axis::linear(1.7, 3.9, kPlain, true)), "1.5|2.0|2.5|3.0|3.5|4.0");
  EXPECT_EQ(labels_of(Axis::linear(0, 2e-4, kPlain, true)), "0|5e-5|1e-4|1.5e-4|2e-4");
  EXPECT_EQ(labels_of(Axis::linear(0, 7.6e7, kBytes, true)), "0|20 MB|40 MB|60 MB|80 MB");
  EXPECT_EQ(labels_of(Axis::linear(0, 0.14, kSeconds, true)), "0|50 ms|100 ms|150 ms");
  EXPECT_EQ(labels_of(Axis::linear(0, 25000, kSeconds, false)), "0|2 h|4 h|6 h");
  EXPECT_EQ(labels_of(Axis::linear(1, 3, kCount, false)), "1|2|3");
  EXPECT_EQ(labels_of(Axis::logarithmic(0.4, 30, kPlain)), "0.5|1|2|5|10|20");
  EXPECT_EQ(labels_of(Axis::logarithmic(0.5, 3e19, kPlain)), "1|1e5|1e10|1e15");
}

void expect_legible(const Axis& axis, double low, double high) {
  SCOPED_TRACE(testing::Message() << low << " to " << high << ": " << labels_of(axis));
  std::set<std::string> labels;
  double previous = -1;
  for (const Axis::Tick& tick : axis.ticks()) {
    EXPECT_TRUE(labels.insert(tick.label).second);
    EXPECT_GT(axis.place(tick.value), previous);
    previous = axis.place(tick.value);
  }
  EXPECT_GE(labels.size(), 2);
  EXPECT_LE(labels.size(), 8);
  EXPECT_LE(axis.place(low), axis.place(high));
}

TEST(Axis, SpansAnyRange) {
  const double bounds[] = {-DBL_MAX, -3,  0,    5e-324, 1e-310, 1e-30, 0.3,    1,
                           1 + 1e-9, 999, 1000, 123456, 1e15,   3e38,  DBL_MAX};
  for (const double low : bounds) {
    for (const double high : bounds) {
      if (low > high) continue;
      for (const Quantity quantity : {kPlain, kCount, kBytes, kSeconds}) {
        expect_legible(Axis::linear(low, high, quantity, true), low, high);
        expect_legible(Axis::linear(low, high, quantity, false), low, high);
      }
      if (low > 0 && high > 30 * low) {
        expect_legible(Axis::logarithmic(low, high, kPlain), low, high);
      }
    }
  }
}

TEST(Quantities, ShowInFittingUnits) {
  EXPECT_EQ(show_quantity(2.34567, kPlain), "2.3457");
  EXPECT_EQ(show_quantity(-3e-7, kPlain), "-3e-7");
  EXPECT_EQ(show_quantity(14.23e6, kBytes), "14.2 MB");
  EXPECT_EQ(show_quantity(0, kBytes), "0 B");
  EXPECT_EQ(show_quantity(0.35, kSeconds), "350 ms");
  EXPECT_EQ(show_quantity(1707.4, kCount), "1707");
  EXPECT_EQ(show_quantity(NAN, kCount), "–");
}

}  // namespace
}  // namespace farspan
