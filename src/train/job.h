#pragma once

#include <array>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/format/manifest.h"
#include "comm/wires.h"
#include "data/dataset.h"
#include "models/interface/lora.h"
#include "models/source.h"
#include "optim/lr_schedule.h"
#include "optim/optimizer.h"
#include "parallel/sizes.h"
#include "parallel/token_slots.h"
#include "sites/split_placement.h"

// A training run, in typed specs. The command line resolves its options into these once, with every
// default filled in and every rule checked, and the engine only ever sees them as const.
namespace farspan {

struct ModelSpec {
  std::string name;  // as the user gave it
  ModelSource source;
  LoraConfig lora;
  at::ScalarType dtype = at::kFloat;  // of compute
  StorageSpec storage;

  const Architecture& architecture() const { return *source.architecture; }
  int64_t trained_parameters() const { return count_parameters(architecture(), lora); }
  int64_t quantized_parameters() const;
};

struct BatchSpec {
  int64_t size = 1;         // samples per step, over all ranks
  int64_t micro_batch = 1;  // the most samples that a replica runs at once
  int64_t seq_len = 1;
  bool shuffle = true;
  // If set, it replaces `micro_batch`, which then says how many samples of full length it holds.
  std::optional<TokenBudget> budget;
};

struct ParallelSpec {
  Layout layout;
  Placement placement;
  std::array<Wire, 3> wires{};  // by TensorKind, within this site
  WorkSizes sizes = work_sizes(false);
  int64_t prefetch_bytes = 0;
  std::optional<int64_t> in_flight_bytes;  // by default, a quarter of the rank's share of memory
  bool recompute = false;
  bool keep_inputs = false;  // see TensorParallelSpec
  bool overlap = true;

  Wire wire(TensorKind kind) const { return wires[static_cast<size_t>(kind)]; }
  bool is_pipelined() const { return placement.is_pipelined(); }
};

struct UpdateSpec {
  OptimizerSpec optimizer;
  LrSchedule schedule;  // a `decay_steps` of 0 stands for that of the run's first start
  double clip = 0;
  double norm_type = 2;
};

struct RunSpec {
  bool trains = true;  // otherwise the data is only evaluated
  uint64_t seed = 0;
  int64_t last_step = 0;
  fs::path out;
  bool evaluates = false;  // on held-out data, after the last step and every `eval_every`
  bool evaluates_first =
      false;  // and on starting: at step 0, or at a step that lost its evaluation
  int64_t eval_every = 0;
  bool keep_best = false;
  int64_t save_every = 0;
  double save_seconds = 0;  // between saves, or 0 if this site does not ask for them by time
  int64_t keep_checkpoints = 1;
  bool force_resume = false;
  bool adapter_only = false;
  bool traces = false;
  fs::path trace_file;  // at the site that writes it
};

using Settings = std::map<std::string, std::string>;

// The version of the rules by which files become samples and models. It is never compared, but a
// checkpoint without it may hold the hash of samples or of a model that were misread.
constexpr const char* kReadersSetting = "readers";

// In a checkpoint that survivors wrote, the metrics of its step. It is never compared.
constexpr const char* kMetricsSetting = "metrics";

// The one that runs, which `--engine auto` leaves open.
constexpr const char* kEngineSetting = "--engine";

// The adapter that a LoRA run started from, if any.
constexpr const char* kAdapterSetting = "the adapter of --model";

struct Job {
  ModelSpec model;
  BatchSpec batch;
  ParallelSpec parallel;
  UpdateSpec update;
  RunSpec run;
  std::optional<Dataset> data;  // only at the site with the first stage
  std::optional<Dataset> held_out;
  ImageLoader images;  // empty unless some of their samples have images
  // All that decides the result, as text by flag. Checkpoints store it, and a resumed run must
  // match.
  Settings settings;
  std::vector<std::string> warnings;
};

// The samples of the next step, by index, past which `progress` moves. A site without the data has
// none.
std::vector<int64_t> take_samples(const Job& job, Progress& progress);

// Divides a model's layers among stages; see place_stages(). `counts` is from --stage-layers.
Placement place_layers(const ModelFacts& model, const Layout& layout,
                       const std::vector<int64_t>& counts = {},
                       const std::optional<SiteSplit>& split = {});

// Throws InputError unless the model, divided as the job divides it, computes what it does whole.
void check_division(const Job& job);

}  // namespace farspan
