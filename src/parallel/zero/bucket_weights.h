#pragma once

#include <array>

#include "ops/stored_values.h"
#include "parallel/zero/bucket_layout.h"
#include "parallel/zero/slice.h"

namespace farspan {

// Whether whoever changed the masters has also written each Slice::cast.
enum class Casts : uint8_t { kStale, kWritten };

// A bucket's masters, and the whole weights that are gathered and decoded from them.
class BucketWeights {
 public:
  // `layout` must outlive this.
  BucketWeights(const BucketLayout& layout, CodecSpec codec);

  // Sets the slice's `master`, `cast` and `copy`. During a preview, every slice gets a `copy`.
  void describe(const BucketLayout::Part& part, Slice& slice) const;

  // Starts the all-gather of the weights, unless they are current or already on their way.
  void start_gather(const Submit& submit);
  void await();
  bool are_gathered() const { return residency_ != Residency::kSharded; }
  // Frees the whole weights, unless the policy keeps them.
  void release();

  // Quantized weights can be read only between these two.
  void decode();
  void free_decoded();

  at::Tensor value_of(size_t slot) const;
  // Whether `tensor` is a view of memory that release() or free_decoded() frees.
  bool is_transient_view(const at::Tensor& tensor) const;

  void on_masters_changed(Casts casts = Casts::kStale);
  // Makes value_of() give each Slice::copy, which the caller must fill; see Note [Previews].
  // Returns false if it does so already.
  bool start_preview();
  void free_preview();

  int64_t gathered_bytes() const;  // of the whole weights, before any decoding
  int64_t persistent_bytes() const;
  int64_t transient_bytes() const;

 private:
  struct Buffers {
    // Note [Gathered weights]: backward holds views of this buffer and of `decoded_`, so their
    // storage is emptied between uses and the tensors are never replaced.
    at::Tensor whole;     // in the compute dtype, or the bytes of quantized weights
    at::Tensor preview;   // stands in for `whole`, if that is the masters themselves
    StoredValues master;  // the shard; a view of `whole` where both hold the same values

    bool is_master_a_view() const { return master.data().is_alias_of(whole); }
    const at::Tensor& current() const { return preview.defined() ? preview : whole; }
  };

  // The state of the whole weights.
  enum class Residency : uint8_t {
    kSharded,  // they have no memory
    kStale,    // the optimizer has changed the masters since they were gathered
    kGathering,
    kUnsharded,
    kPreviewed,  // they are ahead of the masters
  };

  Buffers allocate(Segment segment) const;
  void clear_padding() const;

  const BucketLayout& layout_;
  const StoragePolicy& policy_;
  CodecSpec codec_;
  std::array<Buffers, 2> segments_;
  at::Tensor decoded_;  // the matrices in the compute dtype, if they are quantized
  bool is_decoded_ = false;

  Residency residency_ = Residency::kStale;
  at::Tensor change_;  // of this rank's matrices, if it is all that the other ranks lack
  Work gather_;
};

}  // namespace farspan
