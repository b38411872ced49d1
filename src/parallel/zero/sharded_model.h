#pragma once

#include <deque>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "comm/worker.h"
#include "ops/autograd.h"
#include "parallel/zero/bucket.h"
#include "parallel/zero/collective_log.h"
#include "parallel/zero/deferred_update.h"
#include "parallel/zero/prefetcher.h"

namespace farspan {

// What the backward of one call of a unit needs.
enum class BackwardMode : uint8_t {
  kReadsWeights,
  kRecomputes,    // activation checkpointing: keeps only the inputs, and runs the function again
  kNeedsNothing,  // reads no weight, as with an embedding lookup, so ZeRO-3 gathers nothing
};

// One forward of a unit, and its backward.
struct UnitCall {
  enum class State : uint8_t { kInForward, kAwaitingBackward, kInBackward, kDone };

  int unit = 0;
  bool reads_in_backward = false;
  State state = State::kInForward;
  Tensors values;    // of the unit's parameters, until the call is closed
  at::Tensor token;  // joins the two nodes of Note [Unit boundaries]
  // The address of the autograd node that ends its backward. It expires with the node: a call can
  // outlive its graph, and a node of a later graph may then get the same address.
  std::weak_ptr<void*> node;
  std::shared_ptr<void> owner;  // is kept alive as long as the call's graph
};

// Follows a backward pass from unit to unit.
class BackwardObserver {
 public:
  virtual ~BackwardObserver() = default;
  // Must call start_call_backward(). Before the first call of a pass it must also call
  // begin_backward(), and see to it that end_backward() follows.
  virtual void on_enter_backward(const std::shared_ptr<UnitCall>& call) = 0;
  virtual void on_leave_backward(const UnitCall& call) = 0;
  // Whether the running backward may still give the unit more gradients.
  virtual bool expects_gradients(int unit) const = 0;
};

// A model under data parallelism at any ZeRO level; the counterpart of FSDP's wrapped module. A
// unit is a set of parameters that are gathered together, usually one layer. Gradients are sums
// over the replicas, not means.
//
// A step is any number of run() and backward(), with `last` set on the final backward. The
// optimizer then updates slices(), and calls on_masters_changed() and clear_gradients(). With a
// split all-reduce, it does that through start_gradient_gathers() and deferred_update().
class ShardedModel final : private BackwardObserver {
 public:
  // The parameters must outlive this. Their values are zero until the slices' masters are filled.
  ShardedModel(std::vector<Unit> units, ZeroSpec spec, Mesh mesh);
  ShardedModel(const ShardedModel&) = delete;
  ShardedModel& operator=(const ShardedModel&) = delete;

  // Calls function(inputs) while the unit is unsharded. Calls may nest. The function may use other
  // tensors than `inputs`, unless it is recomputed and they need gradients.
  Tensors run(int unit, const Tensors& inputs, const TensorFunction& function,
              BackwardMode backward = BackwardMode::kReadsWeights);

  // Runs backward from a loss, or from `outputs` with their `gradients`. Each bucket is reduced as
  // soon as its units are done. After the step's `last` backward all collectives have finished, and
  // the slices hold the gradients of the whole job.
  void backward(const Tensors& outputs, const Tensors& gradients, bool last);
  void backward(const at::Tensor& loss, bool last) { backward({loss}, {}, last); }

  // Says where the gradients come from until the next call. If two sources give gradients to one
  // parameter, each gets a sum of its own until the reduction, so that the way in which they
  // interleave cannot change a bit of the result.
  void set_gradient_source(int source);

  // The parts of run() and backward(), for a user's module: it offers only hooks around its
  // forward, and the user starts its backward with Tensor::backward().
  void observe(BackwardObserver& observer) { observer_ = &observer; }
  std::shared_ptr<UnitCall> open(int unit, bool reads_in_backward);
  Tensors close(const std::shared_ptr<UnitCall>& call, Tensors outputs);
  void begin_backward(bool last);
  void start_call_backward(UnitCall& call);
  void finish_call_backward(UnitCall& call, const Tensors& gradients = {});
  void end_backward();
  at::Tensor value_of(int unit, size_t parameter) const;  // only while the unit is unsharded

