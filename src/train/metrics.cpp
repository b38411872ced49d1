#include "train/metrics.h"

#include <fmt/format.h>

#include <charconv>
#include <cmath>
#include <fstream>
#include <utility>

namespace farspan {
namespace {

constexpr std::string_view kLineStart = "{\"step\": ";

std::string json_number(double value) {
  if (!std::isfinite(value)) return "null";
  const bool whole = value == std::floor(value) && std::abs(value) < 0x1p53;
  return whole ? fmt::format("{:.0f}", value) : fmt::format("{:.9g}", value);
}

}  // namespace

MetricFields fields_of(const StepMetrics& metrics) {
  MetricFields fields{{"loss", metrics.loss},
                      {"grad_norm", metrics.grad_norm},
                      {"lr", metrics.lr},
                      {"tokens", metrics.tokens},
                      {"input_tokens", metrics.input_tokens},
                      {"seconds", metrics.seconds},
                      {"wait_seconds", metrics.wait_seconds},
                      {"sent_bytes", metrics.sent_bytes},
                      {"peak_bytes", metrics.peak_bytes},
                      {"state_bytes", metrics.state_bytes},
                      {"activation_bytes", metrics.activation_bytes}};
  if (metrics.in_flight) fields.emplace_back("in_flight", *metrics.in_flight);
  fields.insert(fields.end(), metrics.wire_bytes.begin(), metrics.wire_bytes.end());
  fields.insert(fields.end(), metrics.wire_errors.begin(), metrics.wire_errors.end());
  if (metrics.eval_loss) fields.emplace_back("eval_loss", *metrics.eval_loss);
  return fields;
}

MetricsFile::MetricsFile(const fs::path& path, int64_t step) : file_(File::update(path)) {
  std::ifstream lines(path);
  for (std::string line; std::getline(lines, line) && !lines.eof();) {
    int64_t its_step = 0;
    if (line.starts_with(kLineStart)) {
      std::from_chars(line.data() + kLineStart.size(), line.data() + line.size(), its_step);
    }
    if (its_step < 1 || its_step > step) break;
    end_ += std::ssize(line) + 1;
  }
  file_.truncate(end_);
}

void MetricsFile::write(const StepMetrics& metrics) {
  std::string line = fmt::format("{}{}", kLineStart, metrics.step);
  for (const auto& [name, value] : fields_of(metrics)) {
    line += fmt::format(", \"{}\": {}", name, json_number(value));
  }
  if (metrics.skipped) line += ", \"skipped\": true";
  line += "}\n";
  if (std::exchange(last_step_, metrics.step) != metrics.step) last_start_ = end_;
  file_.write_at(last_start_, line.data(), line.size());
  end_ = last_start_ + std::ssize(line);
}

}  // namespace farspan
