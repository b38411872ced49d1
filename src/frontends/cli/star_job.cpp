#include "frontends/cli/star_job.h"

#include <numeric>
#include <utility>

#include "base/hash.h"
#include "base/text.h"
#include "checkpoint/format/assets.h"
#include "frontends/cli/inputs.h"
#include "frontends/cli/progress.h"
#include "frontends/cli/resolve.h"
#include "frontends/cli/signals.h"
#include "models/changes.h"
#include "models/hosted/architecture.h"
#include "sites/link/keys.h"
#include "sites/star/member.h"
#include "train/agreement.h"
#include "train/coordinator.h"

namespace farspan {
namespace {

constexpr int64_t kRunIdByteLimit = 4096;

star::ModelIdentity identity_of(const ModelSource& model) {
  return {engine_name(model.architecture->engine), to_hex(model.base().fingerprint()),
          to_hex(hash_config(model.assets.at(kConfigName))), to_hex(model.hash_weights()),
          !model.has_weights()};
}

std::string describe_rounds(const star::Terms& terms) {
  const std::vector<int64_t> sizes = star::FragmentPlan(terms.tensors).encoded_sizes(terms.wire);
  const std::string bytes = show_bytes(std::reduce(sizes.begin(), sizes.end()));
  if (terms.sync_every == 0)
    return fmt::format("{} gradients at every step, {} each way", wire_name(terms.wire), bytes);
  return fmt::format("{} changes after {}, {} each way", wire_name(terms.wire),
                     counted(terms.sync_every, "local step"), bytes);
}

bool is_default(const char* name, const Options& options) {
  const Option& option = *find_option(name);
  return option.show(options) == option.show({});
}

void check_coordinator_options(const Options& options) {
  if (options.min_sites > options.sites)
    throw InputError("--min-sites {} is more than --sites {}", options.min_sites, options.sites);
  if (options.sync_every > 0 && !options.grad_wire.empty())
    throw InputError(
        "--sync-every sends changes of the weights, and no gradients; give --weight-wire in place "
        "of --grad-wire");
  for (const char* name : {"weight-wire", "outer-lr", "outer-momentum"}) {
    if (options.sync_every == 0 && !is_default(name, options))
      throw InputError("--{} needs --sync-every at a coordinator", name);
  }
}

Wire wire_between_sites(const Options& options) {
  if (options.sync_every == 0)
    return wire_for(options.grad_wire.empty() ? options.wire : options.grad_wire,
                    TensorKind::kGradients);
  if (!options.weight_wire.empty()) return parse_wire(options.weight_wire);
  return options.given.contains("wire") ? wire_for(options.wire, TensorKind::kWeights)
                                        : Wire::kInt4;
}

star::Terms terms_of(const JobInputs& inputs, const Job& job, Wire wire) {
  star::Terms terms{.run = to_hex(hash_of_settings(job.settings)),
                    .model = identity_of(inputs.model),
                    .sync_every = inputs.options.sync_every,
                    .wire = wire,
                    .tensors = trained_tensors(job.model)};
  for (const Option& option : option_table()) {
    const std::string value = option.word(inputs.options);
    if (option.is_sent_to_sites() && !value.empty()) terms.flags[option.name] = value;
  }
  return terms;
}

// A site may repeat the coordinator's flags, as a shared config file does, but not contradict them.
void check_same_flags(const Options& own, const star::Terms& terms) {
  for (const Option& option : option_table()) {
    const auto sent = terms.flags.find(option.name);
    const std::string theirs = sent == terms.flags.end() ? "" : sent->second;
    if (!option.is_sent_to_sites() || option.word(own) == theirs) continue;
    throw InputError(
        "--{} is {} here and {} at the coordinator, which sets it for all sites; leave it out",
        option.name, option.word(own), theirs.empty() ? "not given" : theirs);
  }
}

// A site has no checkpoint by which to know its run again, so it keeps the run's id, and after it
// a hash of its own samples and their order. Returns whether those have changed.
bool claim_output(const Job& job, const std::string& run) {
  const fs::path& out = job.run.out;
  const fs::path path = out / "run-id";
  const std::string before = fs::exists(path) ? read_file(path, kRunIdByteLimit) : "";
  const std::string record =
      fmt::format("{} {}\n", run,
                  to_hex(mix(job.data ? job.data->fingerprint() : 0, job.batch.shuffle ? 1 : 0)));
  const bool is_same_run = before.starts_with(run + " ");
  for (const char* work : {"checkpoints", "model", "adapter", "best"}) {
    if (!is_same_run && fs::exists(out / work) && !fs::is_empty(out / work))
      throw InputError("{} is from another run; move it away, or choose another --out",
                       (out / work).string());
  }
  if (before != record) replace_file(path, record);
  return is_same_run && before != record;
}

}  // namespace

int run_coordinator_command(const Options& options, Host& host) {
  check_options(options, /*ranks=*/1);
  check_coordinator_options(options);
  check_output_paths(options, /*is_first_rank=*/true);
  check_key(options.key, SiteRole::kCoordinator);
  Console console;
  Activity unwatched;
  JobInputs inputs = prepare_inputs(options, /*ranks=*/1, host, console, unwatched);
  if (!options.chat_template.empty()) {
    const ModelTokenizer tokenizer(options.model, inputs.model.assets, host.libraries());
    if (const std::optional<int32_t> token = tokenizer.get().end_of_turn())
      add_end_token(inputs.model, *token);
  }
  const Wire wire = wire_between_sites(options);
  Job job = resolve_job(inputs);
  // options.toml records these, and must give the same wire again.
  inputs.options.grad_wire = options.sync_every > 0 ? "" : wire_name(wire);
  inputs.options.weight_wire = options.sync_every > 0 ? wire_name(wire) : "";

  CoordinatorSpec spec{
      .link = site_spec_of(options).value_or(SiteSpec()),
      .sites = static_cast<int>(options.sites),
      .min_sites = static_cast<int>(options.min_sites > 0 ? options.min_sites : options.sites),
      .terms = terms_of(inputs, job, wire)};
  if (options.sync_every > 0) spec.outer = {options.outer_lr, options.outer_momentum};
  for (const char* name : {"sync-every", "outer-lr", "outer-momentum"}) {
    const std::string value = find_option(name)->show(options);
    job.settings[fmt::format("--{}", name)] = spec.outer ? value : "not given";
  }
  inputs.rounds = fmt::format(
      "{}{}; {}", spec.sites,
      spec.min_sites < spec.sites ? fmt::format(", or at least {}", spec.min_sites) : "",
      describe_rounds(spec.terms));
  const Group alone;
  ProgressDisplay display(inputs, job, alone, host, console);
  return run_coordinator(job, spec, listen_for_stop, display, console);
}

void check_before_joining(Options options, int ranks, Host& host, Console& console,
                          Activity& activity) {
  for (const char* name :
       {"epochs", "save-every", "save-minutes", "keep-checkpoints", "force-resume"}) {
    if (is_default(name, options)) continue;
    throw InputError(
        "--{} is not for a site that joins, since the coordinator counts the steps and keeps the "
        "checkpoints",
        name);
  }
  // These make sense only with the coordinator's flags.
  options.lora_alpha = 0;
  options.lora_dropout = -1;
  options.lora_targets = options.freeze = options.quantize = "";
  options.adapter_only = false;
  prepare_inputs(options, ranks, host, console, activity);
}

SiteJob join_job(Options options, const std::function<JobInputs(Options)>& prepare,
                 const Peer& peer) {
  star::Terms terms =
      star::decode_terms(peer.receive(MessageKind::kHandshake, 0, star::kMostTermsBytes));
  for (const auto& [name, value] : terms.flags) {
    const Option* option = find_option(name);
    if (option == nullptr || !option->is_sent_to_sites()) refuse_unknown_field(name);
    if (!options.given.contains(name))
      option->set(options, {value}, fmt::format("the coordinator's --{}", name));
  }
  JobInputs inputs = prepare(std::move(options));
  Job job = resolve_job(inputs);
  const auto failure = attempt_together(peer.ranks(), [&] {
    check_same_flags(inputs.options, terms);
    check_same_model(terms, identity_of(inputs.model),
                     tensor_shapes(job.model.architecture(), job.model.lora), job.model.name);
    if (peer.ranks().rank() == 0 && claim_output(job, terms.run)) {
      job.warnings.emplace_back(
          "this site's samples are not those that it had earlier in the run; it skips as many of "
          "them as it has given, so some may be repeated or left out");
    }
  });
  if (failure) throw InputError("{}", *failure);
  inputs.rounds = fmt::format("this one is {}; {}", terms.site, describe_rounds(terms));
  std::unique_ptr<Site> site = star::make_member_site(
      {peer, std::move(terms), job.run.last_step, job.parallel.overlap, received_stop_signal});
  return {std::move(inputs), std::move(job), std::move(site)};
}

}  // namespace farspan
