#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "parallel/mesh/mesh.h"
#include "parallel/piece.h"
#include "parallel/sizes.h"

namespace farspan {

struct TensorParallelSpec {
  CodecSpec activations;
  // Transfers go in rounds that overlap with the matmuls. If off, each round blocks.
  bool overlap = true;
  // A column-parallel linear keeps its gathered input for backward, instead of gathering it again.
  bool keep_inputs = false;
  // A round has at least this many tokens of each rank, to keep the matmuls efficient.
  int64_t round_tokens = work_sizes(false).round_tokens;
  // How many tokens have logits at once. Each chunk is a collective, so all ranks must give the
  // same.
  int64_t logit_tokens = work_sizes(false).logit_tokens;

  int64_t rounds(int64_t tokens_per_rank) const;
};

// An all-gather over the tokens that is under way.
class PendingGather {
 public:
  // Visits ranges of tokens as they arrive, starting with this rank's own.
  void for_each(const std::function<void(Interval tokens, const at::Tensor& values)>& visit) const;
  const at::Tensor& wait() const;

 private:
  friend class TensorParallelGroup;
  struct Round {
    Work work;
    std::vector<Interval> tokens;
  };
  at::Tensor whole_;
  std::vector<Round> rounds_;
};

// Ranks that split every layer (tensor parallelism) and, between the split regions, split the
// tokens along dimension 0 (Megatron's sequence parallelism). A rank may have no tokens.
class TensorParallelGroup {
 public:
  // It is the mesh's `tp` group, and uses the mesh's worker if there is one.
  explicit TensorParallelGroup(const Mesh& mesh = {}, TensorParallelSpec settings = {});

  int rank() const { return group_.rank(); }
  int size() const { return group_.size(); }
  const TensorParallelSpec& settings() const { return settings_; }
  Interval local_tokens(int64_t tokens) const { return even_part(tokens, size(), rank()); }

  // `shard` is this rank's part of `tokens` tokens.
  [[nodiscard]] PendingGather start_gather(const at::Tensor& shard, int64_t tokens);

  // Computes this rank's partial sum for a range of tokens. `own` is true if the tokens end up on
  // this rank, which holds for exactly one rank per token, so that a bias can be added once.
  using PartialSum = std::function<at::Tensor(Interval tokens, bool own)>;

  // Returns this rank's tokens of the sum over all ranks. The other ranks' tokens are computed
  // first, so that their transfer overlaps with this rank's own and with `meanwhile`.
  at::Tensor reduce_scatter(int64_t tokens, const PartialSum& partial_sum,
                            const std::function<void()>& meanwhile = {});

  // Fills `all`, which has a leading dimension of size(), with every rank's `mine`, exactly.
  [[nodiscard]] Work start_all_gather_exact(const at::Tensor& mine, const at::Tensor& all);

  // Starts a column-parallel linear's all-gather for backward. The row-parallel linear after it
  // calls this, because its own backward comes earlier, while the link is idle.
  std::function<void()> early_gather;

 private:
  int64_t rounds(int64_t tokens) const { return settings_.rounds(tokens / size()); }
  Interval round_tokens(int64_t tokens, int owner, int64_t round) const;
  Work submit(std::string operation, std::function<void()> task);

  Group group_;
  TensorParallelSpec settings_;
  std::shared_ptr<CommWorker> worker_;
};

inline at::Tensor token_slice(const at::Tensor& whole, Interval tokens) {
  return whole.narrow(0, tokens.start, tokens.length);
}

}  // namespace farspan
