#include "train/run.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "sites/paired_resume.h"
#include "train/best_model.h"
#include "train/completion.h"
#include "train/divergence.h"
#include "train/result.h"
#include "train/run_saver.h"
#include "train/start.h"

namespace farspan {
namespace {

// Thrown on every rank of the job, to leave an evaluation for a stop signal.
struct StopRequest : std::exception {};

class Run {
 public:
  Run(const Job& job, const Site& site, const RunHooks& hooks, RunObserver& observer,
      Console& console)
      : job_(job),
        hooks_(hooks),
        observer_(observer),
        console_(console),
        site_(site),
        mesh_(Mesh::make(site_.context(), job.parallel.layout, site_.ranks(), hooks.make_group)),
        output_(job_.run.out, mesh_.world),
        trainer_(job, mesh_, site_) {}

  Ending train() {
    const Start start = find_start(job_, output_, site_, trainer_);
    begin(start);
    RunSaver saver(job_, output_, site_, trainer_, writers(), start.saved_step);
    const Ending ending = saving_on_failure(saver, [&] {
      saver.begin(progress_);
      if (job_.run.evaluates_first) progress_.step == 0 ? evaluate_first() : redo_lost_evaluation();
      if (job_.run.traces) start_trace();
      const Ending reached = take_steps(saver);
      if (job_.run.traces) write_trace();
      return reached;
    });
    if (!ending.finished && site_.save_mode() == SaveMode::kAtCoordinator) {
      console_.say(
          fmt::format("Left the run at step {}. The same command joins it again.", progress_.step));
      return ending;
    }
    if (!ending.finished) {
      console_.say(fmt::format("Stopped and saved at step {}. {}", progress_.step,
                               ending.signal != 0 ? "The same command goes on from there."
                                                  : "The other site was told to stop."));
      return ending;
    }
    compare_held_out_losses();
    output_.check_lock();
    const std::string result = write_result(job_, trainer_.model(), output_, site_);
    if (mesh_.world.rank() == 0) mark_complete(job_);
    console_.say(result);
    return ending;
  }

 private:
  Group writers() const {
    std::vector<int> ranks;
    for (const Group::Member& member : mesh_.world.members()) ranks.push_back(member.world_rank);
    return ranks.size() == 1 ? mesh_.world
                             : hooks_.make_group("checkpoints", ranks, GroupUse::kHostTransfers);
  }

  // A run that must end saves first, if its state is sound.
  Ending saving_on_failure(RunSaver& saver, const std::function<Ending()>& work) {
    Rescue& rescue = *hooks_.rescue;
    // The first release would have no half to match one that is saved out of turn.
    if (site_.save_mode() == SaveMode::kWhole || site_.save_mode() == SaveMode::kHalves)
      rescue.arm(saver.writer(), mesh_, trainer_.optimizer().state(), trainer_.gradients());
    const auto disarm = c10::make_scope_exit([&] { rescue.disarm(); });
    try {
      return work();
    } catch (const PeerLost&) {
      if (non_finite_steps_ > 0) {
        saver.wait();
      } else if (saver.save_own_half(progress_, pending_)) {
        console_.say(
            fmt::format("The other site is lost. This one has saved step {}.", progress_.step));
      }
      throw;
    } catch (const SaveError&) {
      throw;
    } catch (const std::exception& error) {
      const bool is_symptom = dynamic_cast<const TransferError*>(&error) != nullptr ||
                              dynamic_cast<const c10::DistError*>(&error) != nullptr;
      if (!is_symptom) try_to_finish_update();
      rescue.on_exception(is_symptom);
      throw;
    }
  }

  // The other ranks are alive, and are already sending what the update lacks.
  void try_to_finish_update() {
    try {
      trainer_.finish_update();
    } catch (const std::exception& error) {
      console_.warn(fmt::format("step {} could not be finished: {}", progress_.step, error.what()));
    }
  }

  void begin(const Start& start) {
    progress_ = start.progress;
    output_.check_lock();
    observer_.on_start(progress_, trainer_.state_bytes());
    for (const std::string& warning : start.warnings) console_.warn(warning);
    if (progress_.step > 0) console_.say(fmt::format("Resuming from step {}.", progress_.step));
    if (mesh_.world.rank() == 0) {
      if (!job_.run.trace_file.empty())
        make_folder(fs::absolute(job_.run.trace_file).parent_path());
      metrics_.emplace(output_.metrics(), progress_.step,
                       job_.held_out ? job_.held_out->fingerprint() : 0);
      // A site that has missed the last steps of its star needs a line for its held-out loss.
      metrics_->restore(progress_.step, start.last_metrics,
                        trainer_.synchronizer() != nullptr && progress_.step == job_.run.last_step);
      if (const int64_t reached = metrics_->step_reached(); reached > 0 && progress_.step == 0) {
        console_.warn(
            fmt::format("an earlier start reached step {} and left no checkpoint, so this one "
                        "begins again at step "
                        "1; --save-minutes sets how much can be lost",
                        reached));
      }
      clear_completion(job_);
    }
    if (job_.run.keep_best) best_.emplace(job_, output_, site_, /*resumed=*/progress_.step > 0);
  }

