#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <map>
#include <memory>
#include <string>

#include "comm/group.h"
#include "comm/worker.h"
#include "parallel/tensor/sequence.h"

namespace farspan {

// A user's process group, as the Python and C++ libraries use it. All its transfers share one
// worker, so sharded models, parallel layers and plain collectives can use one backend at once.
class Communicator {
 public:
  using Backend = c10::intrusive_ptr<c10d::Backend>;

  // A group of one rank, whose tensors are on `device`.
  explicit Communicator(c10::Device device);
  // Collective. Nothing else may use the backends. Beside NCCL, a `host_backend` lets the ranks
  // compare notes without waiting for their GPUs.
  Communicator(const Backend& backend, c10::Device device, const Backend& host_backend);
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;

  int rank() const { return group_.rank(); }
  int size() const { return group_.size(); }
  // Throws InputError unless the tensor is on this group's device.
  void check_device(const at::Tensor& values) const;
  const RankContext& context() const { return context_; }
  const std::shared_ptr<CommWorker>& worker() const { return worker_; }
  // Waits until the worker is idle, and returns the group for direct use.
  const Group& idle() const;
  TensorParallelGroup& tensor_parallel(Wire wire);

  // Collective. Throws InputError on every rank unless all give the same `text`.
  void agree(const std::string& what, const std::string& text) const;
  // Collective. Throws InputError on every rank if any gives a `problem` that is not empty.
  void refuse_together(const std::string& problem) const;
  // These are collective, and record nothing for autograd.
  void broadcast(const Tensors& tensors) const;  // from the first rank, in place
  void all_reduce(const at::Tensor& values, Wire wire) const;
  at::Tensor all_gather(const at::Tensor& rows, Wire wire) const;  // of any number on each rank
  at::Tensor reduce_scatter(const at::Tensor& values, Wire wire) const;
  // Starts to average over the ranks, in place, with matrices on `wire`. `done` is called with an
  // error message, which is empty on success.
  void start_mean(Tensors gradients, Wire wire, std::function<void(const std::string&)> done) const;

  // Each rank's size of dimension 0. Throws InputError unless the other sizes agree.
  std::vector<int64_t> rows_by_rank(const at::Tensor& rows) const;

 private:
  RankContext context_;
  Group group_;
  // See Note [Launch order].
  std::shared_ptr<CommWorker> worker_ =
      std::make_shared<CommWorker>(context_, group_.is_nccl_backed() ? 0 : 1);
  std::map<Wire, TensorParallelGroup> tensor_parallel_;
};

}  // namespace farspan
