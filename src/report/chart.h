#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "report/axis.h"
#include "report/run_log.h"

namespace farspan {

// One metric of every run, overlaid. The texts are HTML.
struct Chart {
  std::string_view title;
  std::string_view note;
  Series RunLog::* series;
  Quantity quantity = Quantity::kPlain;
  bool from_zero = false;  // otherwise the axis fits the values, by logarithm if they range widely
  bool by_time = false;    // otherwise by step
  Series RunLog::* marked = nullptr;  // drawn as hollow shapes
  bool shows_skips = false;
};

// A <figure>, or nothing if no run has a value for it.
std::string draw_chart(const Chart& chart, const std::vector<RunLog>& runs);

}  // namespace farspan
