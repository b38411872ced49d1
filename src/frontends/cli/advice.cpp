#include "frontends/cli/advice.h"

#include <algorithm>
#include <functional>

#include "base/text.h"
#include "planner/cost_model.h"

namespace farspan {
namespace {

// Collects the changes to a job that the cost model expects to lower its peak memory.
class Remedies {
 public:
  Remedies(const Job& job, const Options& options)
      : job_(job), command_(options.command), machines_{.gpus = options.device == "cuda"} {}

  CostEstimate estimate(const std::function<void(Job&)>& change = [](Job&) {}) const {
    Job changed = job_;
    change(changed);
    return estimate_cost(changed, machines_);
  }

  void consider(const char* flag, const std::string& advice,
                const std::function<void(Job&)>& change) {
    if (estimate(change).peak_bytes() < 0.99 * estimate().peak_bytes()) add(flag, advice);
  }

  // A flag that this command does not take is left out, unless it is the edge that must give it.
  void add(const char* flag, const std::string& advice) {
    const Option& option = *find_option(flag);
    if (option.is_for(command_)) {
      list_.push_back(advice);
    } else if (command_ == Command::kCloud && option.is_sent_to_cloud()) {
      list_.push_back(advice + " at the edge");
    }
  }

  const std::vector<std::string>& list() const { return list_; }

 private:
  const Job& job_;
  Command command_;
  Machines machines_;
  std::vector<std::string> list_;
};

}  // namespace

std::string advice_on_waiting(const Job& job) {
  const ParallelSpec& parallel = job.parallel;
  const Layout& layout = parallel.layout;
  const Wire gradients = parallel.wire(TensorKind::kGradients);
  const bool exact_activations = parallel.wire(TensorKind::kActivations) == Wire::kExact;
  if (parallel.is_pipelined() && !exact_activations) {
    return "a larger --batch would keep the pipeline fuller, and other --stage-layers or "
           "--edge-layers may balance it";
  }
  if (parallel.is_pipelined() || (layout.replicas() > 1 && gradients == Wire::kExact) ||
      (layout.tp > 1 && exact_activations)) {
    return "--wire 8bit would send about a quarter of the bytes";
  }
  if (layout.tp > 1) {
    return fmt::format("{}replicas in place of --tp{} would send less",
                       parallel.keep_inputs ? "" : "--keep-inputs, or ",
                       parallel.keep_inputs ? "" : ",");
  }
  if (layout.zero >= 2) return "--zero 1 would send less, if it fits in memory";
  if (gradients != Wire::kInt4)
    return "--grad-wire int4 or a larger --batch would help, or --shares auto if the ranks are "
           "unequal";
  return "a larger --batch would spread the same bytes over more work; use --shares auto if the "
         "ranks are unequal";
}

std::string explain_memory(const Job& job, const Options& options) {
  Remedies remedies(job, options);
  const int64_t half = std::max<int64_t>(1, job.batch.micro_batch / 2);
  remedies.consider("micro-batch", fmt::format("--micro-batch {}", half),
                    [&](Job& changed) { changed.batch.micro_batch = half; });
  // The cost model assumes samples of full length, so it misses that short ones share a pass.
  const std::optional<TokenBudget>& budget = job.batch.budget;
  if (budget && job.batch.micro_batch == 1 && job.batch.size > 1 && job.data &&
      2 * job.data->mean_length() <= budget->tokens)
    remedies.add("micro-batch", "--micro-batch 1");
  remedies.consider("recompute", "--recompute",
                    [](Job& changed) { changed.parallel.recompute = true; });
  remedies.consider("no-keep-inputs", "--no-keep-inputs",
                    [](Job& changed) { changed.parallel.keep_inputs = false; });
  remedies.consider("no-overlap", "--no-overlap",
                    [](Job& changed) { changed.parallel.overlap = false; });
  // A pipeline holds whole weights and gradients all through a step, so only ZeRO-1 helps there.
  const int zero = job.parallel.is_pipelined() ? 1 : 3;
  const bool alone = job.parallel.layout.replicas() == 1;
  remedies.consider(
      "zero", fmt::format("{}--zero {}", alone ? "more ranks with " : "", zero), [&](Job& changed) {
        Layout& layout = changed.parallel.layout;
        layout.zero = zero;
        if (alone)
          layout = {.ranks = 4 * layout.ranks, .tp = layout.tp, .zero = zero, .pp = layout.pp};
      });
  remedies.consider("state", "--state 8bit",
                    [](Job& changed) { changed.model.storage.compact_state = true; });
  const auto quantize = [](Job& changed) {
    changed.model.storage.quantization = StorageFormat::kNf4;
  };
  remedies.consider("quantize", "--quantize nf4", quantize);
  if (job.model.lora.rank == 0) {
    const auto adapt = [](Job& changed) {
      changed.model.lora = {false, 16, 32, adaptable_modules(changed.model.architecture())};
    };
    remedies.consider("lora-rank", "--lora-rank 16", adapt);
    if (options.quantize.empty()) {
      remedies.consider("lora-rank", "--lora-rank 16 --quantize nf4", [&](Job& changed) {
        adapt(changed);
        quantize(changed);
      });
    }
  }
  if (job.parallel.is_pipelined()) remedies.add("in-flight-mb", "a smaller --in-flight-mb");
  remedies.add("seq-len", "a shorter --seq-len");

  const CostEstimate need = remedies.estimate();
  return fmt::format(
      "A rank is predicted to need {}:\n"
      "  weights          {}\n  gradients        {}\n  optimizer state  {}\n"
      "  activations      {}\n  in transit       {}\n"
      "Try {}; farspan plan lists the layouts that fit",
      show_bytes(need.peak_bytes()), show_bytes(need.weight_bytes),
      show_bytes(need.gradient_bytes + need.accumulator_bytes), show_bytes(need.optimizer_bytes),
      show_bytes(need.activation_bytes), show_bytes(need.transient_bytes),
      show_list(remedies.list(), "or"));
}

}  // namespace farspan
