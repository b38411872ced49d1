#include "frontends/cli/preflight.h"

#include <sys/sysinfo.h>

#include <algorithm>

#include "base/error.h"
#include "base/text.h"
#include "frontends/cli/advice.h"
#include "planner/cost_model.h"
#include "runtime/tensor_memory.h"

namespace farspan {
namespace {

// A process that has loaded PyTorch needs more than this, beside the libraries that all share.
constexpr double kLeastProcessBytes = 120e6;
// A job is refused only if it exceeds the memory by more than the cost model's error.
constexpr double kPredictionMargin = 1.1;
// The rest of a GPU's memory is left for CUDA itself, fragmentation and the cost model's error.
constexpr double kSafeShare = 0.7;

// Swap counts, since a job that uses it is slow but does run.
double host_memory() {
  struct sysinfo facts{};
  ::sysinfo(&facts);
  return static_cast<double>(tensor_memory::capacity(c10::kCPU)) +
         static_cast<double>(facts.totalswap) * facts.mem_unit;
}

double least_rank_bytes(Job job, bool on_gpu) {
  // A pipeline keeps as few micro-batches in flight as it must.
  const bool counts_activations = job.data && job.run.trains && !job.parallel.is_pipelined();
  if (counts_activations) {
    job.batch.seq_len = std::max<int64_t>(1, job.data->mean_length());
    if (job.batch.budget)
      job.batch.micro_batch = std::max<int64_t>(1, job.batch.budget->tokens / job.batch.seq_len);
    job.batch.size = std::min(job.batch.size, job.data->size());
  } else {
    job.batch = {};
  }
  const CostEstimate cost = estimate_cost(job, {.gpus = on_gpu});
  return counts_activations ? cost.peak_bytes() : cost.state_bytes();
}

}  // namespace

void check_output_paths(const Options& options, bool is_first_rank) {
  if (!options.out.empty()) check_writable("--out " + options.out, options.out);
  if (options.trace.empty() || !is_first_rank) return;
  if (fs::is_directory(options.trace))
    throw InputError("--trace {} is a folder; it must name a file", options.trace);
  check_writable("--trace " + options.trace, fs::absolute(options.trace).parent_path());
}

void check_room_for_processes(int ranks) {
  if (ranks * kLeastProcessBytes <= host_memory()) return;
  throw InputError(
      "--nproc {} needs at least {} for its processes alone, and this machine has {}; lower it",
      ranks, show_bytes(ranks * kLeastProcessBytes), show_bytes(host_memory()));
}

void check_job_fits(const Job& job, const Options& options, const RankPlace& place) {
  const bool on_gpu = !place.device.is_cpu();
  // The estimate is that of the largest stage, and the host's other ranks may hold smaller ones.
  const int equal_ranks = on_gpu ? 1 : std::max(1, place.ranks_on_host / job.parallel.layout.pp);
  const double room =
      (on_gpu ? tensor_memory::capacity(place.device) : host_memory()) / equal_ranks;
  if (least_rank_bytes(job, on_gpu) <= kPredictionMargin * room) return;
  throw InputError("the job cannot fit in the {} of memory that a rank has here\n{}",
                   show_bytes(room), explain_memory(job, options));
}

int64_t widest_micro_batch(Job job, double gpu_bytes) {
  const int64_t least = job.batch.budget.value_or(TokenBudget()).tokens;
  const int64_t batch = job.batch.size;
  for (int64_t tokens = most_micro_batch_tokens(/*on_gpus=*/true); tokens > least; tokens /= 2) {
    job.batch.micro_batch = (tokens + job.batch.seq_len - 1) / job.batch.seq_len;
    job.batch.size = job.batch.micro_batch * job.parallel.layout.replicas();
    // Compact state needs an accumulator as soon as a step has a second micro-batch.
    if (job.model.storage.compact_state && batch > job.batch.size) job.batch.size *= 2;
    job.parallel.layout.shares.clear();
    if (estimate_cost(job, {.gpus = true}).peak_bytes() <= kSafeShare * gpu_bytes) return tokens;
  }
  return least;
}

}  // namespace farspan
