#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/file.h"
#include "base/json.h"

namespace farspan {

struct StepStatistics;

struct HeldOutLoss {
  int64_t step = 0;  // 0 is before the first
  double loss = 0;
};

// One line of metrics.jsonl; docs/training.md defines the fields.
struct StepMetrics {
  int64_t step = 0;
  double loss = 0;  // NaN, written as null, if no token was supervised
  double grad_norm = 0;
  double lr = 0;
  int64_t tokens = 0;
  int64_t input_tokens = 0;
  double seconds = 0;
  bool skipped = false;
  std::optional<double> eval_loss;
  std::optional<double> initial_eval_loss;  // at step 1

  // The largest over ranks.
  double wait_seconds = 0;
  int64_t sent_bytes = 0;
  int64_t saved_bytes = 0;
  int64_t peak_bytes = 0;
  int64_t state_bytes = 0;
  int64_t activation_bytes = 0;

  // The largest over the ranks of this site, in a job that spans sites.
  std::optional<int64_t> site_peak_bytes;
  std::optional<int64_t> site_state_bytes;

  std::optional<int64_t> in_flight;  // in a pipeline

  // At a coordinator: what each site gave to the round, by name.
  struct SitePart {
    int64_t tokens = 0;
    int64_t steps = 0;
    bool is_refused = false;
  };
  std::map<std::string, SitePart> sites;

  // By field, for each wire that carried values; errors only if it quantizes.
  std::map<std::string, double> wire_bytes;
  std::map<std::string, double> wire_errors;
};

// Metrics with the job's gradient norm and costs filled in.
StepMetrics metrics_of(const StepStatistics& statistics);

// The numbers of a line, except its step, by name and in order.
using MetricFields = std::vector<std::pair<std::string, double>>;
MetricFields fields_of(const StepMetrics& metrics);

// As a JSON object, which MetricsFile::restore() takes.
std::string encode_metrics(const StepMetrics& metrics);

using MetricsSink = std::function<void(int64_t step, const MetricFields&)>;

class MetricsFile {
 public:
  // Keeps the lines up to `step`, and drops later ones and a torn one. `held_out_hash` identifies
  // the run's held-out data.
  MetricsFile(const fs::path& path, int64_t step, uint64_t held_out_hash = 0);

  // The last step that the file had before it was cut back.
  int64_t step_reached() const { return step_reached_; }

  void write(const StepMetrics& metrics);
  // Rank 0 may not have lived to write the line of the step that the run goes on from. This adds
  // it, from `encoded` if the checkpoint has that, and otherwise with no loss.
  // A line that would follow a gap is added only if that is allowed.
  void restore(int64_t step, const std::optional<std::string>& encoded, bool allows_gap = false);
  // Whether the last line is that of `step`, and has no held-out loss.
  bool lacks_held_out_loss(int64_t step) const;
  // Adds it to the last line.
  void add_held_out_loss(double loss);

  // Those on this run's held-out data, including the lines of earlier starts.
  const std::vector<HeldOutLoss>& held_out_losses() const { return held_out_losses_; }

 private:
  void append(OrderedJson fields);
  void write_last(OrderedJson fields);
  void note_losses(const OrderedJson& fields);

  File file_;
  int64_t held_out_hash_;
  int64_t step_reached_ = 0;
  std::vector<HeldOutLoss> held_out_losses_;
  std::string last_line_;
  int64_t last_start_ = 0;
};

}  // namespace farspan
