#include <deque>
#include <mutex>
#include <numeric>

#include "engine/support.h"
#include "engine/two_sites.h"
#include "format/support.h"
#include "parallel/pipeline/executor.h"
#include "sites/split_placement.h"
#include "sites/split_site.h"

namespace farspan {

// The executor on a model that is no decoder: two streams pass every hop, the inputs are no tokens,
// and the loss is no cross-entropy.
namespace {

constexpr int64_t kToyLayers = 4;
constexpr int64_t kMainFeatures = 6;
constexpr int64_t kSideFeatures = 3;
constexpr int64_t kBytesPerForward = 1000;

// Unit 0 serves both ends, as a tied embedding does. Unit 1 + i is layer i.
Shape toy_shape(int64_t unit) {
  return {unit == 0 ? kMainFeatures : kMainFeatures + kSideFeatures, kMainFeatures + kSideFeatures};
}

Named toy_weights() {
  Named weights;
  for (int64_t unit = 0; unit <= kToyLayers; ++unit)
    weights[std::to_string(unit)] = noise(toy_shape(unit), unit) / 2;
  return weights;
}

Tensors toy_layer(const at::Tensor& weight, const Tensors& inputs) {
  return at::cat(inputs, 1).mm(weight).tanh().split_with_sizes({kMainFeatures, kSideFeatures}, 1);
}

at::Tensor toy_data(int64_t micro_batch) {
  return noise({2 + micro_batch, kMainFeatures}, 100 + micro_batch);
}

at::Tensor toy_loss(const Tensors& outputs, int64_t micro_batch) {
  return (outputs[0] - toy_data(micro_batch)).square().sum() + outputs[1].abs().sum();
}

class TwoStreamStage final : public Stage {
 public:
  TwoStreamStage() {
    for (int64_t unit = 0; unit <= kToyLayers; ++unit)
      weights_.emplace_back(std::to_string(unit), toy_shape(unit));
  }

  std::vector<Unit> units(const std::vector<Chunk>& chunks) override {
    std::vector<Unit> all(weights_.size());
    for (const Chunk& chunk : chunks) {
      for (const int unit : units_in(chunk)) all[unit] = {std::to_string(unit), {&weights_[unit]}};
    }
    return all;
  }

  std::vector<HopTensor> hop_tensors() const override { return {{kMainFeatures}, {kSideFeatures}}; }

  Tensors forward(ShardedModel& model, const Chunk& chunk, const MicroBatch& /*batch*/,
                  Tensors inputs) override {
    ++forwards;
    for (const int unit : units_in(chunk)) {
      // The last unit takes only the main stream, so the side stream gets no gradient from it.
      const bool is_head = unit == 0 && inputs.size() == 2;
      inputs = model.run(
          unit, is_head ? Tensors{inputs[0]} : inputs,
          [this, unit](const Tensors& in) { return toy_layer(weights_[unit].value(), in); });
    }
    return inputs;
  }

  int64_t forwards = 0;

 private:
  static std::vector<int> units_in(const Chunk& chunk) {
    std::vector<int> units(chunk.layers.length);
    std::iota(units.begin(), units.end(), 1 + chunk.layers.start);
    if (chunk.starts_model) units.insert(units.begin(), 0);
    if (chunk.ends_model) units.push_back(0);
    return units;
  }

  std::deque<Parameter> weights_;
};

class Reconstruction final : public Objective {
 public:
  Tensors inputs(int64_t micro_batch) override { return {toy_data(micro_batch)}; }
  at::Tensor loss(int64_t micro_batch, const Tensors& outputs) override {
    return toy_loss(outputs, micro_batch);
  }
};

class ToyStages : public FolderTest {
 protected:
  static constexpr int64_t kMicroBatches = 5;

  static Named plain_gradients() {
    Named weights = toy_weights();
    for (auto& [name, weight] : weights) weight.requires_grad_();
    for (int64_t micro_batch = 0; micro_batch < kMicroBatches; ++micro_batch) {
      Tensors streams{toy_data(micro_batch)};
      for (const auto& [name, weight] : weights) streams = toy_layer(weight, streams);
      toy_loss(toy_layer(weights.at("0"), {streams[0]}), micro_batch).backward();
    }
    for (auto& [name, weight] : weights) weight = weight.grad();
    return weights;
  }

