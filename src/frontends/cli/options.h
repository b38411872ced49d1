#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

namespace farspan {

enum class Command : uint8_t {
  kNone,
  kTrain,
  kCloud,
  kCoordinator,
  kEval,
  kGenerate,
  kInspect,
  kAudit,
  kPlan,
  kExport,
  kReport,
  kKeygen,
  kDoctor
};
std::string_view command_name(Command command);

struct Shares {
  bool is_auto = false;
  std::vector<double> values;
};

// Every setting of every command, as the user gave it. option_table.cpp has each one's flag, help
// and limits. Where 0, -1 or "" is not a valid value, it means that the setting was not given. Only
// the command line reads these; resolve_job() turns them into the engine's typed specs.
struct Options {
  // The first five are not settings.
  Command command = Command::kTrain;
  bool on_gpus = false;             // every rank of the site has a GPU of its own
  int64_t micro_batch_tokens = 0;   // stands in for a `micro_batch` that was not given
  std::vector<double> rank_speeds;  // measured, for --shares auto
  std::set<std::string> given;      // the names of the options that have been set

  std::string model;
  std::string revision;
  std::string engine = "auto";
  std::string chat_template;
  std::string image_options;
  std::vector<std::string> data;
  std::string split;
  std::string fields;
  bool append_eos = false;
  int64_t samples = 3;
  std::string out;
  std::vector<std::string> eval_data;
  std::string eval_split;
  double eval_fraction = 0;
  int64_t eval_every = 0;
  bool keep_best = false;

  int64_t lora_rank = 0;
  double lora_alpha = 0;
  std::string lora_targets;
  double lora_dropout = -1;
  bool adapter_only = false;
  std::string freeze;
  std::string quantize;

  std::string prompt;
  std::vector<std::string> image;
  bool chat = false;
  std::string system;
  int64_t max_tokens = 64;
  double temperature = 0;
  double top_p = 1;

  int64_t steps = 0;
  int64_t epochs = 0;
  int64_t batch = 8;
  int64_t seq_len = 0;
  bool no_shuffle = false;
  int64_t seed = 0;

  std::string optimizer = "adamw";
  double lr = 1e-4;
  std::string lr_schedule = "cosine";
  double warmup = 0;
  int64_t decay_steps = 0;
  double lr_floor = 0.1;
  std::vector<double> adam_betas = {0.9, 0.999};
  double adam_eps = 1e-8;
  double weight_decay = 0;
  double clip = 1;
  double norm_type = 2;
  std::string state;

  int64_t nproc = 0;
  int64_t tp = 1;
  int64_t pp = 1;
  std::vector<int64_t> stage_layers;
  double in_flight_mb = 0;
  int64_t zero = 0;
  int64_t shard_ranks = 0;
  Shares shares;
  int64_t micro_batch = 0;
  bool recompute = false;
  bool keep_inputs = false;
  bool no_keep_inputs = false;

  std::string wire = "exact";
  std::string grad_wire;
  std::string weight_wire;
  std::string activation_wire;
  double bucket_mb = 0;
  double prefetch_mb = 16;
  bool no_overlap = false;

  std::string cloud;
  std::string listen;
  std::string key;
  std::vector<int64_t> edge_layers;
  bool mirror_cloud = false;
  bool no_mirror_cloud = false;
  std::string proxy;

  std::string join;
  int64_t sites = 0;
  int64_t min_sites = 0;
  int64_t sync_every = 0;
  double outer_lr = 1;
  double outer_momentum = 0.5;

  std::string device = "auto";
  std::string dtype = "auto";
  int64_t threads = 0;

  int64_t save_every = 1000;
  double save_minutes = 10;
  int64_t keep_checkpoints = 2;
  bool force_resume = false;
  int64_t restarts = 0;
  double timeout = 300;
  std::string trace;

  int64_t ranks = 0;
  int64_t ranks_per_host = 0;
  std::vector<double> memory_gb;
  std::vector<double> gflops;
  double cloud_memory_gb = 0;
  double cloud_gflops = 0;
  double link_mbit = 0;
  double latency_ms = 0;
  double host_mbit = 0;
};

// Who must agree on a setting.
enum class Scope : uint8_t {
  kRank,         // nobody; files are compared by their content instead
  kJob,          // the ranks of a job
  kMathematics,  // those, and a run that resumes it
};

// A set of commands, with one bit for each.
using CommandSet = uint16_t;
constexpr CommandSet bit_of(Command command) {
  return 1U << static_cast<unsigned>(command);
}
// In a CommandSet: an edge sends the option to its cloud. If the cloud takes it as a flag too, the
// cloud's own value counts.
constexpr CommandSet kSentToCloud = 1U << 15U;
// Likewise, for an option that a cloud of the first release would refuse. It is left out at its
// default, which therefore can never change.
constexpr CommandSet kSentIfChanged = 1U << 14U;
// A coordinator sets the option for all its sites.
constexpr CommandSet kSentToSites = 1U << 13U;

struct Option {
  using Field =
      std::variant<bool Options::*, int64_t Options::*, double Options::*, std::string Options::*,
                   std::vector<std::string> Options::*, std::vector<double> Options::*,
                   std::vector<int64_t> Options::*, Shares Options::*>;

  const char* name;  // the flag without its dashes, and the key in a config file
  Field field;
  const char* value;  // how help shows it; "a|b" lists the only choices of a string
  const char* section;
  Scope scope;
  CommandSet commands;
  const char* help;
  double least = 0;
  double most = 1e15;

  bool is_for(Command command) const { return (commands & bit_of(command)) != 0; }
  bool is_sent_to_cloud() const { return (commands & (kSentToCloud | kSentIfChanged)) != 0; }
  bool is_sent_to_sites() const { return (commands & kSentToSites) != 0; }
  bool is_switch() const { return std::holds_alternative<bool Options::*>(field); }
  bool takes_files() const {
    return std::holds_alternative<std::vector<std::string> Options::*>(field);
  }

  // Throws InputError for a value that is not allowed. `where` is the flag, or the file and key.
  void set(Options& options, const std::vector<std::string>& words, const std::string& where) const;
  // The value as a config file has it, or "" if it was not given. Checkpoints and the handshake
  // between sites hold this text, so it must not change.
  std::string show(const Options& options) const;
  // The same as one word that set() takes, which is how sites send it.
  std::string word(const Options& options) const;
};

std::span<const Option> option_table();
// Null if there is no such option.
const Option* find_option(std::string_view name);

// A config file with every setting of the command that has a value.
std::string show_options(const Options& options);

// The settings of at least that scope, by flag.
std::map<std::string, std::string> settings_of(const Options& options, Scope scope);

}  // namespace farspan