  void evaluate_first() {
    initial_loss_ = trainer_.evaluate(job_.held_out);
    if (initial_loss_)
      console_.say(
          fmt::format("Before the first step, the held-out loss is {:.4f}.", *initial_loss_));
  }

  // A step is saved before it is evaluated, so the start that saved it may not have come that far.
  void redo_lost_evaluation() {
    const int64_t step = progress_.step;
    if (!evaluates_after(step - 1, step) ||
        !site_.any(job_.held_out && metrics_ && metrics_->lacks_held_out_loss(step)))
      return;
    if (const std::optional<double> loss = evaluate())
      console_.say(fmt::format("At step {}, the held-out loss is {:.4f}.", step, *loss));
  }

  // Whether an evaluation is due on going from one step to a later one.
  bool evaluates_after(int64_t before, int64_t step) const {
    const int64_t every = job_.run.eval_every;
    return job_.run.evaluates &&
           (step == job_.run.last_step || (every > 0 && step / every > before / every));
  }

  // Of the step that was logged last.
  std::optional<double> evaluate() {
    const std::optional<double> loss = trainer_.evaluate(job_.held_out, [&](int64_t /*samples*/) {
      if (stop_signal_ && site_.save_mode() != SaveMode::kHalvesByStep &&
          site_.any(stop_signal_() != 0))
        throw StopRequest();
    });
    output_.check_lock();

    if (best_) {
      best_->offer(trainer_.model(), progress_.step, loss);
      trainer_.reset_costs();
    }
    // This comes last, because a step that has its loss is not evaluated again.
    if (metrics_ && loss) metrics_->add_held_out_loss(*loss);
    return loss;
  }

  void compare_held_out_losses() const {
    if (!metrics_ || metrics_->held_out_losses().size() < 2) return;
    const std::vector<HeldOutLoss>& losses = metrics_->held_out_losses();
    if (losses.back().step != progress_.step) return;
    const HeldOutLoss first = losses.front();
    std::string text = fmt::format("Held-out loss went from {:.4f}{} to {:.4f}", first.loss,
                                   first.step > 0 ? fmt::format(" at step {}", first.step) : "",
                                   losses.back().loss);
    const HeldOutLoss lowest = std::ranges::min(losses, {}, &HeldOutLoss::loss);
    if (const auto kept = best_ ? best_->kept() : std::nullopt) {
      text += fmt::format("; {} has step {}, with {:.4f}", output_.best().string(), kept->step,
                          kept->loss);
    } else if (lowest.step > 0 && lowest.loss < losses.back().loss) {
      text += fmt::format("; it was lowest at step {}, with {:.4f}, which --keep-best would keep",
                          lowest.step, lowest.loss);
    }
    console_.say(text + ".");
  }

  void start_trace() const {
    site_.barrier();
    mesh_.context.trace().start();
  }

  void write_trace() const {
    const RankTraces traces = site_.collect_traces();
    if (traces.empty() || mesh_.world.rank() != 0) return;
    replace_file(fs::absolute(job_.run.trace_file), trace_json(traces));
    console_.say(
        fmt::format("The trace is in {}; ui.perfetto.dev opens it.", job_.run.trace_file.string()));
  }

  StepOutcome take_step(const SaveStatus& saves) {
    Progress next = progress_;
    const int64_t step = ++next.step;
    Rescue& rescue = *hooks_.rescue;
    const auto on_gradient = [&](const StepStatistics& site) {
      if (site_.save_mode() != SaveMode::kHalves) return;
      pending_ = {progress_.pair.history, site.grad_norm.value_or(0), site.supervised > 0,
                  /*has_gradient=*/true};
      rescue.on_gradient(*pending_);
    };
    StepInput input{step,
                    next.updates + 1,
                    job_.update.schedule.over(next.decay_steps).at(step),
                    take_samples(job_, next),
                    stop_signal_,
                    saves,
                    on_gradient,
                    [&] { rescue.begin_update(); }};
    if (Progress after = next; job_.images.prefetch && step < job_.run.last_step)
      input.next_samples = take_samples(job_, after);
    StepOutcome outcome = trainer_.step(input);
    next.step = outcome.metrics.step;
    if (!outcome.metrics.skipped) ++next.updates;
    if (const std::optional<PairMark> mark = std::exchange(pending_, std::nullopt))
      next.pair = {extend_history(mark->history, outcome.digest), mark->grad_norm,
                   mark->supervised};
    progress_ = next;
    if (step == 1) outcome.metrics.initial_eval_loss = initial_loss_;
    trainer_.when_updated([this, &rescue, next, outcome] {
      // While gradients are not finite, a save could only hide the checkpoints that help.
      rescue.end_update(outcome.non_finite.empty()
                            ? std::optional(Rescue::Step{next, outcome.metrics})
                            : std::nullopt);
      if (metrics_) metrics_->write(outcome.metrics);
    });
    return outcome;
  }

