#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "parallel/zero/sharded_model.h"
#include "parallel/zero/state_part.h"
#include "sites/star/fragments.h"

namespace farspan::star {

// Fragments are flat fp32 tensors on the CPU. `wire` is the one that was chosen for matrices.
std::string encode_fragment(const Fragment& fragment, Wire wire, const at::Tensor& values,
                            WireStats* stats = nullptr);
at::Tensor decode_fragment(const Fragment& fragment, Wire wire, std::string_view bytes);

// One value for each of FragmentTransfer::slices().
using SliceValues = std::vector<StoredValues>;
// Of an optimizer's state. It is empty if that has no such role.
SliceValues values_of(const std::vector<StatePart>& state, StateRole role);

// Sets `stored`, in any format and on any device, to flat values on the CPU.
void store(const StoredValues& stored, const at::Tensor& values);

// Moves fragments between rank 0, where they are whole, and the slices of a site's ranks.
class FragmentTransfer {
 public:
  // Collective. `ranks` is a group of all the site's ranks that nothing else uses.
  FragmentTransfer(FragmentPlan plan, const ShardedModel& model, Group ranks);

  const FragmentPlan& plan() const { return plan_; }
  // This rank's trained slices, and the number of each one's tensor in the plan.
  const std::vector<Slice>& slices() const { return slices_; }
  size_t tensor_of(const Slice& slice) const { return numbers_.at(slice.piece.name); }
  SliceValues values(StoredValues Slice::* member) const;

  // Collective. The result is defined on rank 0.
  at::Tensor gather(size_t fragment, const SliceValues& values) const;

  // Collective. It asks every rank for each fragment in turn, but uses only rank 0's answer. Each
  // slice is given to `take` as soon as it is whole.
  void scatter(const std::function<at::Tensor(size_t fragment)>& fragment_at,
               const std::function<void(size_t slice, const at::Tensor& values)>& take) const;

 private:
  struct Holding {
    int rank;
    size_t slice;  // on that rank
    Region region;
    bool is_first_copy;
  };

  // The values that a holding shares with a part. They are consecutive in the holding.
  struct Overlap {
    const Holding* holding;
    int64_t offset;  // of the part in its fragment
    std::vector<SharedRun> runs;
    Interval in_slice;
  };

  std::vector<Overlap> overlaps(size_t fragment) const;

  FragmentPlan plan_;
  Group ranks_;
  std::map<std::string, size_t> numbers_;
  std::vector<Slice> slices_;
  std::vector<std::vector<Holding>> holdings_;  // by tensor; only rank 0 has those of the others
};

}  // namespace farspan::star
