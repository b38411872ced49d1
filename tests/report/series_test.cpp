#include "report/series.h"

#include <gtest/gtest.h>

#include <cfloat>

namespace farspan {
namespace {

TEST(Series, KeepsAShortRunAsItIs) {
  Series series;
  for (size_t i = 1; i <= Series::kMostBins; ++i) series.add(1000 * i, 0, 0.5 * i);
  ASSERT_EQ(series.bins().size(), Series::kMostBins);
  EXPECT_EQ(series.bins()[6].step, 7000);
  EXPECT_EQ(series.bins()[6].mean, 3.5);
}

TEST(Series, KeepsASpikeAmongAMillionSteps) {
  Series series;
  for (int step = 1; step <= 1'000'000; ++step) series.add(step, 0, step == 654'321 ? 90 : 2);
  EXPECT_LE(series.bins().size(), Series::kMostBins);
  EXPECT_GE(series.bins().size(), Series::kMostBins / 2);
  double count = 0;
  for (const Series::Bin& bin : series.bins()) {
    const bool holds_spike = bin.first_step <= 654'321 && 654'321 < bin.first_step + bin.count;
    EXPECT_EQ(bin.high, holds_spike ? 90 : 2);
    EXPECT_EQ(bin.low, 2);
    count += bin.count;
  }
  EXPECT_EQ(count, 1e6);
  // A million roundings of 2e-16, on a sum of 2e6.
  EXPECT_NEAR(series.sum(), 2'000'088, 1e-3);
}

TEST(Series, AveragesTheLargestValues) {
  Series series;
  for (int step = 1; step <= 3; ++step) series.add(step, 0, DBL_MAX);
  EXPECT_EQ(series.whole().mean, DBL_MAX);
}

}  // namespace
}  // namespace farspan