  Ending take_steps(RunSaver& saver) {
    stop_signal_ = hooks_.listen_for_stop();
    trainer_.reset_costs();

    bool due_by_step = false;
    while (progress_.step < job_.run.last_step) {
      const int64_t before = progress_.step;
      StepOutcome outcome = take_step(saver.status());
      const int64_t step = progress_.step;
      const bool is_last = step == job_.run.last_step;
      const bool evaluates = evaluates_after(before, step) && (is_last || !outcome.stops);
      if (!evaluates) observer_.on_step(outcome.metrics);
      check_divergence(outcome, saver, is_last);

      due_by_step = due_by_step || (job_.run.save_every > 0 && step % job_.run.save_every == 0);
      const bool due_by_clock = saver.on_step(outcome.saves);
      if (is_last || outcome.stops) {
        trainer_.finish_update();
        saver.save(progress_);
        if (!is_last) return {false, outcome.signal};
      } else if ((due_by_step || due_by_clock) && non_finite_steps_ == 0) {
        trainer_.finish_update();
        saver.start(progress_, /*must_be_mirrored=*/std::exchange(due_by_step, false));
      }

      // This comes after the save, since an evaluation may be long, or run out of memory.
      if (evaluates && !evaluate_step(outcome.metrics)) return stop_in_evaluation(saver);
    }
    observer_.on_last_step_done();
    return {true, 0};
  }

  // Returns false if a stop signal has cut it short. The next start then does it again.
  bool evaluate_step(StepMetrics& metrics) {
    try {
      metrics.eval_loss = evaluate();
    } catch (const StopRequest&) {
      return false;
    }
    observer_.on_step(metrics);
    return true;
  }

  Ending stop_in_evaluation(RunSaver& saver) {
    trainer_.model().wait_and_reshard();
    saver.save(progress_);
    const auto signals = all_gather_numbers(mesh_.world, {static_cast<double>(stop_signal_())});
    return {false, static_cast<int>(std::ranges::max(signals)[0])};
  }

  void check_divergence(const StepOutcome& outcome, const RunSaver& saver, bool is_last) {
    const int64_t step = outcome.metrics.step;
    if (outcome.non_finite.empty()) {
      if (outcome.metrics.skipped) {
        console_.warn(fmt::format("step {} has no supervised token, and changes nothing", step));
      } else {
        non_finite_steps_ = 0;
      }
      return;
    }
    if (has_diverged(++non_finite_steps_, step, is_last)) {
      saver.wait();
      throw_diverged(non_finite_steps_, step, outcome.non_finite);
    }
    console_.warn(fmt::format("step {} is skipped: its gradient is not finite ({})", step,
                              outcome.non_finite));
  }

  const Job& job_;
  const RunHooks& hooks_;
  RunObserver& observer_;
  Console& console_;
  const Site& site_;
  Mesh mesh_;
  Output output_;
  Trainer trainer_;
  Progress progress_;                // as of the last completed step
  std::optional<PairMark> pending_;  // from when a gradient is complete until its step is
  std::function<int()> stop_signal_;
  std::optional<MetricsFile> metrics_;
  std::optional<BestModel> best_;
  std::optional<double> initial_loss_;  // on the held-out data
  int64_t non_finite_steps_ = 0;        // in a row
};

void run_evaluation(const Job& job, const Site& site, const RunHooks& hooks, Console& console) {
  Trainer trainer(
      job, Mesh::make(site.context(), job.parallel.layout, site.ranks(), hooks.make_group), site);
  site.context().enter("load the model");
  job.model.source.fill(trainer.model().slices(), job.run.seed, *site.context().activity());
  for (const std::string& warning : job.warnings) console.warn(warning);
  const int64_t total = job.data ? job.data->size() : 0;
  const std::optional<double> loss = trainer.evaluate(job.data, [&](int64_t samples) {
    if (job.data) console.status(fmt::format("Evaluating: {} of {} samples", samples, total));
  });
  if (loss && std::isnan(*loss))
    throw InputError("there is no loss: no token of --data is supervised, or the model gives NaN");
  console.say(
      loss ? fmt::format("loss {:.6f}  perplexity {:.4f}  rows {}", *loss, std::exp(*loss), total)
           : "The edge has its result.");
}

}  // namespace

Ending run_training(const Job& job, const Site& site, const RunHooks& hooks, RunObserver& observer,
                    Console& console) {
  if (job.run.trains) return Run(job, site, hooks, observer, console).train();
  run_evaluation(job, site, hooks, console);
  return {true, 0};
}

}  // namespace farspan
