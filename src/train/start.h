#pragma once

#include <optional>
#include <string>
#include <vector>

#include "checkpoint/format/manifest.h"
#include "checkpoint/output.h"
#include "train/trainer.h"

namespace farspan {

struct Start {
  Progress progress;
  int64_t saved_step = 0;  // one less than that of `progress` if this site has had to catch up
  std::optional<std::string> last_metrics;  // see kMetricsSetting
  std::vector<std::string> warnings;
};

// For a run that starts at step 0. Throws InputError if it would replace an earlier run's model.
void check_no_result(const Output& output);

// Takes the job's --decay-steps, if it has any. Throws InputError if `progress` is past its end.
void adjust_to_job(const Job& job, Progress& progress);

// If the learning rate's schedule is probably not what the user means.
std::optional<std::string> warn_of_schedule(const Job& job, const Output& output,
                                            const Progress& progress);

// Collective; may throw PeerLost. Gives the trainer its values: those of the newest checkpoint
// that every site can read, or else the model's own. Throws InputError, with nothing overwritten,
// if the run cannot go on from what the output folder holds.
Start find_start(const Job& job, const Output& output, const Site& site, Trainer& trainer);

}  // namespace farspan
