#pragma once

#include <array>
#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "checkpoint/export.h"
#include "checkpoint/format/manifest.h"
#include "checkpoint/output.h"
#include "parallel/pipeline/gateway.h"
#include "parallel/pipeline/step_plan.h"
#include "sites/step_statistics.h"
#include "sites/synchronizer.h"

namespace farspan {

class Mirror;

// A run at one site, while it looks for the step to go on from.
class ResumingRun {
 public:
  virtual ~ResumingRun() = default;
  // Loads the newest checkpoint, up to a step, that this site can read. If there is none, the
  // result is at step 0.
  virtual Progress load(int64_t up_to) = 0;
  // Completes the step whose gradient that checkpoint holds, given each site's statistics of it.
  virtual void complete_step(const StepStatistics& edge, const StepStatistics& cloud,
                             uint64_t digest) = 0;
};

// How a job's checkpoints are divided among its sites.
enum class SaveMode : uint8_t {
  kWhole,
  kHalves,  // see Note [Halves]
  // The other site runs the first release, which saves only by step count and on a stop signal.
  kHalvesByStep,
  kAtCoordinator,  // a member of a star saves nothing itself
};

// Each rank's name in a trace, with its Trace::text().
using RankTraces = std::vector<std::pair<std::string, std::string>>;

// Everything in training that depends on whether the job spans sites. This class is a job at one
// site; sites/split_site.h has the edge and the cloud, and sites/star/member.h one site of many.
// Training never asks which of them it has.
//
// From resume() on, the methods are collective, and across sites they may throw PeerLost.
class Site {
 public:
  Site(RankContext context, Group ranks) : context_(std::move(context)), ranks_(std::move(ranks)) {}
  virtual ~Site() = default;

  const RankContext& context() const { return context_; }
  const Group& ranks() const { return ranks_; }

  // For the pipeline's hops to stages elsewhere, with their errors and bytes counted in `stats`.
  virtual GatewayFactory gateways(const std::shared_ptr<WireStats>& /*stats*/) const { return {}; }
  virtual SaveMode save_mode() const { return SaveMode::kWhole; }
  // Null unless the edge keeps a copy of the cloud's checkpoints.
  virtual Mirror* mirror() const { return nullptr; }

  // Sites with different samples must not drop the same values of them.
  virtual uint64_t dropout_seed(uint64_t seed) const { return seed; }

  // Null unless other sites train copies of `model` on data of their own. The transfers count in
  // the statistics of `codecs`, which are by TensorKind. It must not outlive this, or the model.
  virtual std::unique_ptr<Synchronizer> synchronizer(
      ShardedModel& /*model*/, const std::array<CodecSpec, 3>& /*codecs*/) const {
    return nullptr;
  }

  // Loads the newest checkpoint from which the whole job can go on. It may add to `warnings`.
  virtual void resume(const Output& output, ResumingRun& run,
                      std::vector<std::string>& warnings) const;

  // The job's plan for the next pass. A site without the data proposes only its kind and step.
  virtual StepPlan share_plan(StepPlan proposal) const { return proposal; }
  // From the statistics of this site to those of the job.
  virtual StepStatistics combine_over_sites(const StepStatistics& own, double /*norm_type*/) const {
    return own;
  }
  // After combine_over_sites() has thrown: whether this site's gradient is real, and the other site
  // may have its statistics. It does not use the link.
  virtual bool has_reported_step() const { return false; }
  // Returns when every rank of the job has called it.
  virtual void barrier() const;
  // Whether any rank of the job passes true.
  virtual bool any(bool mine) const;

  // Brings the job's trained tensors to the rank that writes the result, which calls `open_sink`.
  // Returns whether that rank is at this site.
  virtual bool export_weights(const ShardedModel& model, const TensorShapes& shapes,
                              const OpenSink& open_sink) const;
  // The job's traces, at the site that writes them.
  virtual RankTraces collect_traces() const { return label_traces("", gather_traces()); }

 protected:
  // Returns the sink, with this site's tensors in it, on rank 0. `shapes` keeps those it lacks.
  std::unique_ptr<WeightSink> export_own_weights(const ShardedModel& model, TensorShapes& shapes,
                                                 const OpenSink& open_sink) const;
  std::vector<std::string> gather_traces() const;
  static RankTraces label_traces(const char* prefix, const std::vector<std::string>& by_rank);

 private:
  RankContext context_;
  Group ranks_;
};

}  // namespace farspan
