#include "engine/training.h"

#include <fmt/ranges.h>

#include <sstream>

#include "base/hash.h"
#include "data/cursor.h"
#include "engine/star.h"
#include "engine/two_sites.h"
#include "frontends/cli/resolve.h"
#include "frontends/cli/site_job.h"
#include "models/native/decoder.h"
#include "train/run.h"
#include "train/trainer.h"

namespace farspan {
namespace {

// Twelve heads can be split 2, 3 and 4 ways, and the other sizes none of them evenly. Weights are
// large enough for every tensor's gradient to matter. In JSON the last of two equal keys counts.
std::string small_config(const std::string& changes) {
  return R"({"vocab_size": 257, "hidden_size": 16, "intermediate_size": 23, "num_hidden_layers": 2,
             "num_attention_heads": 12, "head_dim": 4, "initializer_range": 0.2,
             "model_type": "llama", )" +
         changes + R"( "use_cache": true})";
}

// Rows of one shape are equal. The last label of each is the last id of the vocabulary.
std::string jsonl_of(const std::vector<SampleShape>& samples) {
  std::string text;
  for (const auto& [tokens, supervised] : samples) {
    std::vector<int64_t> ids;
    ids.reserve(tokens + 1);
    for (int64_t i = 0; i < tokens; ++i) ids.push_back(mix(mix(tokens, supervised), i) % 257);
    ids.push_back(256);
    std::vector<int64_t> labels = ids;
    std::fill(labels.begin(), labels.end() - supervised, kIgnored);
    text += fmt::format("{{\"input_ids\": {}, \"labels\": {}}}\n", ids, labels);
  }
  return text;
}

void apply_flags(Options& options, const std::string& flags) {
  std::istringstream words(flags);
  for (std::string flag; words >> flag;) {
    const Option* option = find_option(flag.substr(2));
    if (option == nullptr) throw Error("there is no option {}", flag);
    std::string value = "true";
    if (!option->is_switch()) words >> value;
    option->set(options, {value}, flag);
  }
}

const Gpus* gpus_of(const Recipe& recipe) {
  return recipe.on_cpu ? nullptr : TrainingTest::gpus;
}

Cluster cluster_of(const Recipe& recipe, std::vector<int> hosts) {
  Cluster cluster(std::move(hosts));
  if (const Gpus* gpus = gpus_of(recipe)) {
    cluster.use(*gpus);
  } else if (recipe.on_nccl) {
    cluster.offer_nccl_collectives();
  }
  return cluster;
}

Cluster cluster_of(const Recipe& recipe) {
  return cluster_of(recipe, recipe.hosts.empty() ? first_ranks(recipe.ranks) : recipe.hosts);
}

std::vector<StepOutcome> take_steps(const Recipe& recipe, const Job& job, Trainer& trainer,
                                    int rank) {
  trainer.reset_costs();  // as a run does, so that the first step does not count the set-up
  std::vector<StepOutcome> outcomes;
  Cursor cursor;
  const SampleOrder order{job.data ? job.data->size() : 1, 0, /*shuffle=*/false};
  for (int64_t step = 1, update = 1; step <= job.run.last_step; ++step) {
    for (const Poison& poison : recipe.poisons) {
      if (poison.step != step || poison.rank != rank) continue;
      dynamic_cast<Decoder&>(trainer.stage())
          .weights()
          .blocks[1]
          .mlp_out.weight->gradient()[0][0]
          .fill_(poison.value);
    }
    StepOutcome& outcome = outcomes.emplace_back(
        trainer.step({step, update, job.update.schedule.peak, order.take(cursor, job.batch.size)}));
    if (!outcome.metrics.skipped) ++update;
    if (recipe.evaluates) outcome.metrics.eval_loss = trainer.evaluate(job.data);
  }
  trainer.finish_update();
  return outcomes;
}

std::string shared_facts(const std::vector<StepOutcome>& outcomes) {
  std::string text;
  for (const StepOutcome& outcome : outcomes) {
    const StepMetrics& metrics = outcome.metrics;
    text += fmt::format("{} {} {} {} {} {}\n", metrics.loss, metrics.grad_norm, metrics.tokens,
                        metrics.skipped, metrics.eval_loss.value_or(0), outcome.non_finite);
  }
  return text;
}

}  // namespace

Named Trained::changes() const {
  Named result;
  for (const auto& [name, last] : weights) result[name] = last - first_weights.at(name);
  return result;
}

at::Tensor Trained::column(double StepMetrics::* field) const {
  std::vector<double> values;
  values.reserve(steps.size());
  for (const StepMetrics& step : steps) values.push_back(step.*field);
  return at::tensor(values);
}

Job TrainingTest::job_of(const Recipe& recipe) const {
  return resolve_job(inputs_of(recipe));
}