  // Runs one pass on one rank, with `depth` micro-batches in flight, and keeps its gradients.
  PipelineTimings run_rank(const Rank& rank, const Layout& layout, const Placement& placement,
                           int64_t depth, const GatewayFactory& gateways = {}) {
    TwoStreamStage stage;
    ShardedModel model(
        stage.units(placement.chunks_of(layout.stage_of(rank.index))),
        {.zero = layout.zero,
         .order_check = OrderCheck::kOncePerStep,
         .cadence = placement.is_pipelined() ? Cadence::kPerStep : Cadence::kPerMicroBatch},
        Mesh::make(rank.context, layout, rank.world, rank.make_group));
    for (const Slice& slice : model.slices())
      slice.master.tensor().copy_(
          cut_region(toy_weights().at(slice.piece.name), slice.piece.region));
    Executor executor(stage, model,
                      {layout, placement, {}, gateways, 7 * kBytesPerForward / 2, [&] {
                         return stage.forwards * kBytesPerForward;
                       }});

    const std::vector<int64_t> ones(placement.topology.phases(), 1);
    StepPlan plan{.offsets = warmup_offsets(placement.topology, {ones, ones}, depth)};
    for (int64_t index = 0; index < kMicroBatches; ++index)
      plan.micro_batches.push_back({{index, toy_data(index).size(0)}});
    Reconstruction objective;
    executor.run(plan, objective);

    std::vector<StatePart> parts;
    for (const Slice& slice : model.slices())
      parts.push_back({slice.piece, StateRole::kWeight, slice.gradient});
    const std::scoped_lock lock(mutex_);
    gradients_.push_back(snapshot(parts));
    return executor.tuner().take_timings();
  }

  static Placement place(const Layout& layout, const std::optional<SiteSplit>& split = {}) {
    return place_stages({{0, kToyLayers}, 0, layout.pp}, layout, split);
  }

  Named take_gradients() { return assemble(std::exchange(gradients_, {})); }

  Named gradients_of(const Layout& layout, int64_t depth) {
    Cluster(layout.ranks).run([&](const Rank& rank) {
      run_rank(rank, layout, place(layout), depth);
    });
    return take_gradients();
  }

 private:
  std::mutex mutex_;
  std::vector<std::vector<StatePart>> gradients_;
};

TEST_F(ToyStages, GiveTheGradientsOfPlainAutogradInAnyPipeline) {
  EXPECT_TRUE(agree(gradients_of({}, 1), plain_gradients()));
  for (const Layout& layout :
       {Layout{.ranks = 2, .pp = 2}, {.ranks = 3, .pp = 3}, {.ranks = 4, .zero = 3, .pp = 2}}) {
    EXPECT_TRUE(agree(gradients_of(layout, 3), plain_gradients())) << layout.ranks << " ranks";
  }
}

TEST_F(ToyStages, ShareAUnitBetweenTwoChunksAndTheDepthChangesNoBit) {
  const Layout layout{.ranks = 2, .pp = 2};
  const Named shallow = gradients_of(layout, 1);
  for (const int64_t depth : {2, 3, 5})
    EXPECT_TRUE(identical(gradients_of(layout, depth), shallow)) << depth;
}

TEST_F(ToyStages, CarryBothTensorsAcrossTheSiteLink) {
  run_two_sites(Cluster(1), Cluster(4), folder_, [&](const Rank& rank, const Peer& peer) {
    const Layout layout = is_cloud(peer) ? Layout{.ranks = 4, .zero = 1, .pp = 2} : Layout();
    const int others = is_cloud(peer) ? 1 : 2;
    const Placement placement = place(layout, SiteSplit{peer.own_role(), {1, 1}, others, others});
    const std::unique_ptr<Site> site = make_split_site(peer, Wire::kExact, {placement.topology});
    run_rank(rank, layout, placement, 3, site->gateways(nullptr));
    site->barrier();
  });
  EXPECT_TRUE(agree(take_gradients(), plain_gradients()));
}

TEST_F(ToyStages, MayHaveInFlightWhatFitsInTheMeasuredMemory) {
  const Layout layout{.ranks = 4, .pp = 2};
  Cluster(4).run([&](const Rank& rank) {
    // Each of two replicas has memory for three and a half forwards.
    EXPECT_EQ(run_rank(rank, layout, place(layout), 2).in_flight_limit, 2 * 3);
  });
}

}  // namespace
}  // namespace farspan
