#include "train/metrics.h"

#include <fmt/format.h>

#include <charconv>
#include <cmath>
#include <fstream>

namespace farspan {
namespace {

constexpr std::string_view kLineStart = "{\"step\": ";

std::string json_number(double value) {
  return std::isfinite(value) ? fmt::format("{:.9g}", value) : "null";
}

}  // namespace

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

void MetricsFile::append(const StepMetrics& metrics) {
  std::string line = fmt::format("{}{}", kLineStart, metrics.step);
  const auto add = [&](std::string_view name, const auto& value) {
    line += fmt::format(", \"{}\": {}", name, value);
  };
  add("loss", json_number(metrics.loss));
  add("grad_norm", json_number(metrics.grad_norm));
  add("lr", json_number(metrics.lr));
  add("tokens", metrics.tokens);
  add("input_tokens", metrics.input_tokens);
  add("seconds", json_number(metrics.seconds));
  add("wait_seconds", json_number(metrics.wait_seconds));
  add("sent_bytes", metrics.sent_bytes);
  add("peak_bytes", metrics.peak_bytes);
  add("state_bytes", metrics.state_bytes);
  add("activation_bytes", metrics.activation_bytes);
  if (metrics.in_flight) add("in_flight", *metrics.in_flight);
  for (const auto& [name, error] : metrics.wire_errors) add(name, json_number(error));
  if (metrics.eval_loss) add("eval_loss", json_number(*metrics.eval_loss));
  if (metrics.skipped) add("skipped", true);
  line += "}\n";
  file_.write_at(end_, line.data(), line.size());
  end_ += std::ssize(line);
}

}  // namespace farspan
