#include <array>
#include <cmath>

#include "frontends/cli/options.h"

namespace farspan {
namespace {

using enum Scope;

using O = Options;

constexpr CommandSet kTrain = bit_of(Command::kTrain);
constexpr CommandSet kEval = bit_of(Command::kEval);
constexpr CommandSet kCloud = bit_of(Command::kCloud);
constexpr CommandSet kGenerate = bit_of(Command::kGenerate);
constexpr CommandSet kInspect = bit_of(Command::kInspect);
constexpr CommandSet kAudit = bit_of(Command::kAudit);
constexpr CommandSet kCoordinator = bit_of(Command::kCoordinator);
constexpr CommandSet kShared = kCoordinator | kSentToSites;
constexpr CommandSet kPlan = bit_of(Command::kPlan);

constexpr const char* kFiles = "Model and data";
constexpr const char* kHeldOut = "Held-out loss";
constexpr const char* kLora = "LoRA and frozen weights";
constexpr const char* kText = "Generation";
constexpr const char* kMachines = "Machines to plan for";
constexpr const char* kSteps = "Steps and batches";
constexpr const char* kOptimizer = "Optimizer";
constexpr const char* kLayout = "Parallelism";
constexpr const char* kLink = "Communication";
constexpr const char* kSites = "Edge and cloud";
constexpr const char* kStar = "Many sites";
constexpr const char* kMachine = "Machine";
constexpr const char* kSafety = "Checkpoints and failures";

constexpr const char* kWires = "exact|bf16|fp8|int8|int4";
constexpr double kMostRanks = 1 << 20;
constexpr double kMostSamples = 1 << 24;

// clang-format off
constexpr auto kTable = std::to_array<Option>({
  {"model", &O::model, "MODEL", kFiles, kRank, kTrain | kEval | kCloud | kGenerate | kInspect | kPlan | kCoordinator | kAudit, "tiny, a Hugging Face folder, a name on the hub, a peft adapter, or a checkpoint"},
  {"revision", &O::revision, "REV", kFiles, kRank, kTrain | kEval | kCloud | kGenerate | kInspect | kPlan | kCoordinator | kAudit, "The branch, tag or commit of a model on the hub (default: main)"},
  {"engine", &O::engine, "auto|native|transformers", kFiles, kRank, kTrain | kEval | kCloud | kGenerate | kPlan | kCoordinator | kAudit, "Whose code computes the model; auto is native where that supports it"},
  {"chat-template", &O::chat_template, "FILE|MODEL", kFiles, kRank, kTrain | kEval | kGenerate | kInspect | kCoordinator | kAudit, "Give the model this Jinja chat template, or another model's, with the tokens that it needs"},
  {"image-options", &O::image_options, "JSON", kFiles, kRank, kTrain | kEval | kGenerate | kInspect, "Change settings of the model's image processor, such as {\"max_pixels\": 200704}"},
  {"data", &O::data, "FILE", kFiles, kRank, kTrain | kEval | kInspect | kAudit, "Files or folders of text, JSONL, CSV, Parquet, Arrow or tokens, or OWNER/NAME[:CONFIG] on the hub"},
  {"split", &O::split, "NAME", kFiles, kRank, kTrain | kEval | kInspect | kAudit, "The split to take from a folder or a hub data set (default: train, or all of a plain folder)"},
  {"fields", &O::fields, "FIELD=NAME,...", kFiles, kRank, kTrain | kEval | kInspect | kAudit, "Which fields of the data to use, such as prompt=question,completion=answer"},
  {"append-eos", &O::append_eos, "", kFiles, kRank, kTrain | kEval | kInspect | kAudit, "End each row of text, and each text file, with the end-of-text token"},
  {"samples", &O::samples, "N", kFiles, kRank, kInspect | kAudit, "How many of the first samples to print, or to attack"},
  {"out", &O::out, "DIR", kFiles, kRank, kTrain | kCloud | kCoordinator, "Where metrics, checkpoints and the model go"},

  {"eval-data", &O::eval_data, "FILE", kHeldOut, kRank, kTrain, "Held-out data, whose loss is measured before the first step and after the last"},
  {"eval-split", &O::eval_split, "NAME", kHeldOut, kRank, kTrain, "The held-out split of --eval-data, or without that flag, of --data"},
  {"eval-fraction", &O::eval_fraction, "X", kHeldOut, kMathematics, kTrain, "Instead of --eval-data, hold out this fraction of the samples of --data", 1e-9, 1},
  {"eval-every", &O::eval_every, "N", kHeldOut, kJob, kTrain | kSentToCloud, "Also measure the held-out loss every N steps", 1},
  {"keep-best", &O::keep_best, "", kHeldOut, kJob, kTrain | kSentIfChanged, "Also keep the model with the lowest held-out loss, in the folder best; needs --eval-every"},

  {"lora-rank", &O::lora_rank, "N", kLora, kMathematics, kTrain | kSentToCloud | kPlan | kShared, "Freeze the model, and train LoRA adapters of this rank", 1, 4096},
  {"lora-alpha", &O::lora_alpha, "X", kLora, kMathematics, kTrain | kSentToCloud | kShared, "Adapters are scaled by alpha / rank (default: twice the rank, or that of an adapter given as --model)", 1e-9},
  {"lora-targets", &O::lora_targets, "A,B,...", kLora, kMathematics, kTrain | kSentToCloud | kPlan | kShared, "The linear layers to adapt, such as q_proj,v_proj; if you also name embed_tokens or lm_head, it is trained in full (default: all-linear)"},
  {"lora-dropout", &O::lora_dropout, "X", kLora, kMathematics, kTrain | kSentIfChanged | kShared, "The dropout on each adapter's input (default: 0, or that of an adapter given as --model)", 0, 1},
  {"adapter-only", &O::adapter_only, "", kLora, kJob, kTrain | kCoordinator, "Write only the adapter, and no merged model"},
  {"freeze", &O::freeze, "NAME,...", kLora, kMathematics, kTrain | kSentIfChanged | kPlan | kShared, "Neither train nor adapt the weights with one of these parts in their names, such as embed_tokens,layers.0-5"},
  {"quantize", &O::quantize, "int8|nf4", kLora, kMathematics, kTrain | kEval | kSentIfChanged | kPlan, "Hold the layers' frozen matrices in 8.5 or 4.5 bits per value, and decode each layer as it runs; nf4 with --lora-rank is QLoRA"},

  {"prompt", &O::prompt, "TEXT", kText, kRank, kGenerate, "The text to continue"},
  {"image", &O::image, "FILE", kText, kRank, kGenerate, "Images that go before the first prompt, for a vision-language model; it implies --chat"},
  {"chat", &O::chat, "", kText, kRank, kGenerate, "Give the prompt as a user's turn, through the model's chat template; with no --prompt, read one turn per line of standard input"},
  {"system", &O::system, "TEXT", kText, kRank, kGenerate, "The system prompt of a chat"},
  {"max-tokens", &O::max_tokens, "N", kText, kRank, kGenerate | kAudit, "The maximum number of new tokens; in an audit, how many of each sample's first tokens to attack", 1, 1 << 20},
  {"temperature", &O::temperature, "X", kText, kRank, kGenerate, "The sampling temperature; 0 is greedy decoding"},
  {"top-p", &O::top_p, "X", kText, kRank, kGenerate, "Nucleus sampling: draw from the likeliest tokens that together have this probability", 0, 1},

  {"steps", &O::steps, "N", kSteps, kJob, kTrain | kSentToCloud | kShared, "Train until this step", 1},
  {"epochs", &O::epochs, "N", kSteps, kJob, kTrain, "Instead of --steps, train for this many passes over the data (default: 1)", 1, 1e6},
  {"batch", &O::batch, "N", kSteps, kMathematics, kTrain | kEval | kSentToCloud | kPlan, "The global batch size: samples per step, over all ranks", 1, kMostSamples},
  {"seq-len", &O::seq_len, "N", kSteps, kMathematics, kTrain | kEval | kSentToCloud | kInspect | kPlan | kAudit, "The maximum tokens per sample (default: 512, or the model's limit if that is lower)", 1, kMostSamples},
  {"no-shuffle", &O::no_shuffle, "", kSteps, kMathematics, kTrain, "Take the samples in the order of the files"},
  {"seed", &O::seed, "N", kSteps, kMathematics, kTrain | kEval | kGenerate | kSentToCloud | kShared | kAudit, "Seeds the order of samples, dropout, new weights and sampling", 0, 9e18},

  {"optimizer", &O::optimizer, "adamw|sgd", kOptimizer, kMathematics, kTrain | kSentToCloud | kPlan | kShared, "The optimizer; sgd has no momentum"},
  {"lr", &O::lr, "X", kOptimizer, kMathematics, kTrain | kSentToCloud | kShared, "The peak learning rate"},
  {"lr-schedule", &O::lr_schedule, "cosine|linear|constant", kOptimizer, kMathematics, kTrain | kSentToCloud | kShared, "How the learning rate decays after the warm-up"},
  {"warmup", &O::warmup, "N", kOptimizer, kMathematics, kTrain | kSentToCloud | kShared, "Steps over which the learning rate rises to --lr, or below 1, their fraction of --decay-steps"},
  {"decay-steps", &O::decay_steps, "N", kOptimizer, kMathematics, kTrain | kSentToCloud | kShared, "The step after which the learning rate is at its floor (default: the last step, as given when the run first started)", 1},
  {"lr-floor", &O::lr_floor, "X", kOptimizer, kMathematics, kTrain | kSentToCloud | kShared, "The final learning rate, as a fraction of --lr", 0, 1},
  {"adam-betas", &O::adam_betas, "A,B", kOptimizer, kMathematics, kTrain | kSentIfChanged | kShared, "AdamW's decay rates for its first and second moments (default: 0.9,0.999)", 0, 1},
  {"adam-eps", &O::adam_eps, "X", kOptimizer, kMathematics, kTrain | kSentIfChanged | kShared, "AdamW's epsilon", 1e-30, 1},
  {"weight-decay", &O::weight_decay, "X", kOptimizer, kMathematics, kTrain | kSentToCloud | kShared, "Decoupled weight decay; it skips biases and norm weights"},
  {"clip", &O::clip, "X", kOptimizer, kMathematics, kTrain | kSentToCloud | kShared, "Clip the global gradient norm to this; 0 turns clipping off"},
  {"norm-type", &O::norm_type, "P", kOptimizer, kMathematics, kTrain | kSentToCloud | kShared, "The norm that --clip uses: 2, inf, or any P of at least 1", 1, INFINITY},
  {"state", &O::state, "exact|8bit", kOptimizer, kJob, kTrain | kCloud | kSentIfChanged | kPlan, "How master weights, gradients and optimizer state are stored; with --dtype bf16, 8bit takes about 6 bytes per parameter in place of 18 (default: exact, or at a cloud, the edge's)"},

  {"nproc", &O::nproc, "N", kLayout, kRank, kTrain | kEval | kCloud, "Start this many ranks on this machine (default: 1)", 1, 1024},
  {"tp", &O::tp, "N", kLayout, kJob, kTrain | kEval | kCloud, "The tensor-parallel size, with sequence parallelism; replicas = ranks / tp / pp", 1, kMostRanks},
  {"pp", &O::pp, "N", kLayout, kJob, kTrain | kEval | kCloud, "The pipeline-parallel size at this site; the schedule is 1F1B", 1, 1024},
  {"stage-layers", &O::stage_layers, "A,B,...", kLayout, kJob, kTrain | kEval | kCloud, "The number of layers on each stage, then of the final layers that run on the first stage (default: balanced by cost)", 0, kMostSamples},
  {"in-flight-mb", &O::in_flight_mb, "X", kLayout, kRank, kTrain | kCloud, "The activation memory that a pipeline rank may keep, which limits the micro-batches in flight (default: a quarter of its share of the memory)", 1e-6, 1e9},
  {"zero", &O::zero, "0..3", kLayout, kJob, kTrain | kEval | kCloud, "The ZeRO level: 0 is DDP, 1 shards optimizer state, 2 also gradients, 3 also weights, as FSDP does", 0, 3},
  {"shard-ranks", &O::shard_ranks, "N", kLayout, kJob, kTrain | kEval | kCloud, "HSDP: shard within groups of N replicas, and replicate across the groups", 1, kMostRanks},
  {"shares", &O::shares, "A,B,...|auto", kLayout, kJob, kTrain | kEval | kCloud, "Each replica's relative share of a batch, for unequal machines; auto measures each rank's speed, and divides a pipeline's layers by that too (default: equal)"},
  {"micro-batch", &O::micro_batch, "N", kLayout, kJob, kTrain | kEval | kSentToCloud | kPlan, "The maximum samples per forward pass of a replica; gradients accumulate over the rest (default: as many as have 2048 tokens, or for the native engine on GPUs, up to 16384 as memory allows; in a pipeline, few enough to fill it)", 1, kMostSamples},
  {"recompute", &O::recompute, "", kLayout, kJob, kTrain | kCloud, "Activation checkpointing: recompute each layer in backward"},
  {"keep-inputs", &O::keep_inputs, "", kLayout, kJob, kTrain | kCloud, "With --tp, keep all-gathered inputs for backward: more memory, less traffic; the default if the group spans hosts"},
  {"no-keep-inputs", &O::no_keep_inputs, "", kLayout, kJob, kTrain | kCloud, "Gather them again in backward, also between hosts"},

  {"wire", &O::wire, "exact|8bit", kLink, kJob, kTrain | kEval | kCloud | kPlan | kCoordinator | kAudit, "The precision of transfers; 8bit quantizes gradients to fp8, and weights and activations to int8"},
  {"grad-wire", &O::grad_wire, kWires, kLink, kJob, kTrain | kCloud | kPlan | kCoordinator, "Overrides --wire for gradients; at a coordinator, it is for those between the sites"},
  {"weight-wire", &O::weight_wire, kWires, kLink, kJob, kTrain | kEval | kCloud | kPlan | kCoordinator, "Overrides --wire for all-gathered weights; int4 sends only their changes, and needs --zero 1 or 2. At a coordinator, it is for the changes of --sync-every, which otherwise travel in int4"},
  {"activation-wire", &O::activation_wire, kWires, kLink, kJob, kTrain | kEval | kCloud | kPlan | kAudit, "Overrides --wire for activations and their gradients; int4 takes about 4.5 bits per value"},
  {"bucket-mb", &O::bucket_mb, "X", kLink, kJob, kTrain | kEval | kCloud, "The size of a gradient bucket, in MB of fp32 (default: 8; on GPUs, whole layers up to 25, or one layer)", 1e-6, 1e6},
  {"prefetch-mb", &O::prefetch_mb, "X", kLink, kJob, kTrain | kEval | kCloud, "With --zero 3, how many MB of weights are all-gathered ahead of use; 0 turns prefetching off. With --zero 2 or 3, it also limits the gradients that await their reduction", 0, 1e6},
  {"no-overlap", &O::no_overlap, "", kLink, kJob, kTrain | kEval | kCloud, "Do not overlap --tp's transfers with matmuls, the replicas' transfers with each other or with the next step, or those of --sync-every with local steps"},

  {"cloud", &O::cloud, "HOST:PORT", kSites, kJob, kTrain | kEval, "Be the edge: keep the data and both ends of the model here, and run the middle layers on the cloud at this address"},
  {"listen", &O::listen, "HOST:PORT", kSites, kRank, kCloud | kCoordinator, "Where to wait for the edge or the sites, such as 0.0.0.0:7070"},
  {"key", &O::key, "FILE", kSites, kRank, kTrain | kEval | kCloud | kCoordinator, "This site's key file, from farspan keygen"},
  {"edge-layers", &O::edge_layers, "FRONT,BACK", kSites, kMathematics, kTrain | kEval | kSentToCloud | kAudit, "How many of the first and of the last layers stay at the edge (default: 1,1)", 1, kMostSamples},
  {"mirror-cloud", &O::mirror_cloud, "", kSites, kJob, kTrain, "Copy each of the cloud's checkpoints to the edge, so that the run survives the loss of the cloud's disk (default: on with LoRA)"},
  {"no-mirror-cloud", &O::no_mirror_cloud, "", kSites, kJob, kTrain, "Turn that off for a run with LoRA"},
  {"proxy", &O::proxy, "URL", kSites, kRank, kTrain | kEval, "Reach --cloud or --join through this HTTP proxy, such as http://user:password@proxy:3128"},

  {"join", &O::join, "HOST:PORT", kStar, kJob, kTrain, "Be one site of many: train on this site's own data, in step with the coordinator at this address"},
  {"sites", &O::sites, "N", kStar, kRank, kCoordinator, "How many sites train together", 1, 1024},
  {"min-sites", &O::min_sites, "N", kStar, kRank, kCoordinator, "Go on while at least this many sites are there (default: all of them)", 1, 1024},
  {"sync-every", &O::sync_every, "H", kStar, kRank, kCoordinator, "For slow links: the sites take up to H local steps, and then exchange the changes of their weights. It is lossy (default: every step sums the gradients, which is exact)", 1, 1e6},
  {"outer-lr", &O::outer_lr, "X", kStar, kRank, kCoordinator, "With --sync-every, the factor by which the sites' mean change is applied", 1e-6, 100},
  {"outer-momentum", &O::outer_momentum, "X", kStar, kRank, kCoordinator, "With --sync-every, the Nesterov momentum of those changes", 0, 0.99},

  {"device", &O::device, "auto|cpu|cuda", kMachine, kRank, kTrain | kEval | kCloud | kGenerate | kPlan | kAudit, "Where to compute; auto is cuda if there is a GPU"},
  {"dtype", &O::dtype, "auto|fp32|bf16", kMachine, kJob, kTrain | kEval | kCloud | kGenerate | kPlan | kAudit, "The compute dtype; auto is fp32 on a CPU and bf16 on a GPU. Gradients are always summed in fp32"},
  {"threads", &O::threads, "N", kMachine, kRank, kTrain | kEval | kCloud | kGenerate | kPlan | kCoordinator | kAudit, "Compute threads per rank (default: its share of the cores)", 1, 4096},

  {"save-every", &O::save_every, "N", kSafety, kJob, kTrain | kSentToCloud | kCoordinator, "Steps between checkpoints; 0 turns that off"},
  {"save-minutes", &O::save_minutes, "N", kSafety, kJob, kTrain | kCoordinator, "Also save when the last checkpoint is this many minutes old; 0 turns that off", 0, 1e6},
  {"keep-checkpoints", &O::keep_checkpoints, "N", kSafety, kJob, kTrain | kCloud | kCoordinator, "How many of the newest checkpoints to keep", 1},
  {"force-resume", &O::force_resume, "", kSafety, kJob, kTrain | kSentToCloud | kCoordinator, "Resume even though the model, the data or a hyperparameter has changed"},
  {"restarts", &O::restarts, "N", kSafety, kRank, kTrain | kCloud, "After a failure, start the ranks again up to N times", 0, 1e6},
  {"timeout", &O::timeout, "SECONDS", kSafety, kJob, kTrain | kEval | kCloud | kCoordinator, "End the job when it has made no progress for this long", 1, 1e6},
  {"trace", &O::trace, "FILE", kMachine, kJob, kTrain, "Write a Perfetto trace of compute, codecs and transfers on all ranks and sites"},

  {"ranks", &O::ranks, "N", kMachines, kRank, kPlan, "The total number of GPUs or CPU processes (default: those that a launcher has started)", 1, kMostRanks},
  {"ranks-per-host", &O::ranks_per_host, "N", kMachines, kRank, kPlan, "How many ranks share a host and its link (default: 1, or as started)", 1, 1024},
  {"memory-gb", &O::memory_gb, "X,...", kMachines, kRank, kPlan, "The memory for one rank's tensors, or a list with each host's (default: 90% of its GPU's, or of its share of this machine's)", 1e-6},
  {"gflops", &O::gflops, "X,...", kMachines, kRank, kPlan, "One rank's speed in large matmuls, or a list with each host's (default: measured on each started rank)", 1e-3},
  {"cloud-memory-gb", &O::cloud_memory_gb, "X", kMachines, kRank, kPlan, "Plan a split between this machine as the edge and a cloud with this memory", 1e-6},
  {"cloud-gflops", &O::cloud_gflops, "X", kMachines, kRank, kPlan, "The speed of that cloud", 1e-3},
  {"link-mbit", &O::link_mbit, "X", kMachines, kRank, kPlan, "The bandwidth of a host's link in each direction (default: measured between the started ranks)", 1e-3},
  {"latency-ms", &O::latency_ms, "X", kMachines, kRank, kPlan, "The round-trip time of that link (default: measured with the link, or else 0)"},
  {"host-mbit", &O::host_mbit, "X", kMachines, kRank, kPlan, "The bandwidth between the ranks of one host (default: 20000, or 200000 for GPUs)", 1e-3},
});
// clang-format on

}  // namespace

std::span<const Option> option_table() {
  return kTable;
}

}  // namespace farspan