  // Starts to all-gather every weight that is not current. run() does this too, unless it gathers
  // unit by unit. A replica that may have no micro-batch to run must call it itself.
  void gather_all();

  // Waits for every collective and frees the gathered weights, as the last backward does.
  void wait_and_reshard();

  // From now on, `observer` is given each bucket's slices as the step's last reduction of it
  // starts. When the work is done they hold their gradients, unless they have tensor-parallel
  // copies or the all-reduce is split.
  using ReductionObserver = std::function<void(const std::vector<Slice>&, const Work&)>;
  void observe_reductions(ReductionObserver observer) { on_reduction_ = std::move(observer); }

  // Call this once the norm has been taken from the slices; see Note [Split all-reduce].
  void start_gradient_gathers();
  // The next forward finishes an update that is started here.
  DeferredUpdate& deferred_update() { return deferred_update_; }

  const std::vector<Slice>& slices() const { return slices_; }
  // Also has an empty slice for each piece that has no values on this rank.
  std::vector<Slice> all_slices() const;
  void on_masters_changed(Casts casts = Casts::kStale);
  void clear_gradients();

  const Mesh& mesh() const { return mesh_; }
  const CollectiveLog& collective_log() const { return collective_log_; }
  // A parameter to which this rank's own backward gave a NaN or an infinity in this step.
  std::optional<std::string> non_finite_gradient() const;

  // Memory that is held from step to step.
  struct PersistentBytes {
    int64_t weights = 0;
    int64_t gradients = 0;
  };
  PersistentBytes persistent_bytes() const;
  // The whole weights and gradients that are held at the moment, and will be freed.
  int64_t transient_bytes() const;
  // The most bytes of whole weights that were held at once.
  int64_t peak_gathered_bytes() const { return peak_gathered_; }

 private:
  enum class Phase : uint8_t {
    kForward,       // or idle
    kBackward,      // another will follow in this step
    kLastBackward,  // of the step
  };

  struct UnitState : Unit {
    std::vector<size_t> buckets;  // by parameter
    int readers = 0;              // calls that are reading its weights now
    int open_calls = 0;           // calls whose backward has not finished
    bool visited = false;         // by the running backward
  };

  struct BucketState {
    std::unique_ptr<Bucket> bucket;
    std::vector<int> units;
    bool reduced = false;  // in the running backward
  };

  // This is its own observer while backward() drives the pass.
  void on_enter_backward(const std::shared_ptr<UnitCall>& call) override;
  void on_leave_backward(const UnitCall& /*call*/) override {}
  bool expects_gradients(int unit) const override { return units_[unit].open_calls > 0; }

  void make_buckets(const BucketKind& kind);
  Prefetcher make_prefetcher() const;
  Work submit(const std::string& operation, std::function<void()> task);

  bool gathers_by_unit() const {
    return !policy_.keeps_whole_weights && spec_.cadence == Cadence::kPerMicroBatch;
  }
  void pace();
  void acquire(int unit, bool backward);
  void release(int unit);
  void prefetch_and_reshard();

  void enter(const std::shared_ptr<UnitCall>& call);
  Tensors leave(const std::shared_ptr<UnitCall>& call, Tensors outputs);
  void reduce_ready_buckets(bool everything);
  void limit_unreduced_gradients(const BucketState& newest);

  ZeroSpec spec_;
  Mesh mesh_;
  StoragePolicy policy_;  // of trainable weights
  std::vector<UnitState> units_;
  std::vector<BucketState> buckets_;  // in backward order
  std::vector<Slice> slices_;
  Prefetcher prefetcher_{{}, 0};
  CollectiveLog collective_log_;
  DeferredUpdate deferred_update_;
  at::Tensor anchor_;  // gives enter() an input that requires a gradient

  Phase phase_ = Phase::kForward;
  Prefetcher::Horizon horizon_ = Prefetcher::Horizon::kPass;
  std::deque<const BucketState*> reducing_;  // whose whole gradients are still held, oldest first
  int64_t peak_gathered_ = 0;
  LeadLimit lead_;

  BackwardObserver* observer_ = this;
  ReductionObserver on_reduction_;
  Submit submit_;
  std::shared_ptr<CommWorker> worker_;
};

}  // namespace farspan
