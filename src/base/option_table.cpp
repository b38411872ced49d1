#include <array>
#include <cmath>

#include "base/options.h"

namespace farspan {
namespace {

using enum Scope;

using O = Options;

constexpr const char* kTrain = "train";
constexpr const char* kTold = "train told";
constexpr const char* kBoth = "train cloud";  // each for its own site
constexpr const char* kCloud = "cloud";
constexpr const char* kData = "train eval";
constexpr const char* kRows = "train eval told";
constexpr const char* kRanks = "train eval cloud";
constexpr const char* kAll = "train eval cloud generate";
constexpr const char* kGenerate = "generate";

constexpr const char* kFiles = "Model and data";
constexpr const char* kLora = "LoRA";
constexpr const char* kText = "Text";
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
  {"model", &O::model, "MODEL", kFiles, kRank, kAll, "tiny, a Hugging Face folder, or a name on the hub"},
  {"data", &O::data, "FILE", kFiles, kRank, kData, "Files or folders of text, JSONL, CSV, Parquet or tokens"},
  {"fields", &O::fields, "FIELD=NAME,...", kFiles, kRank, kData, "The names that rows use, such as prompt=question,completion=answer"},
  {"out", &O::out, "DIR", kFiles, kRank, kBoth, "Where metrics, checkpoints and the model go"},
  {"eval-data", &O::eval_data, "FILE", kFiles, kRank, kTrain, "Held-out files, whose loss is measured at the end"},
  {"eval-every", &O::eval_every, "N", kFiles, kJob, kTold, "Also measure it every N steps", 1},

  {"lora-rank", &O::lora_rank, "N", kLora, kMathematics, kTold, "Freeze the model, and train adapters of this rank", 1, 4096},
  {"lora-alpha", &O::lora_alpha, "X", kLora, kMathematics, kTold, "Adapters are scaled by this over the rank (default: twice the rank)", 1e-9},
  {"lora-targets", &O::lora_targets, "A,B,...", kLora, kMathematics, kTold, "The linears to adapt, such as q_proj,v_proj (default: all in the layers)"},
  {"adapter-only", &O::adapter_only, "", kLora, kJob, kTrain, "Write the adapter, and no merged model"},

  {"prompt", &O::prompt, "TEXT", kText, kRank, kGenerate, "What to continue"},
  {"chat", &O::chat, "", kText, kRank, kGenerate, "Give the prompt as a user's turn, through the model's chat template"},
  {"max-tokens", &O::max_tokens, "N", kText, kRank, kGenerate, "The most tokens to add", 1, 1 << 20},
  {"temperature", &O::temperature, "X", kText, kRank, kGenerate, "0 takes the likeliest token each time; more draws at random"},
  {"top-p", &O::top_p, "X", kText, kRank, kGenerate, "Draw among the likeliest tokens that together have this probability", 0, 1},

  {"steps", &O::steps, "N", kSteps, kJob, kTold, "Train until this step", 1},
  {"epochs", &O::epochs, "N", kSteps, kJob, kTrain, "Or for this many passes over the data (default: 1)", 1, 1e6},
  {"batch", &O::batch, "ROWS", kSteps, kMathematics, kRows, "Rows a step, over all ranks", 1, kMostRows},
  {"seq-len", &O::seq_len, "N", kSteps, kMathematics, kRows, "Tokens a row (default: 512, or the model's limit if lower)", 1, kMostRows},
  {"no-shuffle", &O::no_shuffle, "", kSteps, kMathematics, kTrain, "Take the rows in the order of the files"},
  {"seed", &O::seed, "N", kSteps, kMathematics, "train eval generate told", "Of the row order, dropout, new weights and sampling", 0, 9e18},

  {"optimizer", &O::optimizer, "adamw|sgd", kOptimizer, kMathematics, kTold, "sgd has no momentum"},
  {"lr", &O::lr, "X", kOptimizer, kMathematics, kTold, "The highest learning rate"},
  {"lr-schedule", &O::lr_schedule, "cosine|linear|constant", kOptimizer, kMathematics, kTold, "How the rate falls after the warm-up"},
  {"warmup", &O::warmup, "N", kOptimizer, kMathematics, kTold, "Steps over which the rate rises"},
  {"decay-steps", &O::decay_steps, "N", kOptimizer, kMathematics, kTold, "The step at which the fall ends (default: the last step of the run's first start)", 1},
  {"lr-floor", &O::lr_floor, "X", kOptimizer, kMathematics, kTold, "The fraction of --lr at which it ends", 0, 1},
  {"weight-decay", &O::weight_decay, "X", kOptimizer, kMathematics, kTold, "Decoupled; spares one-dimensional tensors"},
  {"clip", &O::clip, "X", kOptimizer, kMathematics, kTold, "The limit on the gradient's global norm; 0 is none"},
  {"norm-type", &O::norm_type, "P", kOptimizer, kMathematics, kTold, "That norm: 2, inf, or any P of at least 1", 1, INFINITY},

