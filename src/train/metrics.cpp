#include "train/metrics.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <array>
#include <cmath>
#include <fstream>
#include <utility>

#include "sites/step_statistics.h"

namespace farspan {
namespace {

constexpr const char* kHashField = "eval_data_hash";

// Counts are written as integers. A value that is not finite is written as null.
nlohmann::ordered_json json_number(double value) {
  if (value == std::floor(value) && std::abs(value) < 0x1p53) return static_cast<int64_t>(value);
  return value;
}

OrderedJson line_of(const StepMetrics& metrics) {
  OrderedJson fields{{"step", metrics.step}};
  for (const auto& [name, value] : fields_of(metrics)) fields[name] = json_number(value);
  if (metrics.skipped) fields["skipped"] = true;
  for (const auto& [site, part] : metrics.sites) {
    OrderedJson& own = fields["sites"][site] = {{"tokens", part.tokens}, {"steps", part.steps}};
    if (part.is_refused) own["refused"] = true;
  }
  return fields;
}

}  // namespace

StepMetrics metrics_of(const StepStatistics& statistics) {
  const auto bytes = [](const StepStatistics::Value& value) {
    return std::llround(value.value_or(0));
  };
  StepMetrics metrics{.grad_norm = statistics.grad_norm.value_or(0),
                      .wait_seconds = statistics.wait_seconds.value_or(0),
                      .sent_bytes = bytes(statistics.sent_bytes),
                      .saved_bytes = bytes(statistics.saved_bytes),
                      .peak_bytes = bytes(statistics.peak_bytes),
                      .state_bytes = bytes(statistics.state_bytes),
                      .activation_bytes = bytes(statistics.activation_bytes)};
  const std::array<std::string, 3> names{"grad_wire", "weight_wire", "activation_wire"};
  for (size_t kind = 0; kind < names.size(); ++kind) {
    const auto& [error, signal, sent] = statistics.wires[kind];
    if (signal > 0)
      metrics.wire_errors[names[kind] + "_error"] =
          std::sqrt(error.value_or(0) / signal.value_or(0));
    if (sent > 0) metrics.wire_bytes[names[kind] + "_bytes"] = bytes(sent);
  }
  return metrics;
}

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
  if (metrics.site_peak_bytes) fields.emplace_back("site_peak_bytes", *metrics.site_peak_bytes);
  if (metrics.site_state_bytes) fields.emplace_back("site_state_bytes", *metrics.site_state_bytes);
  if (metrics.in_flight) fields.emplace_back("in_flight", *metrics.in_flight);
  fields.insert(fields.end(), metrics.wire_bytes.begin(), metrics.wire_bytes.end());
  fields.insert(fields.end(), metrics.wire_errors.begin(), metrics.wire_errors.end());
  if (metrics.initial_eval_loss)
    fields.emplace_back("initial_eval_loss", *metrics.initial_eval_loss);
  if (metrics.eval_loss) fields.emplace_back("eval_loss", *metrics.eval_loss);
  return fields;
}

std::string encode_metrics(const StepMetrics& metrics) {
  return line_of(metrics).dump();
}

MetricsFile::MetricsFile(const fs::path& path, int64_t step, uint64_t held_out_hash)
    // A reader may hold every number as a double.
    : file_(File::update(path)), held_out_hash_(static_cast<int64_t>(held_out_hash >> 16)) {
  std::ifstream lines(path);
  for (std::string line; std::getline(lines, line) && !lines.eof();) {
    const auto fields = OrderedJson::parse(line, nullptr, /*allow_exceptions=*/false);
    if (!fields.contains("step") || !fields["step"].is_number_unsigned()) break;
    step_reached_ = std::max<int64_t>(step_reached_, fields["step"]);
    if (step_reached_ > step) continue;
    last_start_ += std::ssize(std::exchange(last_line_, line + '\n'));
    note_losses(fields);
  }
  file_.truncate(last_start_ + std::ssize(last_line_));
}

void MetricsFile::write(const StepMetrics& metrics) {
  append(line_of(metrics));
}

void MetricsFile::restore(int64_t step, const std::optional<std::string>& encoded,
                          bool allows_gap) {
  const int64_t last =
      last_line_.empty() ? 0 : OrderedJson::parse(last_line_)["step"].get<int64_t>();
  if (last >= step || (last + 1 < step && !allows_gap)) return;
  append(encoded ? parse_json(*encoded, "the checkpoint's metrics")
                 : line_of({.step = step, .loss = NAN, .grad_norm = NAN}));
}

void MetricsFile::append(OrderedJson fields) {
  last_start_ += std::ssize(std::exchange(last_line_, ""));
  write_last(std::move(fields));
}

bool MetricsFile::lacks_held_out_loss(int64_t step) const {
  if (last_line_.empty()) return false;
  const OrderedJson fields = OrderedJson::parse(last_line_);
  return fields["step"] == step && !fields.contains("eval_loss");
}

void MetricsFile::add_held_out_loss(double loss) {
  OrderedJson fields = OrderedJson::parse(last_line_);
  fields["eval_loss"] = json_number(loss);
  write_last(std::move(fields));
}

void MetricsFile::write_last(OrderedJson fields) {
  if (fields.contains("eval_loss") || fields.contains("initial_eval_loss"))
    fields[kHashField] = held_out_hash_;
  note_losses(fields);
  // Indented JSON has a space after each colon, by which the first release finds a line's step.
  std::string line = fields.dump(0);
  std::erase(line, '\n');
  line += '\n';
  file_.write_at(last_start_, line.data(), line.size());
  if (line.size() < last_line_.size()) file_.truncate(last_start_ + std::ssize(line));
  last_line_ = std::move(line);
}

void MetricsFile::note_losses(const OrderedJson& fields) {
  if (!fields.contains(kHashField) || fields[kHashField] != held_out_hash_) return;
  for (const auto& [name, step] :
       {std::pair<const char*, int64_t>{"initial_eval_loss", 0}, {"eval_loss", fields["step"]}}) {
    const bool is_new = held_out_losses_.empty() || held_out_losses_.back().step < step;
    if (is_new && fields.contains(name) && fields[name].is_number())
      held_out_losses_.push_back({step, fields[name]});
  }
}

}  // namespace farspan
