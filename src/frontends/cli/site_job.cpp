#include "frontends/cli/site_job.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "base/hash.h"
#include "base/json.h"
#include "frontends/cli/resolve.h"
#include "sites/handshake.h"
#include "sites/split_site.h"

namespace farspan {
namespace {

constexpr double kUsualInitializerRange = 0.02;
constexpr double kMostAssetBytes = 1e9;  // of a checkpoint's manifest, config and tokenizer
// A weight, its copy, two moments and a gradient, in the files of up to four disks that partly
// overlap.
constexpr double kMostBytesPerValue = 4 * 5 * sizeof(float);

Handshake::Order order_of(const JobInputs& inputs) {
  Handshake::Order order = inputs.order;
  Options options = inputs.options;
  options.steps = inputs.last_step();
  for (const Option& option : option_table()) {
    const std::string value = option.word(options);
    const bool is_implied =
        (option.commands & kSentIfChanged) != 0 && option.show(options) == option.show({});
    if (option.is_sent_to_cloud() && !value.empty() && !is_implied)
      order.flags[option.name] = value;
  }
  return order;
}

void take_order(const Handshake::Order& order, JobInputs& inputs) {
  inputs.order = order;
  for (const auto& [name, value] : order.flags) {
    const Option* option = find_option(name);
    if (option == nullptr || !option->is_sent_to_cloud()) refuse_unknown_field(name);
    if (option->is_for(Command::kCloud) && !option->show(inputs.options).empty()) continue;
    option->set(inputs.options, {value}, fmt::format("the edge's --{}", name));
  }
  const Options& options = inputs.options;
  if (options.steps == 0 || options.seq_len == 0 || options.micro_batch == 0 ||
      options.edge_layers.empty()) {
    throw InputError("the edge's handshake does not describe a whole job");
  }
}

bool wants_mirror(const Options& options) {
  return options.mirror_cloud || (options.lora_rank > 0 && !options.no_mirror_cloud);
}

PairTerms terms_of(const Job& job, const Handshake& edge, const Handshake& cloud) {
  if (!edge.pairs_saves || !cloud.pairs_saves) return {.mode = SaveMode::kHalvesByStep};
  PairTerms terms{.mirrors = edge.mirrors};
  const Handshake::Order order = edge.order.value_or(Handshake::Order{});
  for (const auto& [name, value] : order.flags) {
    if (find_option(name)->scope == Scope::kMathematics)
      terms.settings = hash_text(value, hash_text(name, terms.settings));
  }
  const auto values = static_cast<double>(job.model.trained_parameters());
  terms.half_byte_limit =
      std::llround(std::min<double>(kMostAssetBytes + kMostBytesPerValue * values, kSizeLimit));
  return terms;
}

// Settles how activations cross the link, and says so if that is not how the user wanted it.
Encoding agree_on_encoding(JobInputs& inputs, const Handshake& theirs) {
  Wire& wire = inputs.order.wire;
  if (theirs.separates_outliers || wire == Wire::kExact || wire == Wire::kBf16) return {wire, true};
  const bool wanted_int4 = wire == Wire::kInt4;
  if (wanted_int4) wire = Wire::kInt8;
  inputs.warnings.push_back(fmt::format(
      "the other site runs release 0.1.0, so activations cross as plain {} blocks{}, in which a "
      "pretrained model's outliers cause large errors; upgrade it, or give the edge "
      "--activation-wire bf16",
      wire_name(wire), wanted_int4 ? " in place of int4" : ""));
  return {wire, false};
}

}  // namespace

std::optional<SiteSpec> site_spec_of(const Options& options) {
  SiteSpec spec{.key = options.key,
                .timeout = std::chrono::milliseconds(std::llround(options.timeout * 1e3))};
  std::string address;
  if (!options.listen.empty()) {
    spec.role = options.command == Command::kCloud ? SiteRole::kCloud : SiteRole::kCoordinator;
    address = options.listen;
  } else {
    spec.role = options.join.empty() ? SiteRole::kEdge : SiteRole::kMember;
    address = options.join.empty() ? options.cloud : options.join;
  }
  if (address.empty()) return std::nullopt;
  spec.address = parse_endpoint(address, "", facts_of(spec.role).flag);
  if (!options.proxy.empty()) spec.proxy = Proxy::parse(options.proxy);
  if (!options.out.empty()) spec.log_file = fs::path(options.out) / "link.log";
  return spec;
}

std::optional<SiteRole> split_role_of(const Options& options) {
  if (options.command == Command::kCloud) return SiteRole::kCloud;
  return options.cloud.empty() ? std::nullopt : std::optional(SiteRole::kEdge);
}

SiteJob agree_on_job(JobInputs inputs, const Peer& peer) {
  Handshake own{
      .config_hash = to_hex(inputs.model.base().fingerprint()),
      .weights_hash = to_hex(inputs.model.fingerprint()),
      .transformers_version = inputs.model.architecture->library_version,
      .evaluates_first = true,
      .pairs_saves = true,
      .mirrors = inputs.options.command == Command::kTrain && wants_mirror(inputs.options),
      .separates_outliers = true,
      .stages = inputs.layout.pp,
      .replicas = inputs.layout.replicas()};
  const double deviation = inputs.model.architecture->initializer_range;
  if (!inputs.model.has_weights() && deviation != kUsualInitializerRange)
    own.initializer_range = fmt::format("{}", deviation);
  if (peer.own_role() == SiteRole::kEdge) own.order = order_of(inputs);
  const Handshake theirs = shake_hands(peer, own, inputs.options.model);

  if (theirs.order) take_order(*theirs.order, inputs);
  if (inputs.options.mirror_cloud && !theirs.pairs_saves) {
    throw InputError(
        "--mirror-cloud needs a newer release at the cloud; upgrade it, or leave the flag out");
  }
  if (!theirs.pairs_saves && inputs.order.trains) {
    inputs.warnings.emplace_back(
        "the other site runs release 0.1.0, so the run saves only by --save-every and when it is "
        "stopped, and mirrors nothing");
  }
  const Encoding encoding = agree_on_encoding(inputs, theirs);
  Job job = resolve_job(inputs, theirs);
  const PairTerms terms = own.order ? terms_of(job, own, theirs) : terms_of(job, theirs, own);
  const auto [batch, micro_batch, seq_len, shuffle, budget] = job.batch;
  std::unique_ptr<Site> site = make_split_site(
      peer, encoding, {job.parallel.placement.topology, batch, micro_batch, seq_len}, terms);
  return {std::move(inputs), std::move(job), std::move(site)};
}

}  // namespace farspan