  {"nproc", &O::nproc, "N", kLayout, kRank, kRanks, "Start this many ranks on this machine (default: 1)", 1, 1024},
  {"tp", &O::tp, "N", kLayout, kJob, kRanks, "Ranks that split every layer; replicas = ranks / tp / pp", 1, kMostRanks},
  {"pp", &O::pp, "N", kLayout, kJob, kRanks, "Pipeline stages at this site", 1, 1024},
  {"stage-layers", &O::stage_layers, "A,B,...", kLayout, kJob, kRanks, "Layers on each stage, then the first stage's last layers (default: balanced by cost)", 0, kMostRows},
  {"in-flight-mb", &O::in_flight_mb, "X", kLayout, kRank, kBoth, "Activations that a rank of a pipeline may keep (default: a quarter of its share of the memory)", 1e-6, 1e9},
  {"zero", &O::zero, "0..3", kLayout, kJob, kRanks, "Shard over replicas: 1 optimizer state, 2 gradients too, 3 weights too", 0, 3},
  {"shard-ranks", &O::shard_ranks, "N", kLayout, kJob, kRanks, "Shard within groups of N replicas, and replicate across the groups", 1, kMostRanks},
  {"shares", &O::shares, "A,B,...", kLayout, kJob, kRanks, "Each replica's share of a batch (default: equal)"},
  {"micro-batch", &O::micro_batch, "ROWS", kLayout, kJob, kRows, "The most rows that a replica runs at once (default: 2048 tokens' worth, or fewer to fill a pipeline)", 1, kMostRows},
  {"recompute", &O::recompute, "", kLayout, kJob, kBoth, "Recompute each block's activations in backward"},
  {"keep-inputs", &O::keep_inputs, "", kLayout, kJob, kBoth, "With --tp, keep gathered inputs for backward: more memory, fewer bytes"},

  {"wire", &O::wire, "exact|8bit", kLink, kJob, kRanks, "8bit: fp8 gradients, int8 weights and activations"},
  {"grad-wire", &O::grad_wire, kWires, kLink, kJob, kBoth, "Overrides --wire for gradients"},
  {"weight-wire", &O::weight_wire, kWires, kLink, kJob, kRanks, "Overrides --wire for gathered weights"},
  {"activation-wire", &O::activation_wire, kWires, kLink, kJob, kRanks, "Overrides --wire for activations and their gradients"},
  {"bucket-mb", &O::bucket_mb, "X", kLink, kJob, kRanks, "The fp32 size of a bucket", 1e-6, 1e6},
  {"prefetch-mb", &O::prefetch_mb, "X", kLink, kJob, kRanks, "With --zero 3, how far ahead weights are gathered; 0 is not at all", 0, 1e6},
  {"no-overlap", &O::no_overlap, "", kLink, kJob, kRanks, "With --tp, wait for each transfer before computing on"},

  {"cloud", &O::cloud, "HOST:PORT", kSites, kJob, kData, "Be the edge: keep the data and the ends of the model, and run the middle there"},
  {"listen", &O::listen, "HOST:PORT", kSites, kRank, kCloud, "Where to wait for the edge, such as 0.0.0.0:7070"},
  {"key", &O::key, "FILE", kSites, kRank, kRanks, "This site's file from farspan keygen"},
  {"edge-layers", &O::edge_layers, "FRONT,BACK", kSites, kMathematics, kRows, "How many of the first and last layers stay at the edge (default: 1,1)", 1, kMostRows},

  {"device", &O::device, "auto|cpu", kMachine, kRank, kAll, "Where to compute"},
  {"dtype", &O::dtype, "auto|fp32|bf16", kMachine, kJob, kAll, "Of compute; auto is fp32 on a CPU. Masters and sums are always fp32"},
  {"threads", &O::threads, "N", kMachine, kRank, kAll, "Compute threads a rank (default: its share of the cores)", 1, 4096},

  {"save-every", &O::save_every, "N", kSafety, kJob, kTold, "Steps between checkpoints; 0 saves only at the end and when stopped"},
  {"keep-checkpoints", &O::keep_checkpoints, "N", kSafety, kJob, kBoth, "How many of the newest to keep", 1},
  {"force-resume", &O::force_resume, "", kSafety, kJob, kTold, "Resume although the model, the data or the mathematics has changed"},
  {"restarts", &O::restarts, "N", kSafety, kRank, kBoth, "After a failure, start the ranks again up to N times", 0, 1e6},
  {"timeout", &O::timeout, "SECONDS", kSafety, kJob, kRanks, "End the job when it has not advanced for this long", 1, 1e6},
});
// clang-format on

}  // namespace

std::span<const Option> option_table() {
  return kTable;
}

}  // namespace farspan
