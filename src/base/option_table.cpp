#include <array>
#include <cmath>

#include "base/options.h"

namespace farspan {
namespace {

using enum Scope;
using O = Options;

constexpr const char* kFiles = "Model and data";
constexpr const char* kSteps = "Steps";
constexpr const char* kOptimizer = "Optimizer";
constexpr const char* kLayout = "Layout";
constexpr const char* kLink = "Transfers";
constexpr const char* kMachine = "Machine";
constexpr const char* kSafety = "Checkpoints and failures";

constexpr const char* kWires = "exact|bf16|fp8|int8";
constexpr double kMostRanks = 1 << 20;
constexpr double kMostRows = 1 << 24;

// clang-format off
constexpr auto kTable = std::to_array<Option>({
  {"model", &O::model, "MODEL", kFiles, kRank, "tiny, a Hugging Face folder, or a name on the hub"},
  {"data", &O::data, "FILE", kFiles, kRank, "Text files, or JSONL rows of input_ids and optional labels"},
  {"out", &O::out, "DIR", kFiles, kRank, "Where metrics, checkpoints and the model go"},
  {"eval-data", &O::eval_data, "FILE", kFiles, kRank, "Held-out files, whose loss is measured at the end"},
  {"eval-every", &O::eval_every, "N", kFiles, kJob, "Also measure it every N steps", 1},

  {"steps", &O::steps, "N", kSteps, kJob, "Train until this step", 1},
  {"epochs", &O::epochs, "N", kSteps, kJob, "Or for this many passes over the data (default: 1)", 1, 1e6},
  {"batch", &O::batch, "ROWS", kSteps, kMathematics, "Rows a step, over all ranks", 1, kMostRows},
  {"seq-len", &O::seq_len, "N", kSteps, kMathematics, "Tokens a row (default: 512, or the model's limit if lower)", 1, kMostRows},
  {"no-shuffle", &O::no_shuffle, "", kSteps, kMathematics, "Take the rows in the order of the files"},
  {"seed", &O::seed, "N", kSteps, kMathematics, "Of the row order, dropout and new weights", 0, 9e18},

  {"optimizer", &O::optimizer, "adamw|sgd", kOptimizer, kMathematics, "sgd has no momentum"},
  {"lr", &O::lr, "X", kOptimizer, kMathematics, "The highest learning rate"},
  {"lr-schedule", &O::lr_schedule, "cosine|linear|constant", kOptimizer, kMathematics, "How the rate falls after the warm-up"},
  {"warmup", &O::warmup, "N", kOptimizer, kMathematics, "Steps over which the rate rises"},
  {"decay-steps", &O::decay_steps, "N", kOptimizer, kMathematics, "The step at which the fall ends (default: the last step of the run's first start)", 1},
  {"lr-floor", &O::lr_floor, "X", kOptimizer, kMathematics, "The fraction of --lr at which it ends", 0, 1},
  {"weight-decay", &O::weight_decay, "X", kOptimizer, kMathematics, "Decoupled; spares one-dimensional tensors"},
  {"clip", &O::clip, "X", kOptimizer, kMathematics, "The limit on the gradient's global norm; 0 is none"},
  {"norm-type", &O::norm_type, "P", kOptimizer, kMathematics, "That norm: 2, inf, or any P of at least 1", 1, INFINITY},

  {"nproc", &O::nproc, "N", kLayout, kRank, "Start this many ranks on this machine (default: 1)", 1, 1024},
  {"tp", &O::tp, "N", kLayout, kJob, "Ranks that split every layer; replicas = ranks / tp", 1, kMostRanks},
  {"zero", &O::zero, "0..3", kLayout, kJob, "Shard over replicas: 1 optimizer state, 2 gradients too, 3 weights too", 0, 3},
  {"shard-ranks", &O::shard_ranks, "N", kLayout, kJob, "Shard within groups of N replicas, and replicate across the groups", 1, kMostRanks},
  {"shares", &O::shares, "A,B,...", kLayout, kJob, "Each replica's share of a batch (default: equal)"},
  {"micro-batch", &O::micro_batch, "ROWS", kLayout, kJob, "The most rows that a replica runs at once (default: 2048 tokens' worth)", 1, kMostRows},
  {"recompute", &O::recompute, "", kLayout, kJob, "Recompute each block's activations in backward"},
  {"keep-inputs", &O::keep_inputs, "", kLayout, kJob, "With --tp, keep gathered inputs for backward: more memory, fewer bytes"},

  {"wire", &O::wire, "exact|8bit", kLink, kJob, "8bit: fp8 gradients, int8 weights and activations"},
  {"grad-wire", &O::grad_wire, kWires, kLink, kJob, "Overrides --wire for gradients"},
  {"weight-wire", &O::weight_wire, kWires, kLink, kJob, "Overrides --wire for gathered weights"},
  {"activation-wire", &O::activation_wire, kWires, kLink, kJob, "Overrides --wire for activations and their gradients"},
  {"bucket-mb", &O::bucket_mb, "X", kLink, kJob, "The fp32 size of a bucket", 1e-6, 1e6},
  {"prefetch-mb", &O::prefetch_mb, "X", kLink, kJob, "With --zero 3, how far ahead weights are gathered; 0 is not at all", 0, 1e6},
  {"no-overlap", &O::no_overlap, "", kLink, kJob, "With --tp, wait for each transfer before computing on"},

  {"device", &O::device, "auto|cpu", kMachine, kRank, "Where to compute"},
  {"dtype", &O::dtype, "auto|fp32|bf16", kMachine, kJob, "Of compute; auto is fp32 on a CPU. Masters and sums are always fp32"},
  {"threads", &O::threads, "N", kMachine, kRank, "Compute threads a rank (default: its share of the cores)", 1, 4096},

  {"save-every", &O::save_every, "N", kSafety, kJob, "Steps between checkpoints; 0 saves only at the end and when stopped"},
  {"keep-checkpoints", &O::keep_checkpoints, "N", kSafety, kJob, "How many of the newest to keep", 1},
  {"force-resume", &O::force_resume, "", kSafety, kJob, "Resume although the model, the data or the mathematics has changed"},
  {"restarts", &O::restarts, "N", kSafety, kRank, "After a failure, start the ranks again up to N times", 0, 1e6},
  {"timeout", &O::timeout, "SECONDS", kSafety, kJob, "End the job when it has not advanced for this long", 1, 1e6},
});
// clang-format on

}  // namespace

std::span<const Option> option_table() {
  return kTable;
}

}  // namespace farspan
