#include <array>
#include <cmath>

#include "base/options.h"

namespace farspan {
namespace {

using enum Scope;

using O = Options;

constexpr const char* kFiles = "Model and data";
constexpr const char* kLora = "LoRA";
constexpr const char* kText = "Text";
constexpr const char* kPlan = "The machines";
constexpr const char* kSteps = "Steps";
constexpr const char* kOptimizer = "Optimizer";
constexpr const char* kLayout = "Layout";
constexpr const char* kLink = "Transfers";
constexpr const char* kSites = "Edge and cloud";
constexpr const char* kMachine = "Machine";
constexpr const char* kSafety = "Checkpoints and failures";

constexpr const char* kWires = "exact|bf16|fp8|int8";
constexpr double kMostRanks = 1 << 20;
constexpr double kMostRows = 1 << 24;

// clang-format off
constexpr auto kTable = std::to_array<Option>({
  {"model", &O::model, "MODEL", kFiles, kRank, "train eval cloud generate plan", "tiny, a Hugging Face folder, or a name on the hub"},
  {"data", &O::data, "FILE", kFiles, kRank, "train eval", "Files or folders of text, JSONL, CSV, Parquet or tokens"},
  {"fields", &O::fields, "FIELD=NAME,...", kFiles, kRank, "train eval", "The names that rows use, such as prompt=question,completion=answer"},
  {"out", &O::out, "DIR", kFiles, kRank, "train cloud", "Where metrics, checkpoints and the model go"},
  {"eval-data", &O::eval_data, "FILE", kFiles, kRank, "train", "Held-out files, whose loss is measured at the end"},
  {"eval-every", &O::eval_every, "N", kFiles, kJob, "train told", "Also measure it every N steps", 1},

  {"lora-rank", &O::lora_rank, "N", kLora, kMathematics, "train told plan", "Freeze the model, and train adapters of this rank", 1, 4096},
  {"lora-alpha", &O::lora_alpha, "X", kLora, kMathematics, "train told", "Adapters are scaled by this over the rank (default: twice the rank)", 1e-9},
  {"lora-targets", &O::lora_targets, "A,B,...", kLora, kMathematics, "train told plan", "The linears to adapt, such as q_proj,v_proj (default: all in the layers)"},
  {"adapter-only", &O::adapter_only, "", kLora, kJob, "train", "Write the adapter, and no merged model"},

  {"prompt", &O::prompt, "TEXT", kText, kRank, "generate", "What to continue"},
  {"chat", &O::chat, "", kText, kRank, "generate", "Give the prompt as a user's turn, through the model's chat template"},
  {"max-tokens", &O::max_tokens, "N", kText, kRank, "generate", "The most tokens to add", 1, 1 << 20},
  {"temperature", &O::temperature, "X", kText, kRank, "generate", "0 takes the likeliest token each time; more draws at random"},
  {"top-p", &O::top_p, "X", kText, kRank, "generate", "Draw among the likeliest tokens that together have this probability", 0, 1},

  {"steps", &O::steps, "N", kSteps, kJob, "train told", "Train until this step", 1},
  {"epochs", &O::epochs, "N", kSteps, kJob, "train", "Or for this many passes over the data (default: 1)", 1, 1e6},
  {"batch", &O::batch, "ROWS", kSteps, kMathematics, "train eval told plan", "Rows a step, over all ranks", 1, kMostRows},
  {"seq-len", &O::seq_len, "N", kSteps, kMathematics, "train eval told plan", "Tokens a row (default: 512, or the model's limit if lower)", 1, kMostRows},
  {"no-shuffle", &O::no_shuffle, "", kSteps, kMathematics, "train", "Take the rows in the order of the files"},
  {"seed", &O::seed, "N", kSteps, kMathematics, "train eval generate told", "Of the row order, dropout, new weights and sampling", 0, 9e18},

  {"optimizer", &O::optimizer, "adamw|sgd", kOptimizer, kMathematics, "train told plan", "sgd has no momentum"},
  {"lr", &O::lr, "X", kOptimizer, kMathematics, "train told", "The highest learning rate"},
  {"lr-schedule", &O::lr_schedule, "cosine|linear|constant", kOptimizer, kMathematics, "train told", "How the rate falls after the warm-up"},
  {"warmup", &O::warmup, "N", kOptimizer, kMathematics, "train told", "Steps over which the rate rises"},
  {"decay-steps", &O::decay_steps, "N", kOptimizer, kMathematics, "train told", "The step at which the fall ends (default: the last step of the run's first start)", 1},
  {"lr-floor", &O::lr_floor, "X", kOptimizer, kMathematics, "train told", "The fraction of --lr at which it ends", 0, 1},
  {"weight-decay", &O::weight_decay, "X", kOptimizer, kMathematics, "train told", "Decoupled; spares one-dimensional tensors"},
  {"clip", &O::clip, "X", kOptimizer, kMathematics, "train told", "The limit on the gradient's global norm; 0 is none"},
  {"norm-type", &O::norm_type, "P", kOptimizer, kMathematics, "train told", "That norm: 2, inf, or any P of at least 1", 1, INFINITY},

  {"nproc", &O::nproc, "N", kLayout, kRank, "train eval cloud", "Start this many ranks on this machine (default: 1)", 1, 1024},
  {"tp", &O::tp, "N", kLayout, kJob, "train eval cloud", "Ranks that split every layer; replicas = ranks / tp / pp", 1, kMostRanks},
  {"pp", &O::pp, "N", kLayout, kJob, "train eval cloud", "Pipeline stages at this site", 1, 1024},
  {"stage-layers", &O::stage_layers, "A,B,...", kLayout, kJob, "train eval cloud", "Layers on each stage, then the first stage's last layers (default: balanced by cost)", 0, kMostRows},
  {"in-flight-mb", &O::in_flight_mb, "X", kLayout, kRank, "train cloud", "Activations that a rank of a pipeline may keep (default: a quarter of its share of the memory)", 1e-6, 1e9},
  {"zero", &O::zero, "0..3", kLayout, kJob, "train eval cloud", "Shard over replicas: 1 optimizer state, 2 gradients too, 3 weights too", 0, 3},
  {"shard-ranks", &O::shard_ranks, "N", kLayout, kJob, "train eval cloud", "Shard within groups of N replicas, and replicate across the groups", 1, kMostRanks},
  {"shares", &O::shares, "A,B,...", kLayout, kJob, "train eval cloud", "Each replica's share of a batch (default: equal)"},
  {"micro-batch", &O::micro_batch, "ROWS", kLayout, kJob, "train eval told plan", "The most rows that a replica runs at once (default: 2048 tokens' worth, or fewer to fill a pipeline)", 1, kMostRows},
  {"recompute", &O::recompute, "", kLayout, kJob, "train cloud", "Recompute each block's activations in backward"},
  {"keep-inputs", &O::keep_inputs, "", kLayout, kJob, "train cloud", "With --tp, keep gathered inputs for backward: more memory, fewer bytes"},

  {"wire", &O::wire, "exact|8bit", kLink, kJob, "train eval cloud plan", "8bit: fp8 gradients, int8 weights and activations"},
  {"grad-wire", &O::grad_wire, "exact|bf16|fp8|int8|int4", kLink, kJob, "train cloud plan", "Overrides --wire for gradients"},
  {"weight-wire", &O::weight_wire, kWires, kLink, kJob, "train eval cloud", "Overrides --wire for gathered weights"},
  {"activation-wire", &O::activation_wire, kWires, kLink, kJob, "train eval cloud", "Overrides --wire for activations and their gradients"},
  {"bucket-mb", &O::bucket_mb, "X", kLink, kJob, "train eval cloud", "The fp32 size of a bucket", 1e-6, 1e6},
  {"prefetch-mb", &O::prefetch_mb, "X", kLink, kJob, "train eval cloud", "With --zero 3, how far ahead weights are gathered; 0 is not at all", 0, 1e6},
  {"no-overlap", &O::no_overlap, "", kLink, kJob, "train eval cloud", "With --tp, wait for each transfer before computing on"},

  {"cloud", &O::cloud, "HOST:PORT", kSites, kJob, "train eval", "Be the edge: keep the data and the ends of the model, and run the middle there"},
  {"listen", &O::listen, "HOST:PORT", kSites, kRank, "cloud", "Where to wait for the edge, such as 0.0.0.0:7070"},
  {"key", &O::key, "FILE", kSites, kRank, "train eval cloud", "This site's file from farspan keygen"},
  {"edge-layers", &O::edge_layers, "FRONT,BACK", kSites, kMathematics, "train eval told", "How many of the first and last layers stay at the edge (default: 1,1)", 1, kMostRows},

  {"device", &O::device, "auto|cpu|cuda", kMachine, kRank, "train eval cloud generate plan", "Where to compute; auto is cuda if there is a card"},
  {"dtype", &O::dtype, "auto|fp32|bf16", kMachine, kJob, "train eval cloud generate plan", "Of compute; auto is fp32 on a CPU and bf16 on a card. Masters and sums are always fp32"},
  {"threads", &O::threads, "N", kMachine, kRank, "train eval cloud generate plan", "Compute threads a rank (default: its share of the cores)", 1, 4096},

  {"save-every", &O::save_every, "N", kSafety, kJob, "train told", "Steps between checkpoints; 0 saves only at the end and when stopped"},
  {"keep-checkpoints", &O::keep_checkpoints, "N", kSafety, kJob, "train cloud", "How many of the newest to keep", 1},
  {"force-resume", &O::force_resume, "", kSafety, kJob, "train told", "Resume although the model, the data or the mathematics has changed"},
  {"restarts", &O::restarts, "N", kSafety, kRank, "train cloud", "After a failure, start the ranks again up to N times", 0, 1e6},
  {"timeout", &O::timeout, "SECONDS", kSafety, kJob, "train eval cloud", "End the job when it has not advanced for this long", 1, 1e6},
  {"trace", &O::trace, "FILE", kMachine, kJob, "train", "Write a Perfetto trace of compute, codecs and transfers on all ranks and sites"},

  {"ranks", &O::ranks, "N", kPlan, kRank, "plan", "Cards or CPU processes in all (default: those that a launcher has started)", 1, kMostRanks},
  {"ranks-per-host", &O::ranks_per_host, "N", kPlan, kRank, "plan", "How many share a host and its link (default: 1, or as started)", 1, 1024},
  {"memory-gb", &O::memory_gb, "X", kPlan, kRank, "plan", "For one rank's tensors (default: its share of this machine's)", 1e-6},
  {"gflops", &O::gflops, "X", kPlan, kRank, "plan", "One rank's rate in large matrix products (default: measured here)", 1e-3},
  {"link-mbit", &O::link_mbit, "X", kPlan, kRank, "plan", "A host's link, each way (default: measured between the started ranks)", 1e-3},
  {"latency-ms", &O::latency_ms, "X", kPlan, kRank, "plan", "A round trip on that link"},
  {"host-mbit", &O::host_mbit, "X", kPlan, kRank, "plan", "Between the ranks of a host (default: 20000, or 200000 for cards)", 1e-3},
});
// clang-format on

}  // namespace

std::span<const Option> option_table() {
  return kTable;
}

}  // namespace farspan
