#include "train/run.h"

#include <algorithm>

#include "base/error.h"
#include "base/text.h"
#include "comm/collectives.h"
#include "data/cursor.h"
#include "plan/rate.h"
#include "store/export.h"
#include "store/resume.h"
#include "store/saver.h"
#include "train/agreement.h"
#include "train/display.h"
#include "train/trainer.h"

namespace farspan {
namespace {

constexpr int kMostNonFiniteSteps = 10;

RateSchedule schedule_of(const Options& options, int64_t decay_steps) {
  using enum RateSchedule::Kind;
  const std::string& name = options.lr_schedule;
  const RateSchedule::Kind falling = name == "linear" ? kLinear : kCosine;
  return {name == "constant" ? kConstant : falling, options.lr, options.lr_floor, options.warmup,
          decay_steps};
}

class Run {
 public:
  Run(const Job& job, const RunContext& context, Console& console)
      : job_(job),
        options_(job.options),
        context_(context),
        console_(console),
        groups_(Groups::make(job.layout, context.job, context.make_group)),
        output_(options_.out, context.job),
        trainer_(job, groups_) {}

  int train() {
    begin();
    Saver saver(output_, groups_, writers(),
                {options_.keep_checkpoints, job_.identity(Scope::kMathematics), job_.model.assets});
    const int signal = take_steps(saver);
    if (signal != 0) {
      console_.say(fmt::format("Stopped and saved at step {}. The same command goes on from there.",
                               progress_.step));
      return signal;
    }
    export_model(trainer_.model(), tensor_shapes(job_.model.config), job_.model.assets,
                 output_.model());
    barrier(groups_.job);
    console_.say(fmt::format("The model is in {}", output_.model().string()));
    return 0;
  }

 private:
  Group writers() const {
    std::vector<int> ranks;
    for (const Group::Member& member : groups_.job.members()) ranks.push_back(member.job_rank);
    return ranks.size() == 1 ? groups_.job : context_.make_group("checkpoints", ranks);
  }

  // Gives the model its values. Nothing in the output folder changes until all ranks have them.
  void begin() {
    std::vector<std::string> warnings = job_.warnings;
    std::optional<std::string> changes;
    bool had_moments = true;
    const std::optional<Progress> resumed =
        resume(output_, groups_.job, trainer_.optimizer().state(),
               {[&](const Manifest& manifest) {
                  changes = check_resume(job_, manifest);
                  had_moments = std::ranges::any_of(manifest.pieces, [](const StoredPiece& piece) {
                    return piece.role != Role::kWeight;
                  });
                },
                [&](const std::string& message) { warnings.push_back(message); }});
    progress_ = resumed.value_or(Progress{.decay_steps = job_.last_step()});
    if (options_.decay_steps > 0) progress_.decay_steps = options_.decay_steps;
    if (!had_moments && options_.optimizer != "sgd") progress_.updates = 0;
    if (progress_.row >= job_.data.size()) {  // of other data, after --force-resume
      ++progress_.epoch;
      progress_.row = 0;
    }
    if (changes) warnings.push_back("resuming although " + *changes);
    if (!resumed) start_afresh();
    if (progress_.step > job_.last_step()) {
      throw InputError(
          "{} is at step {} already, past this run's last step, {}; raise --steps or "
          "--epochs, or use farspan export",
          options_.out, progress_.step, job_.last_step());
    }

    show_summary(console_, job_, trainer_);
    for (const std::string& warning : warnings) console_.warn(warning);
    if (resumed) console_.say(fmt::format("Resuming from step {}.", progress_.step));
    if (groups_.job.rank() == 0) {
      Options record = options_;
      record.decay_steps = progress_.decay_steps;
      record.force_resume = false;
      replace_file(output_.folder() / "options.toml", show_options(record));
      metrics_.emplace(output_.metrics(), progress_.step);
    }
  }

  void start_afresh() {
    groups_.job.meter()->enter("load the model");
    const std::optional<std::string> failure = attempt_together(groups_.job, [&] {
      if (output_.is_keeper() && fs::exists(output_.model()) && !fs::is_empty(output_.model())) {
        throw InputError(
            "{} exists, and there is no checkpoint to go on from; move it away, or "
            "choose another --out",
            output_.model().string());
      }
      job_.model.fill(trainer_.model().slices(), options_.seed, *groups_.job.meter()->activity);
    });
    if (failure) throw InputError("{}", *failure);
  }

  int take_steps(Saver& saver) {
    const int64_t last = job_.last_step();
    const RateSchedule schedule = schedule_of(options_, progress_.decay_steps);
    const RowOrder order{job_.data.size(), static_cast<uint64_t>(options_.seed),
                         !options_.no_shuffle};
    const std::function<int()> stop_signal = context_.listen_for_stop();
    ProgressDisplay display(console_, progress_.step + 1, last);
    trainer_.forget_costs();

    while (progress_.step < last) {
      const int64_t step = ++progress_.step;
      Cursor cursor{progress_.epoch, progress_.row};
      StepOutcome outcome = trainer_.step({step, progress_.updates + 1, schedule.at(step),
                                           order.take(cursor, options_.batch), stop_signal});
      progress_.epoch = cursor.epoch;
      progress_.row = cursor.row;
      if (!outcome.metrics.skipped) ++progress_.updates;

      const auto due = [&](int64_t every) { return every > 0 && step % every == 0; };
      if (job_.held_out && (step == last || due(options_.eval_every))) {
        outcome.metrics.eval_loss = trainer_.evaluate(*job_.held_out);
      }
      if (metrics_) metrics_->append(outcome.metrics);
      display.show(outcome.metrics);
      judge(outcome, saver, step == last);

      saver.check();
      if (step == last || outcome.signal != 0) {
        saver.save(trainer_.optimizer().state(), progress_);
        if (step < last) return outcome.signal;
      } else if (due(options_.save_every) && non_finite_steps_ == 0) {
        // While gradients are not finite, a save could only push out the checkpoints that help.
        saver.start(trainer_.optimizer().state(), progress_);
      }
    }
    display.show_totals();
    return 0;
  }

  void judge(const StepOutcome& outcome, const Saver& saver, bool is_last) {
    const int64_t step = outcome.metrics.step;
    if (outcome.non_finite.empty()) {
      if (outcome.metrics.tokens == 0) {
        console_.warn(fmt::format("step {} has no supervised token, and changes nothing", step));
      } else {
        non_finite_steps_ = 0;
      }
      return;
    }
    // One bad batch at the end is bad luck; more mean that the model itself is of no use.
    if (++non_finite_steps_ >= (is_last ? std::min<int64_t>(2, step) : kMostNonFiniteSteps)) {
      saver.wait();
      throw Error(
          "the gradient was not finite in the last {} steps, up to step {} ({}); the run "
          "has diverged, so try a lower --lr",
          non_finite_steps_, step, outcome.non_finite);
    }
    console_.warn(fmt::format("step {} is skipped: its gradient is not finite ({})", step,
                              outcome.non_finite));
  }

  const Job& job_;
  const Options& options_;
  const RunContext& context_;
  Console& console_;
  Groups groups_;
  Output output_;
  Trainer trainer_;
  Progress progress_;
  std::optional<MetricsFile> metrics_;
  int64_t non_finite_steps_ = 0;  // in a row
};

}  // namespace

int run_training(const Job& job, const RunContext& context, Console& console) {
  check_ranks_agree(job, context.job);
  return Run(job, context, console).train();
}

}  // namespace farspan
