#include "parallel/tensor/sequence.h"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "comm/collectives.h"

namespace farspan {
namespace {

// More rounds start the link sooner, but each costs a round trip.
constexpr int64_t kMostRounds = 4;

at::Tensor with_tokens(const at::Tensor& like, int64_t tokens, at::ScalarType dtype) {
  Shape shape = like.sizes().vec();
  shape[0] = tokens;
  return at::empty(shape, like.options().dtype(dtype));
}

}  // namespace

void PendingGather::for_each(const std::function<void(Interval, const at::Tensor&)>& visit) const {
  for (const Round& round : rounds_) {
    round.work.wait();
    for (const Interval tokens : round.tokens) {
      if (tokens.length > 0) visit(tokens, token_slice(whole_, tokens));
    }
  }
}

const at::Tensor& PendingGather::wait() const {
  for (const Round& round : rounds_) round.work.wait();
  return whole_;
}

TensorParallelGroup::TensorParallelGroup(const Mesh& mesh, TensorParallelSpec settings)
    : group_(mesh.tp), settings_(std::move(settings)), worker_(mesh.worker) {
  if (size() > 1 && !worker_) worker_ = std::make_shared<CommWorker>(mesh.context);
}

int64_t TensorParallelSpec::rounds(int64_t tokens_per_rank) const {
  return std::clamp<int64_t>(tokens_per_rank / round_tokens, 1, kMostRounds);
}

Interval TensorParallelGroup::round_tokens(int64_t tokens, int owner, int64_t round) const {
  const Interval held = even_part(tokens, size(), owner);
  const Interval part = even_part(held.length, rounds(tokens), round);
  return {held.start + part.start, part.length};
}

Work TensorParallelGroup::submit(std::string operation, std::function<void()> task) {
  Work work = worker_->submit(std::move(operation), std::move(task));
  if (!settings_.overlap) work.wait();
  return work;
}

PendingGather TensorParallelGroup::start_gather(const at::Tensor& shard, int64_t tokens) {
  const Interval own = local_tokens(tokens);
  if (shard.size(0) != own.length) {
    throw InputError("rank {} of {} holds {} of {} tokens, and was given {}", rank(), size(),
                     own.length, tokens, shard.size(0));
  }
  PendingGather gathering;
  gathering.rounds_.push_back({{}, {own}});
  if (size() == 1) {
    gathering.whole_ = shard;
    return gathering;
  }

  const at::Tensor whole = gathering.whole_ = with_tokens(shard, tokens, shard.scalar_type());
  const auto mine_in = [&](Interval part) {
    return shard.detach().narrow(0, part.start - own.start, part.length);
  };
  for (int64_t round = 0; round < rounds(tokens); ++round) {
    PendingGather::Round& next = gathering.rounds_.emplace_back();
    CollectiveArg arg{Tensors(size()), mine_in(round_tokens(tokens, rank(), round)),
                      settings_.activations};
    for (int owner = 0; owner < size(); ++owner) {
      if (owner == rank()) continue;
      next.tokens.push_back(round_tokens(tokens, owner, round));
      arg.parts[owner] = token_slice(whole, next.tokens.back());
    }
    next.work = submit("gather activations", [group = group_, arg] { all_gather(group, {arg}); });
  }
  // Every rank must see the same values, so the owner's are quantized as the others' copies are.
  for (int64_t round = 0; round < rounds(tokens); ++round) {
    const Interval part = round_tokens(tokens, rank(), round);
    token_slice(whole, part).copy_(as_received(mine_in(part), settings_.activations.encoding()));
  }
  return gathering;
}

at::Tensor TensorParallelGroup::reduce_scatter(int64_t tokens, const PartialSum& partial_sum,
                                               const std::function<void()>& meanwhile) {
  const Interval own = local_tokens(tokens);
  at::Tensor others;
  Work work;
  for (int64_t round = 0; size() > 1 && round < rounds(tokens); ++round) {
    CollectiveArg arg{Tensors(size()), {}, settings_.activations};
    for (int owner = 0; owner < size(); ++owner) {
      if (owner == rank()) continue;
      arg.parts[owner] = partial_sum(round_tokens(tokens, owner, round), false);
      if (!others.defined()) others = with_tokens(arg.parts[owner], own.length, at::kFloat);
    }
    const Interval part = round_tokens(tokens, rank(), round);
    arg.mine = others.narrow(0, part.start - own.start, part.length);
    work =
        submit("sum activations", [group = group_, arg] { farspan::reduce_scatter(group, {arg}); });
  }
  at::Tensor mine = partial_sum(own, true);
  if (meanwhile) meanwhile();
  if (size() == 1) return mine;
  work.wait();
  return others.add_(mine).to(mine.scalar_type());
}

Work TensorParallelGroup::start_all_gather_exact(const at::Tensor& mine, const at::Tensor& all) {
  if (size() == 1) {
    all[0].copy_(mine);
    return {};
  }
  return submit(
      "share the loss's statistics",
      [group = group_, arg = CollectiveArg{all.unbind(), mine, {}}] { all_gather(group, {arg}); });
}

}  // namespace farspan
