#pragma once

#include <array>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "comm/worker.h"
#include "parallel/mesh/mesh.h"
#include "parallel/zero/parameter.h"
#include "parallel/zero/zero_spec.h"

namespace farspan {

// The values of one piece that are in this rank's shard.
struct Slice {
  Piece piece;          // with its range cut down to those values
  at::Tensor master;    // flat; the fp32 master weights, or frozen weights in the compute dtype
  at::Tensor gradient;  // flat, summed over the job; undefined if the parameter is frozen
  at::Tensor uses;      // a scalar: positive if any rank gave the parameter a gradient this step
  at::Tensor counted;   // the part of `gradient` that this replica counts in the norm
  at::Tensor copy;      // flat, what all ranks compute with; defined under Note [Weight changes]
  at::Tensor cast;  // flat; if defined, it is the master in the compute dtype, on this rank alone

  // An empty tensor is in every shard, so that checkpoints know of it.
  bool is_here() const { return piece.region.count() > 0 || numel(piece.region.shape) == 0; }
  // On a GPU this waits for the device; see were_used().
  bool has_gradient() const { return gradient.defined() && uses.item<float>() > 0; }
};

// Slice::has_gradient() of each, with one wait for a GPU.
std::vector<bool> were_used(const std::vector<Slice>& slices);

// Whether whoever changed the masters has also written each Slice::cast.
enum class Casts : uint8_t { kStale, kWritten };

// Takes one pass over the values, and allocates no temporary.
bool all_finite(const at::Tensor& values);

// Parameters in flat memory, with their all-gather and their gradient reduction; the counterpart of
// FSDP's FlatParameter. The gradient is reduce-scattered over the shard group and then all-reduced
// over the replicate group, so DDP, ZeRO 1 to 3 and HSDP differ only in those groups and in the
// ShardingPolicy.
//
// Note [Split all-reduce]: an all-reduce that ends with backward leaves the link idle all through
// forward. So where replicas shard nothing, a bucket may only reduce-scatter in backward. That
// gives each its Slice::counted, which is enough for the norm, and the all-gather overlaps with the
// next forward.
class Bucket {
 public:
  // Hands a task to the communication worker.
  using Submit = std::function<Work(std::string operation, std::function<void()> task)>;
  // Sets Slice::copy to what the coming update will make of the master, and changes nothing else.
  using Preview = std::function<void(const Slice&)>;

  // The parameters have one dtype, and are all trainable or all frozen.
  Bucket(std::string name, const std::vector<Parameter*>& parameters, ZeroSpec spec,
         const Mesh& mesh);
  Bucket(const Bucket&) = delete;
  Bucket& operator=(const Bucket&) = delete;

  bool trainable() const { return trainable_; }
  // One for each piece, perhaps of no values.
  std::vector<Slice> slices() const { return make_slices(/*all_copies=*/false); }

  // Starts the all-gather of the weights, unless they are current or already on their way.
  void start_gather(const Submit& submit);
  void await_weights();
  at::Tensor value_of(const Parameter& parameter) const;
  // Whether `tensor` is a view of memory that release() frees.
  bool is_transient_view(const at::Tensor& tensor) const;
  // Frees the whole weights, under ZeRO-3.
  void release();
  void on_masters_changed(Casts casts = Casts::kStale);
  // value_of() gives the preview from now on; see Note [Previews].
  void preview(const Preview& fill);
  void free_preview();

  // The fp32 sum to which backward adds a parameter's gradient.
  at::Tensor gradient_of(size_t slot);
  std::function<void()> before_gradient;  // if set, gradient_of() calls it first
  void set_gradient_source(int source) { source_ = source; }
  // Starts to reduce what backward has added. Unsharded gradients accumulate locally until the
  // step's `last` backward.
  void start_reduce(const Submit& submit, bool last);
  // Starts the second half of a split all-reduce, if this bucket has one.
  void start_gradient_gather(const Submit& submit);
  bool is_reducing() const { return !reduce_.done(); }
  void await_reduce();
  void clear_gradients();
  // A parameter to which this rank's own backward gave a NaN or an infinity in this step.
  std::optional<std::string> non_finite_gradient() const;

  int64_t weight_bytes() const;    // of the whole weights
  int64_t gradient_bytes() const;  // of the whole gradient
  bool holds_weights() const { return residency_ != Residency::kSharded; }

  // Memory that is held from step to step.
  struct PersistentBytes {
    int64_t weights = 0;
    int64_t gradients = 0;
  };
  PersistentBytes persistent_bytes() const;
  int64_t transient_bytes() const;

 private:
  // Matrices travel on the chosen wire and other tensors exactly, both in one message.
  enum Kind : uint8_t { kMatrices, kVectors };

  struct Segment {
    int64_t count = 0;  // with padding, so that shards are equal
    int64_t shard = 0;
    // Note [Gathered weights]: backward holds views of this buffer, so its storage is emptied
    // between uses and the tensor is never replaced.
    at::Tensor weights;
    at::Tensor preview;   // stands in for `weights`, if they are the masters themselves
    at::Tensor master;    // the shard; a view of `weights` where both hold the same values
    at::Tensor gradient;  // whole; if sharded, it exists only from backward until it is reduced
    at::Tensor sum;       // the reduced shard; a view of `gradient` unless gradients are sharded

    const at::Tensor& compute_weights() const { return preview.defined() ? preview : weights; }
  };

  struct Slot {
    Parameter* parameter;
    Kind kind;
    int64_t offset;
    std::optional<int> source;  // the first to give it a gradient in this step
  };

  // The state of the whole weights.
  enum class Residency : uint8_t {
    kSharded,  // they have no memory
    kStale,    // the optimizer has changed the masters since they were gathered
    kGathering,
    kUnsharded,
    kPreviewed,  // they are ahead of the masters
  };

  at::Tensor zeros(int64_t count, at::ScalarType dtype = at::kFloat) const;
  void allocate(Kind kind);
  void clear_padding() const;
  std::vector<Slice> make_slices(bool all_copies) const;
  at::Tensor counted_part(const Segment& segment, const at::Tensor& gradient, int64_t first) const;
  const Group& scatter_group() const { return splits_ ? replicate_group_ : shard_group_; }
  bool sends_changes() const { return trainable_ && sharded_.sends_changes(spec_.weights.wire); }
  CodecSpec codec(Kind kind, const CodecSpec& chosen) const;
  at::Tensor view(const at::Tensor& whole, const Slot& slot) const;

  std::string name_;
  c10::Device device_;
  ZeroSpec spec_;
  ShardingPolicy sharded_;
  Group shard_group_;
  Group replicate_group_;
  bool trainable_;
  bool splits_;  // its all-reduce
  std::array<Segment, 2> segments_;
  std::vector<Slot> slots_;

  int source_ = 0;
  std::map<std::pair<size_t, int>, at::Tensor> other_sums_;  // by slot and source

  Residency residency_ = Residency::kStale;
  at::Tensor change_;  // of this rank's matrices, if it is all that the other ranks lack
  Work gather_;
  Work reduce_;
  bool reduced_for_step_ = false;  // the step's last reduction has been launched
  at::Tensor local_uses_;          // by slot, since the last reduction; on the CPU
  at::Tensor uses_;                // by slot, over the job
  at::Tensor finite_probes_;       // by slot: the sum of this rank's own gradient
};

}  // namespace farspan
