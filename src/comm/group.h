#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "comm/wires.h"
#include "ops/tensors.h"
#include "runtime/rank_context.h"

namespace c10d {
class Backend;
}

namespace farspan {

// A tensor on its way out. It is encoded once, however many ranks it goes to.
struct Outgoing {
  at::Tensor values;
  CodecSpec codec;
  std::vector<int> to;
};

// A tensor on its way in, which replaces `values` or is added to them.
struct Incoming {
  at::Tensor values;
  Encoding encoding;
  at::ScalarType sent_as = at::kFloat;  // the sender's dtype, which the exact wire keeps
  int from = 0;
  bool add = false;
};

// A process group: some ranks of a job, over a c10d backend. Every transfer blocks, and is
// collective; see Note [One worker].
class Group {
 public:
  struct Member {
    int world_rank = 0;
    int host = 0;  // equal for ranks that share a machine
  };

  // A group of one, which needs no backend.
  explicit Group(RankContext context = RankContext(), int world_rank = 0);
  Group(const c10::intrusive_ptr<c10d::Backend>& backend, std::vector<Member> members,
        RankContext context);

  int rank() const;
  int size() const;
  const std::vector<Member>& members() const;
  int ranks_on_own_host() const;
  const RankContext& context() const;

  // The same ranks and backend, with transfers reported to another context.
  Group with_context(RankContext context) const;
  // The same ranks, with NCCL carrying their tensors.
  Group with_nccl(const c10::intrusive_ptr<c10d::Backend>& nccl) const;
  // The same ranks on the backend that they had before with_nccl(), for data on the CPU.
  Group cpu_group() const;

  // The primitive under every collective: one all-to-all that carries all the tensors. Between two
  // ranks, the n-th tensor sent is the n-th received, and a rank may send to itself. All of
  // `outgoing` is read before any of `incoming` is written, in order. Tensors may be strided or
  // empty.
  void exchange(const std::vector<Outgoing>& outgoing, const std::vector<Incoming>& incoming) const;

  // Whether several lanes of one worker may use it at once; see Note [Lanes].
  bool allows_lanes() const;

  // NCCL's own collectives, of flat tensors, where `whole` is size() times `mine`.
  bool is_nccl_backed() const;
  void nccl_all_gather(at::Tensor whole, at::Tensor mine) const;
  void nccl_reduce_scatter(at::Tensor mine, at::Tensor whole) const;
  void nccl_all_reduce(const at::Tensor& values) const;

 private:
  struct State;
  std::shared_ptr<const State> state_;
};

// What a group is used for. Only kDeviceCollectives may run on NCCL. Channels between pipeline
// stages do not, because their receives are posted long ahead, and a kernel that waits for one
// would block everything that synchronises with its GPU.
enum class GroupUse : uint8_t { kDeviceCollectives, kHostTransfers };

// Makes the group of the given ranks of the job, which include the caller. Groups with different
// names can be used at the same time.
using GroupFactory = std::function<Group(const std::string& name,
                                         const std::vector<int>& world_ranks, GroupUse use)>;

// `values` as a receiver would see them.
at::Tensor as_received(const at::Tensor& values, Encoding encoding);

}  // namespace farspan