JobInputs TrainingTest::inputs_of(const Recipe& recipe, SiteRole site) const {
  const std::string config = small_config(recipe.config);
  const ModelSource model{Engines().read(config, "config.json"), {{"config.json", config}}};
  Options options;
  options.on_gpus = gpus_of(recipe) != nullptr ? static_cast<bool>(gpus->nccl_on) : recipe.on_nccl;
  options.model = "small";
  options.out = folder_ / "out";
  if (recipe.cloud_ranks > 0) {
    options.key = "made by run_two_sites";
    (site == SiteRole::kCloud ? options.listen : options.cloud) = "localhost:1";
  }
  if (site == SiteRole::kCloud) {
    options.command = Command::kCloud;
    apply_flags(options, recipe.cloud_flags);
    return make_inputs(options, check_options(options, recipe.cloud_ranks), model);
  }
  options.data = {write("rows.jsonl", jsonl_of(recipe.samples))};
  apply_flags(options, fmt::format("--steps 2 --batch 8 --seq-len 64 --optimizer sgd --lr {} "
                                   "--lr-schedule constant --clip 0 --no-shuffle {}",
                                   kDecoderLearningRate, recipe.flags));
  JobInputs inputs = make_inputs(options, check_options(options, recipe.ranks), model);
  inputs.data.emplace(
      DataSource{.files = {options.data[0]},
                 .sequence_length = inputs.options.seq_len,
                 .vocabulary = model.architecture->vocab_size,
                 .cache = folder_ / fmt::format("cache-{}", hash_text(jsonl_of(recipe.samples)))});
  return inputs;
}

Trained TrainingTest::train(const Recipe& recipe) const {
  const JobInputs own = inputs_of(recipe);
  Trained result{cluster_of(recipe)};
  const int ranks = recipe.ranks + recipe.cloud_ranks;
  std::vector<std::vector<StatePart>> first(ranks);
  std::vector<std::vector<StatePart>> last(ranks);
  std::vector<std::vector<StepOutcome>> outcomes(ranks);
  const auto serve = [&](const Job& job, const Rank& rank, const Site& site) {
    const int index = rank.index + (job.data ? 0 : recipe.ranks);
    Trainer trainer(job, Mesh::make(rank.context, job.parallel.layout, rank.world, rank.make_group),
                    site);
    job.model.source.fill(trainer.model().slices(), job.run.seed, *rank.context.activity());
    if (Synchronizer* other = trainer.synchronizer()) other->join(trainer.optimizer().state());
    first[index] = snapshot(trainer.optimizer().state());
    outcomes[index] = take_steps(recipe, job, trainer, index);
    last[index] = snapshot(trainer.optimizer().state());
  };
  if (recipe.sync_every) {
    run_star(result.cluster, resolve_job(own), *recipe.sync_every, folder_ / "star",
             [&](const Rank& rank, const Site& site) { serve(resolve_job(own), rank, site); });
  } else if (recipe.cloud_ranks == 0) {
    result.cluster.run(
        [&](const Rank& rank) { serve(resolve_job(own), rank, Site(rank.context, rank.world)); });
  } else {
    const JobInputs far = inputs_of(recipe, SiteRole::kCloud);
    run_two_sites(result.cluster, cluster_of(recipe, first_ranks(recipe.cloud_ranks)), folder_,
                  [&](const Rank& rank, const Peer& peer) {
                    const SiteJob agreed = agree_on_job(is_cloud(peer) ? far : own, peer);
                    serve(agreed.job, rank, *agreed.site);
                  });
  }
  for (int rank = 0; rank < ranks; ++rank) {
    const int leader = rank < recipe.ranks ? 0 : recipe.ranks;
    EXPECT_EQ(shared_facts(outcomes[rank]), shared_facts(outcomes[leader]));
    EXPECT_EQ(outcomes[rank].back().metrics.skipped, outcomes[0].back().metrics.skipped);
  }
  for (const StepOutcome& outcome : outcomes[0]) {
    result.steps.push_back(outcome.metrics);
    result.blames.push_back(outcome.non_finite);
  }
  result.first_weights = assemble(first);
  result.weights = assemble(last);
  result.second_moments = assemble(last, StateRole::kSecondMoment);
  return result;
}

std::vector<std::string> TrainingTest::run_to_the_end(const Recipe& recipe) const {
  const Job job = job_of(recipe);
  return cluster_of(recipe).errors_of([&](const Rank& rank) {
    Console console(/*muted=*/true);
    RunObserver nobody;
    run_training(job, Site(rank.context, rank.world),
                 {rank.make_group, [] { return [] { return 0; }; }}, nobody, console);
  });
}

AssertionResult TrainingTest::matches_one_rank(const Recipe& recipe,
                                               const std::string& layout_flags) const {
  Recipe split = recipe;
  split.flags += " " + layout_flags;
  const Recipe alone{
      .flags = recipe.flags, .config = recipe.config, .samples = recipe.samples, .on_cpu = true};
  return same_training(train(split), train(alone))
         << fmt::format(" ({} ranks, {})", split.ranks, split.flags);
}

AssertionResult same_training(const Trained& actual, const Trained& expected, double tolerance) {
  // A change is also rounded into its weight, which is near 1 at most, once a step in each run.
  const double slack = tolerance > 0 ? FLT_EPSILON * std::ssize(expected.steps) : 0;
  AssertionResult result = identical(actual.first_weights, expected.first_weights) << " (start)";
  for (const auto field : {&StepMetrics::loss, &StepMetrics::grad_norm}) {
    if (!result) break;
    result = agree(actual.column(field), expected.column(field), tolerance)
             << (field == &StepMetrics::loss ? " (losses)" : " (norms)");
  }
  return result ? agree(actual.changes(), expected.changes(), tolerance, slack) : result;
}

}  // namespace farspan
