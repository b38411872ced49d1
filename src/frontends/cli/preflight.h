#pragma once

#include <c10/core/Device.h>

#include "frontends/cli/options.h"
#include "train/job.h"

// Refuses at the start what could only fail later. Each check throws InputError.
namespace farspan {

// Only rank 0 writes the trace.
void check_output_paths(const Options& options, bool is_first_rank);

// For ranks that are about to be started on this machine.
void check_room_for_processes(int ranks);

// Where one rank computes.
struct RankPlace {
  c10::Device device = c10::kCPU;
  int ranks_on_host = 1;
};

// Activations count only once the job has its data, which tells how long the samples are.
void check_job_fits(const Job& job, const Options& options, const RankPlace& place);

// The tokens per micro-batch that suit a GPU with this much free memory, if that is more than the
// job's budget.
int64_t widest_micro_batch(Job job, double gpu_bytes);

}  // namespace farspan
