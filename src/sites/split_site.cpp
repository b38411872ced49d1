#include "sites/split_site.h"

#include <ATen/ops/from_blob.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <sstream>

#include "base/error.h"
#include "ops/kernels.h"
#include "sites/link_gateway.h"

namespace farspan {
namespace {

// With the model's hidden size, this bounds what the other site can make this one allocate at once.
constexpr int64_t kMostMicroBatchTokens = int64_t{1} << 20;
constexpr int64_t kTraceByteLimit = int64_t{1} << 28;
constexpr size_t kMostTracedRanks = 4096;

// What the edge and the cloud do alike.
class SplitSite : public Site {
 public:
  SplitSite(const Peer& peer, Encoding encoding, const link_v1::PlanLimits& limits,
            const PairTerms& terms)
      : Site(peer.context(), peer.ranks()),
        peer_(peer),
        encoding_(encoding),
        limits_(limits),
        terms_(terms),
        mirror_(pairs_saves() ? std::make_unique<Mirror>(peer, terms.half_byte_limit) : nullptr) {}

  GatewayFactory gateways(const std::shared_ptr<WireStats>& stats) const override {
    Kernels::on(context().device()).check_wire(encoding_.wire);
    return std::bind_front(make_link_gateway, peer_,
                           CodecSpec{encoding_.wire, stats, encoding_.by_token});
  }

  SaveMode save_mode() const override { return terms_.mode; }
  Mirror* mirror() const override { return terms_.mirrors ? mirror_.get() : nullptr; }

  void resume(const Output& output, ResumingRun& run,
              std::vector<std::string>& warnings) const override {
    resume_pair(peer_, terms_, mirror_.get(), output, run, warnings);
  }

  StepStatistics combine_over_sites(const StepStatistics& own, double norm_type) const override {
    OptionalNumbers numbers = link_v1::encode_statistics(own, peer_.own_role());
    if (pairs_saves()) numbers.insert(numbers.end(), {own.save_due, own.mirroring, own.saved_step});
    numbers = peer_.exchange(numbers);
    StepStatistics theirs = link_v1::decode_statistics(numbers, limits_.topology);
    if (pairs_saves()) {
      theirs.save_due = numbers[numbers.size() - 3];
      theirs.mirroring = numbers[numbers.size() - 2];
      theirs.saved_step = numbers.back();
    }
    const bool is_edge = peer_.own_role() == SiteRole::kEdge;
    const StepStatistics& edge = is_edge ? own : theirs;
    const StepStatistics& cloud = is_edge ? theirs : own;
    StepStatistics job = combine(edge, cloud, norm_type);
    job.digest = step_digest(terms_, edge.grad_norm.value_or(0), cloud.grad_norm.value_or(0));
    return job;
  }

  bool has_reported_step() const override { return peer_.has_missed_nothing(); }
  void barrier() const override { peer_.max_over_job({std::nullopt}); }
  bool any(bool mine) const override { return peer_.max_over_job({mine ? 1.0 : 0.0})[0] > 0; }

 protected:
  Peer peer_;
  Encoding encoding_;
  link_v1::PlanLimits limits_;

 private:
  bool pairs_saves() const { return terms_.mode == SaveMode::kHalves; }

  PairTerms terms_;
  // An edge that no longer mirrors may still refill the cloud from an earlier mirror.
  std::unique_ptr<Mirror> mirror_;
};

class EdgeSite final : public SplitSite {
 public:
  using SplitSite::SplitSite;

  StepPlan share_plan(StepPlan proposal) const override {
    // No statistics cross between the passes of an evaluation, so nothing else would notice a loss.
    if (!proposal.is_training()) peer_.check();
    peer_.send(MessageKind::kStepPlan, link_v1::encode_plan(proposal));
    return proposal;
  }

  bool export_weights(const ShardedModel& model, const TensorShapes& shapes,
                      const OpenSink& open_sink) const override {
    TensorShapes missing = shapes;
    const std::unique_ptr<WeightSink> sink = export_own_weights(model, missing, open_sink);
    if (sink && fetch_weights(missing, *sink)) sink->commit([&] { context().tick(); });
    barrier();
    return true;
  }

  RankTraces collect_traces() const override {
    RankTraces traces = label_traces("edge ", gather_traces());
    std::istringstream message(peer_.receive(MessageKind::kTrace, 0, kTraceByteLimit));
    std::vector<std::string> theirs;
    for (std::string text; theirs.size() < kMostTracedRanks && std::getline(message, text, '\f');)
      theirs.push_back(text);
    std::ranges::move(label_traces("cloud ", theirs), std::back_inserter(traces));
    return traces;
  }

 private:
  // Returns false if the cloud was lost on the way.
  bool fetch_weights(const TensorShapes& shapes, WeightSink& sink) const {
    const Activity::Waiting waiting = context().waiting();
    return std::ranges::all_of(shapes, [&](const auto& tensor) {
      const auto& [name, shape] = tensor;
      std::optional<std::string> bytes =
          peer_.try_receive(MessageKind::kWeights, numel(shape) * sizeof(float));
      if (bytes) sink.take(name, at::from_blob(bytes->data(), shape, at::kFloat));
      return bytes.has_value();
    });
  }
};

class CloudSite final : public SplitSite {
 public:
  using SplitSite::SplitSite;

  StepPlan share_plan(StepPlan proposal) const override {
    StepPlan plan = link_v1::decode_plan(
        peer_.receive(MessageKind::kStepPlan, 0, limits_.encoded_bytes()), limits_);
    if (plan.step != proposal.step || plan.is_training() != proposal.is_training()) {
      throw PeerLost("the edge's step plan is not for the pass that is due in step {}",
                     proposal.step);
    }
    return plan;
  }

  bool export_weights(const ShardedModel& model, const TensorShapes& shapes,
                      const OpenSink& /*open_sink*/) const override {
    gather_weights(model, shapes, [&](const std::string&, const at::Tensor& whole) {
      peer_.send(MessageKind::kWeights,
                 {static_cast<const char*>(whole.const_data_ptr()), whole.nbytes()});
    });
    barrier();
    return false;
  }

  RankTraces collect_traces() const override {
    peer_.send(MessageKind::kTrace,
               fmt::to_string(fmt::join(gather_traces(), "\f")).substr(0, kTraceByteLimit));
    return {};
  }
};

}  // namespace

std::unique_ptr<Site> make_split_site(const Peer& peer, Encoding encoding,
                                      const link_v1::PlanLimits& limits, const PairTerms& terms) {
  if (limits.micro_batch * limits.seq_len > kMostMicroBatchTokens) {
    throw InputError(
        "--micro-batch {} of --seq-len {} is more than the {} tokens that may cross the link at "
        "once; lower one of them",
        limits.micro_batch, limits.seq_len, kMostMicroBatchTokens);
  }
  if (peer.own_role() == SiteRole::kEdge)
    return std::make_unique<EdgeSite>(peer, encoding, limits, terms);
  return std::make_unique<CloudSite>(peer, encoding, limits, terms);
}

}  // namespace farspan
