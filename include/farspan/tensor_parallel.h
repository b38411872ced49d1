#pragma once

#include <torch/nn/module.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/pimpl.h>

#include <optional>

#include "farspan/group.h"

namespace farspan::inline v1 {

// How a sequence is spread over a group: evenly, with the longer parts first. Where the whole
// `length` is needed and not given, the ranks ask each other, which costs a round trip.
struct SequenceOptions {
  int64_t dim = -2;
  std::string wire = "exact";
};

// Keeps this rank's part of what all ranks have. Backward gathers.
at::Tensor scatter_sequence(const Group& group, const at::Tensor& whole,
                            const SequenceOptions& options = {});
// Gathers, for work that all ranks repeat. Backward keeps this rank's part.
at::Tensor gather_sequence(const Group& group, const at::Tensor& part,
                           const SequenceOptions& options = {},
                           std::optional<int64_t> length = std::nullopt);
// Gathers, for work that the ranks split. Backward reduce-scatters.
at::Tensor all_gather_sequence(const Group& group, const at::Tensor& part,
                               const SequenceOptions& options = {},
                               std::optional<int64_t> length = std::nullopt);
// This rank's part of the sum over ranks. Backward gathers.
at::Tensor reduce_scatter_sequence(const Group& group, const at::Tensor& term,
                                   const SequenceOptions& options = {});

// For a parameter that every rank holds and applies to its own part of the sequence, such as a
// norm's: from now on its gradients are summed over the group.
void mark_replicated(const Group& group, const at::Tensor& parameter);

// This rank's outputs of the first rank's `whole`: from its part of the sequence to all of it.
class ColumnParallelLinearImpl : public torch::nn::Module {
 public:
  ColumnParallelLinearImpl(Group group, const torch::nn::Linear& whole,
                           SequenceOptions options = {});
  at::Tensor forward(const at::Tensor& part, std::optional<int64_t> length = std::nullopt);

  at::Tensor weight;
  at::Tensor bias;  // or undefined

 private:
  friend struct Access;
  Group group_;
  SequenceOptions options_;
};
TORCH_MODULE(ColumnParallelLinear);

// This rank's inputs of the first rank's `whole`: from all of the sequence to its part of it.
class RowParallelLinearImpl : public torch::nn::Module {
 public:
  RowParallelLinearImpl(Group group, const torch::nn::Linear& whole, SequenceOptions options = {});
  at::Tensor forward(const at::Tensor& input);

  at::Tensor weight;
  at::Tensor bias;  // whole, and marked as replicated; or undefined

 private:
  friend struct Access;
  Group group_;
  SequenceOptions options_;
};
TORCH_MODULE(RowParallelLinear);

// For a module that has such layers and is not sharded; see ShardedModule::clip_grad_norm_.
double clip_grad_norm_(const torch::nn::Module& module, double max_norm, double norm_type = 2);

}  // namespace farspan::inline v1
