#pragma once

#include <deque>
#include <list>
#include <set>

#include "frontends/module/clip.h"
#include "frontends/module/communicator.h"
#include "parallel/zero/sharded_model.h"

namespace farspan {

// The state behind farspan.shard: a user's module on a ShardedModel, driven by hooks around its
// units and by an ordinary backward(). Gradients are means over replicas, and add up in `.grad`
// until the user clears them.
class ShardedModuleState final : public BackwardObserver,
                                 public std::enable_shared_from_this<ShardedModuleState> {
 public:
  struct Weight {
    std::string name;
    int unit = 0;
    at::Tensor leaf;   // what the model computes with; under ZeRO-3, empty outside its unit
    at::Tensor shard;  // what the optimizer steps; it is given its data here
    std::optional<int64_t> split;  // the dimension that tensor parallelism splits
  };

  struct Settings {
    int zero = 0;
    std::string wire = "exact";
    std::shared_ptr<Communicator> replicas;
    std::shared_ptr<Communicator> tensor;  // the tensor-parallel group, or null

    // Called when a unit is unsharded or resharded.
    std::function<void(int unit, bool unsharded)> on_unshard;
    std::function<Tensors()> buffers;    // kept equal to the first replica's
    std::function<void()> on_gradients;  // called when a backward has set the shards' `.grad`
    // If set, it gives the whole weights one at a time, on any device, and the leaves give only
    // their shapes. Nothing but this rank's part of the result is read.
    std::function<at::Tensor(size_t weight)> initial_value;
  };

  // Collective. Without `initial_value`, all replicas start from the first replica's leaves.
  static std::shared_ptr<ShardedModuleState> make(const std::vector<std::string>& units,
                                                  std::vector<Weight> weights, Settings settings);

  // Returns null if the unit is already unsharded by an outer call. Such a call is not closed.
  std::shared_ptr<UnitCall> open(int unit);
  Tensors close(const std::shared_ptr<UnitCall>& call, Tensors outputs);
  // While this is off, as in no_sync, backward leaves `.grad` alone, and ZeRO 0 and 1 send nothing.
  // Returns the previous setting.
  bool set_sync(bool sync) { return std::exchange(sync_gradients_, sync); }
  // Clips the gradients of the `chosen` weights, or of all.
  double clip(double limit, double p, const std::optional<std::set<size_t>>& chosen = {}) const;

  const Settings& settings() const { return settings_; }
  const std::vector<Weight>& weights() const { return weights_; }
  const Slice& slice(size_t weight) const { return slices_[weight]; }
  bool is_sharded(size_t weight) const;
  // This rank's values of a tensor that has the shape of the weight's leaf, in the shard's shape.
  at::Tensor shard_of(size_t weight, const at::Tensor& whole) const;
  // Waits for all collectives. In the middle of a step it throws an error that names `purpose`.
  const Mesh& wait_and_reshard(const char* purpose);
  // The same for a caller that only reads the weights, which it may also do between micro-batches.
  void wait_for_weights();
  void on_shards_changed() { shards_may_differ_ = true; }

  void on_enter_backward(const std::shared_ptr<UnitCall>& call) override;
  void on_leave_backward(const UnitCall& call) override;
  bool expects_gradients(int unit) const override {
    return units_[unit].pending_calls + units_[unit].recomputed_calls > 0;
  }

 private:
  enum class TrainingState : uint8_t {
    kIdle,  // between steps: `.grad` has every gradient
    kInBackward,
    kAccumulating,  // after a backward under no_sync: the buckets hold gradients that `.grad` lacks
  };

  struct UnitState {
    std::vector<size_t> weights;
    int unshard_count = 0;
    int pending_calls = 0;     // calls that the running backward has yet to finish
    int recomputed_calls = 0;  // calls with no graph, which a reentrant checkpoint will run again
  };

  ShardedModuleState(std::vector<Weight> weights, Settings settings);
  void build(const std::vector<std::string>& names);
  void fill_masters();
  void move_into_bucket(size_t weight, at::IntArrayRef shape);
  void unshard(int unit);
  void reshard(int unit);
  void reclaim_copied_shards();
  void sync_with_optimizer();
  void check_synced(const char* purpose) const;
  void start_backward();
  void take_gradients(int unit);
  void finish_backward();

  std::vector<Weight> weights_;
  Settings settings_;
  std::deque<Parameter> parameters_;  // by weight, as are the slices
  std::vector<Slice> slices_;
  std::vector<UnitState> units_;
  std::unique_ptr<ShardedModel> model_;

  TrainingState state_ = TrainingState::kIdle;
  std::list<std::weak_ptr<UnitCall>> calls_;           // whose graphs may be alive
  std::set<const UnitCall*> pending_;                  // those counted in `pending_calls`
  std::vector<std::shared_ptr<UnitCall>> unfinished_;  // that the running backward has entered
  int open_calls_ = 0;
  bool sync_gradients_ = true;

  bool shards_may_differ_ = true;  // from the weights that were gathered from them
  int64_t versions_ = 0;           // the sum of the shards' version counters
};

}  // namespace farspan
