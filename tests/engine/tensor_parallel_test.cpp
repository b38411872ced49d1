#include "engine/toy.h"
#include "models/native/dropout.h"
#include "parallel/tensor/linear.h"
#include "parallel/tensor/operators.h"
#include "parallel/tensor/vocabulary.h"

namespace farspan {
namespace {

// The parameters are the size of the group and the number of tokens.
class AnyLength : public testing::TestWithParam<std::tuple<int, int>> {
 protected:
  const int ranks_ = get<0>(GetParam());
  const int64_t tokens_ = get<1>(GetParam());

  // Small integers, which sum exactly in any order.
  at::Tensor partial(int rank) const { return (noise({tokens_, 2, 3}, rank) * 8).round(); }
  at::Tensor sum_of_partials() const {
    at::Tensor sum = partial(0);
    for (int rank = 1; rank < ranks_; ++rank) sum += partial(rank);
    return sum;
  }

  // Covers one round of transfers and several, with both direct and hierarchical collectives.
  void on_every_rank(const std::function<void(TensorParallelGroup&)>& body) const {
    for (const TensorParallelSpec& settings : {TensorParallelSpec{.overlap = false},
                                               {.round_tokens = 1},
                                               {.keep_inputs = true, .round_tokens = 2}}) {
      std::vector<int> hosts = first_ranks(ranks_);
      if (settings.keep_inputs) hosts.back() = 0;
      Cluster(hosts).run([&](const Rank& rank) {
        TensorParallelGroup group({rank.context, rank.world}, settings);
        body(group);
      });
    }
  }
};

INSTANTIATE_TEST_SUITE_P(, AnyLength,
                         testing::Combine(testing::Range(1, 5), testing::Values(0, 1, 5, 19)),
                         [](const auto& test) {
                           return fmt::format("{}TokensOn{}Ranks", get<1>(test.param),
                                              get<0>(test.param));
                         });

struct Mapping {
  at::Tensor from;
  at::Tensor to;
};

void expect_operator(const std::function<at::Tensor(const at::Tensor&)>& operation,
                     const Mapping& forward, const Mapping& backward) {
  const at::Tensor input = forward.from.clone().requires_grad_();
  const at::Tensor output = operation(input);
  EXPECT_TRUE(identical(output, forward.to));
  output.backward(backward.from);
  EXPECT_TRUE(identical(input.grad(), backward.to));
}

TEST_P(AnyLength, ScatterAndGatherUndoEachOther) {
  on_every_rank([&](TensorParallelGroup& group) {
    const auto own = [&](const at::Tensor& whole) {
      return token_slice(whole, group.local_tokens(tokens_));
    };
    expect_operator([&](const at::Tensor& whole) { return scatter_tokens(group, whole); },
                    {partial(0), own(partial(0))}, {own(partial(1)), partial(1)});
    expect_operator([&](const at::Tensor& shard) { return gather_tokens(group, shard, tokens_); },
                    {own(partial(0)), partial(0)}, {partial(1), own(partial(1))});
  });
}

TEST_P(AnyLength, AllGatherAndReduceScatterAreEachOthersBackward) {
  on_every_rank([&](TensorParallelGroup& group) {
    const auto own = [&](const at::Tensor& whole) {
      return token_slice(whole, group.local_tokens(tokens_));
    };
    const Mapping gather{own(partial(9)), partial(9)};
    const Mapping sum{partial(group.rank()), own(sum_of_partials())};
    expect_operator(
        [&](const at::Tensor& shard) { return all_gather_tokens(group, shard, tokens_); }, gather,
        sum);
    expect_operator([&](const at::Tensor& whole) { return reduce_scatter_tokens(group, whole); },
                    sum, gather);
  });
}

// This rank's shard of a full weight: split along `dimension`, or replicated if there is none.
std::unique_ptr<Parameter> split_parameter(const TensorParallelGroup& group,
                                           const Named& full_weights, const std::string& name,
                                           std::optional<int> dimension) {
  const Shape shape = full_weights.at(name).sizes().vec();
  Piece piece{name, Region::whole(shape), {0, group.size()}};
  if (dimension) {
    const Interval part = even_part(shape[*dimension], group.size(), group.rank());
    piece = {name, Region::slice(shape, *dimension, part.start, part.length), {group.rank(), 1}};
  }
  return std::make_unique<Parameter>(std::vector{piece});
}

// Runs one unit forward and backward, and compares this rank's gradients with their parts of the
// reference gradients in `full_weights`. Replicated weights hold only partial sums, and are
// skipped.
void expect_unit_gradients(const std::vector<Parameter*>& parameters, const Named& full_weights,
                           const std::function<at::Tensor()>& loss) {
  ShardedModel model({{"unit", parameters}}, {}, {});
  for (const Slice& slice : model.slices()) {
    slice.master.tensor().copy_(
        cut_region(full_weights.at(slice.piece.name).detach(), slice.piece.region));
  }
  model.backward(model.run(0, {}, [&](const Tensors&) { return Tensors{loss()}; })[0], true);
  for (const Slice& slice : model.slices()) {
    if (slice.piece.tp_replicas.count > 1) continue;
    const at::Tensor expected = full_weights.at(slice.piece.name).grad();
    EXPECT_TRUE(within(slice.gradient.tensor(), cut_region(expected, slice.piece.region),
                       kReorderedSum * peak_of(expected)))
        << slice.piece.name;
  }
}

TEST_P(AnyLength, ColumnAndRowParallelLinearsMatchPlainLinears) {
  const Named full_weights{{"up", noise({7, 6}, 1).requires_grad_()},
                           {"up bias", noise({7}, 2).requires_grad_()},
                           {"down", noise({6, 7}, 3).requires_grad_()},
                           {"down bias", noise({6}, 4).requires_grad_()}};
  const at::Tensor input = noise({tokens_, 6}, 5).requires_grad_();
  const at::Tensor output =
      at::linear(at::linear(input, full_weights.at("up"), full_weights.at("up bias")).sin(),
                 full_weights.at("down"), full_weights.at("down bias"));
  output.square().sum().backward();

  on_every_rank([&](TensorParallelGroup& group) {
    const Linear up{split_parameter(group, full_weights, "up", 0),
                    split_parameter(group, full_weights, "up bias", 0)};
    const Linear down{split_parameter(group, full_weights, "down", 1),
                      split_parameter(group, full_weights, "down bias", {})};
    const Interval own = group.local_tokens(tokens_);
    const at::Tensor shard = token_slice(input.detach(), own).requires_grad_();
    expect_unit_gradients(
        {up.weight.get(), up.bias.get(), down.weight.get(), down.bias.get()}, full_weights, [&] {
          const at::Tensor mine = row_parallel_linear(
              group, down, column_parallel_linear(group, up, shard, tokens_).sin());
          EXPECT_TRUE(agree(mine, token_slice(output.detach(), own)));
          return mine.square().sum();
        });
    EXPECT_TRUE(agree(shard.grad(), token_slice(input.grad(), own)));
  });
}

TEST(VocabularyParallel, EmbeddingAndLossMatchPyTorchOnAnUnevenSplit) {
  constexpr int64_t kTokens = 600;  // more than one chunk of logits
  constexpr int64_t kPadding = 14;
  const Named full_weights{{"embedding", (noise({257, 4}, 1) / 2).requires_grad_()}};
  const at::Tensor& whole = full_weights.at("embedding");
  const at::Tensor tokens = at::arange(kTokens) * 7 % 257;
  const at::Tensor targets = (256 - at::arange(kTokens) % 257).masked_fill(tokens.lt(20), -100);
  targets[5].fill_(256);  // the last id of the vocabulary
  const at::Tensor expected =
      at::cross_entropy_loss(at::embedding(whole, tokens, kPadding).mm(whole.t()), targets, {},
                             at::Reduction::Sum) /
      kTokens;
  expected.backward();

  for (const int ranks : {1, 2, 4}) {
    Cluster(ranks).run([&](const Rank& rank) {
      TensorParallelGroup group({rank.context, rank.world}, {.round_tokens = 50});
      const auto embedding_weight = split_parameter(group, full_weights, "embedding", 0);
      expect_unit_gradients({embedding_weight.get()}, full_weights, [&] {
        const at::Tensor hidden = embed(group, *embedding_weight, tokens, kPadding);
        const at::Tensor loss =
            cross_entropy(group, *embedding_weight, hidden, targets, 1.0 / kTokens);
        EXPECT_TRUE(agree(loss, expected));
        return loss;
      });
    });
  }
}

TEST(VocabularyParallel, TheLossIsTakenInChunksOfTokens) {
  constexpr int64_t kTokens = 700;  // three chunks
  const Named full_weights{{"head", noise({20, 8}, 0).requires_grad_()}};
  const at::Tensor hidden = noise({kTokens, 8}, 1);
  const at::Tensor targets = at::arange(kTokens) % 20;
  const at::Tensor expected = at::cross_entropy_loss(hidden.mm(full_weights.at("head").t()),
                                                     targets, {}, at::Reduction::Sum) /
                              kTokens;
  expected.backward();
  Cluster(2).run([&](const Rank& rank) {
    TensorParallelGroup group({rank.context, rank.world}, {.logit_tokens = 256});
    const auto head = split_parameter(group, full_weights, "head", 0);
    expect_unit_gradients({head.get()}, full_weights, [&] {
      const at::Tensor loss = cross_entropy(
          group, *head, token_slice(hidden, group.local_tokens(kTokens)), targets, 1.0 / kTokens);
      EXPECT_TRUE(agree(loss, expected));
      return loss;
    });
  });
}

TEST(RowParallelLinears, AddTheirBiasOnce) {
  Cluster(2).run([](const Rank& rank) {
    TensorParallelGroup group({rank.context, rank.world});
    const Named full_weights{{"weight", at::zeros({3, 2})}, {"bias", at::ones({3})}};
    const Linear linear{split_parameter(group, full_weights, "weight", 1),
                        split_parameter(group, full_weights, "bias", {})};
    const Group alone(rank.context, rank.index);
    ShardedModel model({{"unit", {linear.bias.get(), linear.weight.get()}}}, {},
                       {rank.context, rank.world, rank.world, alone, alone, alone});
    const Slice& bias = model.slices().back();
    bias.master.tensor().fill_(1);
    const at::Tensor output = model.run(0, {at::ones({2, 1})}, [&](const Tensors& inputs) {
      return Tensors{row_parallel_linear(group, linear, inputs[0])};
    })[0];
    model.backward(output.sum(), true);
    EXPECT_TRUE(identical(output, at::ones({1, 3})));
    EXPECT_TRUE(identical(bias.gradient.tensor(), at::full({3}, 2.0F)));
  });
}

TEST(Int8Activations, AreGatheredInRoundsToTheSameValuesOnEveryRank) {
  const at::Tensor whole = noise({29, 50}, 1);
  for (const Cluster& cluster : {Cluster(3), Cluster({0, 1, 1})}) {
    Tensors seen(3);
    cluster.run([&](const Rank& rank) {
      TensorParallelGroup group({rank.context, rank.world},
                                {.activations = {Wire::kInt8}, .round_tokens = 3});
      seen[rank.index] = gather_tokens(group, token_slice(whole, group.local_tokens(29)), 29);
    });
    EXPECT_GE(cluster.calls(0), 3);
    EXPECT_TRUE(agree(seen[0], whole, wire_rounding(Wire::kInt8)));
    EXPECT_FALSE(identical(seen[0], whole));
    for (const at::Tensor& values : seen) EXPECT_TRUE(identical(values, seen[0]));
  }
}

TEST(Int8Activations, AreSummedInRoundsWithinTheQuantizationError) {
  const Tensors partials{noise({29, 50}, 0), noise({29, 50}, 1), noise({29, 50}, 2)};
  const double bound = 3 * wire_rounding(Wire::kInt8) * peak_of(at::cat(partials));
  Cluster(3).run([&](const Rank& rank) {
    TensorParallelGroup group({rank.context, rank.world},
                              {.activations = {Wire::kInt8}, .round_tokens = 3});
    EXPECT_TRUE(within(reduce_scatter_tokens(group, partials[rank.index]),
                       token_slice(at::stack(partials).sum(0), group.local_tokens(29)), bound));
  });
}

// Twelve heads of two features, with every kind of weight that a tensor-parallel group replicates.
void replicated_weights_script(const Toy& toy) {
  constexpr int64_t kTokens = 5;
  const auto layer = [&](const Tensors& w, const at::Tensor& shard) {
    const auto& [positions, norm, query, lora_a, lora_b, query_norm, out, out_bias] =
        std::tie(w[0], w[1], w[2], w[3], w[4], w[5], w[6], w[7]);
    const at::Tensor hidden =
        (shard + token_slice(positions, toy.group.local_tokens(kTokens))) * norm;
    const at::Tensor whole = all_gather_tokens(toy.group, hidden, kTokens);
    const at::Tensor heads = whole.mm(query.t()) + whole.mm(lora_a.t()).mm(lora_b.t());
    const at::Tensor normed = at::rms_norm(heads.unflatten(1, {-1, 2}), {2}, query_norm, 1.0);
    return reduce_scatter_tokens(toy.group, normed.flatten(1).mm(out.t())) + out_bias;
  };
  const int micro_batches = toy.step == 1 ? 3 : 1;
  for (int i = 0; i < micro_batches; ++i) {
    const at::Tensor shard = scatter_tokens(toy.group, toy.input({kTokens, 20}, i));
    toy.backward(toy.run(0, shard, layer).square().sum() / kTokens, i + 1 == micro_batches);
  }
}

TEST(ReplicatedWeights, GetTheReferenceGradientsAndStayIdentical) {
  const ToyUnit unit{{{5, 20}},          {{20}}, {{24, 20}, true, 0}, {{2, 20}},
                     {{24, 2}, true, 0}, {{2}},  {{20, 24}, true, 1}, {{20}}};
  for (const int tp : {2, 3, 4}) {
    for (const Layout& layout : {Layout{.ranks = tp, .tp = tp},
                                 {.ranks = 2 * tp, .tp = tp},
                                 {.ranks = 2 * tp, .tp = tp, .zero = 3}}) {
      ToyJob job{layout, {unit}, replicated_weights_script};
      job.clip = 0.5;
      EXPECT_TRUE(trains_as_plain_autograd(job))
          << fmt::format("tp {}, {} ranks, ZeRO-{}", tp, layout.ranks, layout.zero);
    }
  }
}

TEST(Dropout, MasksFollowTheirKeysAndKeepTheMean) {
  constexpr int64_t kCount = 4096;
  const std::vector<uint64_t> keys{7, 8, 7};
  const at::Tensor ones = at::ones({3, kCount}).requires_grad_();
  const at::Tensor kept = dropout(ones, 0.5, keys);
  kept.sum().backward();
  EXPECT_TRUE(identical(ones.grad(), kept));
  EXPECT_TRUE(identical(kept[0], kept[2]));
  // Values are 0 or 2, so a mean of independent ones has a deviation of 1 / 64. Five are allowed.
  EXPECT_NEAR(kept[0].mean().item<double>(), 1, 5.0 / 64);
  EXPECT_NEAR((kept[0] - kept[1]).abs().mean().item<double>(), 1, 5.0 / 64);
}

}  // namespace
}  // namespace farspan
