#include <atomic>
#include <future>

#include "comm/lane.h"
#include "engine/toy.h"
#include "engine/training.h"

// Transfers that overlap with each other and with the next step, and changes in place of weights.
namespace farspan {
namespace {

TEST(Lanes, TheNextTaskBeginsOnceThisOneHasPostedAndNoSooner) {
  std::promise<void> second_began;
  std::atomic<bool> posted = false;
  CommWorker worker(RankContext(), 2);
  const Work first = worker.submit("first", [&] {
    std::future<void> began = second_began.get_future();
    EXPECT_EQ(began.wait_for(std::chrono::milliseconds(50)), std::future_status::timeout);
    posted = true;
    Lane::current().pass_turn();
    EXPECT_EQ(began.wait_for(std::chrono::seconds(30)), std::future_status::ready);
  });
  const Work second = worker.submit("second", [&] {
    EXPECT_TRUE(posted);
    second_began.set_value();
    first.wait_in_task();
  });
  second.wait();
  EXPECT_TRUE(first.done());
}

TEST(Lanes, EveryRankGivesATaskTheSameTagAndNoneRunsAfterAFailure) {
  std::vector<int> tags;
  CommWorker worker(RankContext(), 3);
  for (int i = 0; i < 5; ++i)
    std::ignore = worker.submit("note", [&] { tags.push_back(Lane::current().tag()); });
  std::ignore = worker.submit("broken", [] { throw TransferError("broken"); });
  EXPECT_THROW(worker.submit("after", [&] { tags.clear(); }).wait(), TransferError);
  EXPECT_THAT(tags, ElementsAre(0, 1, 2, 0, 1));
}

// The second rank joins no transfer until the first has run two of the three units' backward.
TEST(Overlap, BackwardRunsTwoUnitsAheadOfTheLinkHoweverManyBucketsTheyFill) {
  constexpr int64_t kWidth = 16;
  std::promise<void> ran_ahead;
  const ToyUnit large(4, {{kWidth, kWidth}});
  const ToyLayer layer = [](const Tensors& w, const at::Tensor& x) {
    return x.mm(w[0]).mm(w[1]).mm(w[2]).mm(w[3]);
  };
  ToyJob job{{.ranks = 2, .zero = 2}, std::vector(3, large), {}, 1};
  job.settings = {.bucket_bytes = 1, .prefetch_bytes = 0, .order_check = OrderCheck::kOncePerStep};
  job.script = [&](const Toy& toy) {
    const at::Tensor input = toy.input({3, kWidth});
    const at::Tensor first = toy.run(0, input, [&](const Tensors& w, const at::Tensor& x) {
      const at::Tensor output = layer(w, x);
      if (toy.replica == 0) output.register_hook([&](const at::Tensor&) { ran_ahead.set_value(); });
      return output;
    });
    const at::Tensor loss = toy.run(2, toy.run(1, first, layer), layer).sum();
    if (toy.replica == 1) {
      EXPECT_EQ(ran_ahead.get_future().wait_for(std::chrono::seconds(20)),
                std::future_status::ready);
    }
    toy.backward(loss, true);
  };
  train_toy(job);
}

// Two buckets, of which the second's gradient is held up.
TEST(Overlap, AnUpdateChangesNoMasterUntilEveryGradientHasArrived) {
  Cluster(2).run([](const Rank& rank) {
    const Mesh mesh = Mesh::make(rank.context, {.ranks = 2}, rank.world, rank.make_group);
    Parameter early("early", {4, 64});
    Parameter late("late", {4, 64});
    Bucket first("first", {&early}, {.splits_all_reduce = true}, mesh);
    Bucket second("second", {&late}, {.splits_all_reduce = true}, mesh);
    CommWorker worker(rank.context);
    const Submit submit = std::bind_front(&CommWorker::submit, &worker);
    DeferredUpdate update;
    for (Bucket* bucket : {&first, &second}) {
      bucket->gradient_of(0).fill_(1 + rank.index);
      bucket->gradients().start_reduce(submit, true);
      bucket->gradients().await();
      update.add(*bucket);
    }
    std::promise<void> link;
    first.gradients().start_gather(submit);
    std::ignore = worker.submit("hold up", [&] { link.get_future().wait(); });
    second.gradients().start_gather(submit);

    const auto preview = [](const Slice& slice) {
      slice.copy.copy_(slice.master.tensor() - slice.gradient.tensor());
    };
    update.start({preview, [&] {
                    for (Bucket* bucket : {&first, &second}) {
                      bucket->slices()[0].master.tensor().sub_(
                          bucket->slices()[0].gradient.tensor());
                      bucket->weights().on_masters_changed();
                    }
                  }});
    update.prepare(first);
    EXPECT_TRUE(update.is_pending());
    EXPECT_TRUE(identical(first.value_of(early), at::full({4, 64}, -3.0F)));
    EXPECT_TRUE(identical(first.slices()[0].master.tensor(), at::zeros({256})));

    link.set_value();
    update.prepare(second);
    EXPECT_FALSE(update.is_pending());
    for (const Bucket* bucket : {&first, &second})
      EXPECT_TRUE(identical(bucket->slices()[0].master.tensor(), at::full({256}, -3.0F)));
  });
}

TEST(Overlap, APreviewHasTheBitsOfTheUpdateAndChangesNothing) {
  for (const auto kind : {OptimizerSpec::Kind::kAdamW, OptimizerSpec::Kind::kSgd}) {
    Parameter weight("weight", {331, 211});    // several runs of a preview, and an odd rest
    Parameter namesake("weight", {331, 211});  // as the pieces of GPT-2's attention are
    ShardedModel model({{"unit", {&weight, &namesake}}}, {}, {});
    Optimizer optimizer(model, {.kind = kind, .weight_decay = 0.1});
    Slice slice = model.slices()[0];
    slice.master.tensor().copy_(noise({weight.count()}, 0));
    slice.uses.fill_(1);
    slice.copy = at::empty_like(slice.master.tensor());
    for (const OptimizerStep step : {OptimizerStep{0.01, 0.37, 1}, {0.02, 1, 2}}) {
      slice.gradient.tensor().copy_(noise({weight.count()}, step.update));
      optimizer.preview(step, slice);
      EXPECT_FALSE(identical(slice.copy, slice.master.tensor()));
      optimizer.step(step);
      EXPECT_TRUE(identical(slice.copy, slice.master.tensor()));
    }
  }
}

using NextStep = TrainingTest;

TEST_F(NextStep, OverlapChangesNoBit) {
  for (const char* flags : {"", "--grad-wire fp8 --micro-batch 1", "--grad-wire int4 --dtype bf16",
                            "--lora-rank 2", "--freeze mlp"}) {
    // GPT-2 ties its head, and its query, key and value are three pieces of one tensor.
    for (const char* config : {"", R"("model_type": "gpt2", "hidden_size": 24,)"}) {
      const std::string job = fmt::format(
          "--steps 4 --optimizer adamw --lr 0.01 --clip 0.5 --bucket-mb 0.001 {}", flags);
      EXPECT_TRUE(
          same_training(train({3, job, config}), train({3, job + " --no-overlap", config}), 0))
          << flags << config;
    }
  }
}

TEST_F(NextStep, OverlapChangesNoBitOfQuantizedTensorParallelism) {
  const auto with = [&](const std::string& flags) {
    // Enough tokens for several rounds of each transfer.
    return train({2, "--tp 2 --batch 18 --steps 1 --wire 8bit" + flags, "",
                  std::vector<SampleShape>(18, {61, 40})});
  };
  EXPECT_TRUE(same_training(with(""), with(" --no-overlap"), 0));
}

// Reading the result fails if any two ranks hold different copies of a weight.
TEST_F(NextStep, TensorParallelCopiesStayEqualOnAQuantizedWire) {
  const Recipe recipe{4, "--tp 2 --steps 3 --grad-wire fp8", R"("num_key_value_heads": 1,)"};
  EXPECT_TRUE(train(recipe).column(&StepMetrics::loss).isfinite().all().item<bool>());
}

TEST(WeightChanges, LeaveOnlyAFractionOfOneStepBetweenTheCopyAndTheMasters) {
  for (const int zero : {1, 2}) {
    ToyJob job{{.ranks = 3, .zero = zero}, {dense_unit(20)}, {}, 30};
    job.settings = {.weights = {Wire::kInt4}};
    const at::Tensor start = first_toy_weights(job).at("A.0");
    const at::Tensor gradient = noise({20, 20}, 7);
    const at::Tensor change = 3 * kToyLearningRate * gradient;
    std::vector<at::Tensor> last_seen(3);
    job.script = [&](const Toy& toy) {
      const auto layer = [&](const Tensors& w, const at::Tensor& /*input*/) {
        last_seen[toy.replica] = w[0].detach().clone();
        return (w[0] * gradient).sum();
      };
      toy.backward(toy.run(0, {}, layer), true);
      const at::Tensor error = last_seen[toy.replica] - (start - (toy.step - 1) * change);
      EXPECT_LE((error.norm() / change.norm()).item<double>(), toy.step == 1 ? 0 : 0.15);
    };
    train_toy(job);
    EXPECT_TRUE(identical(last_seen[1], last_seen[0]));
    EXPECT_TRUE(identical(last_seen[2], last_seen[0]));
  }
}

TEST_F(NextStep, WeightChangesNeedAWholeCopy) {
  EXPECT_THAT(refusal_of([&] { job_of({2, "--zero 3 --weight-wire int4"}); }),
              HasSubstr("choose --zero 1 or 2"));
}

}  // namespace
}  // namespace farspan
