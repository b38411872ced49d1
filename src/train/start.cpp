#include "train/start.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "checkpoint/resume.h"
#include "checkpoint/saver.h"
#include "sites/paired_resume.h"
#include "train/agreement.h"

namespace farspan {
namespace {

// What an earlier start has left to train on from.
fs::path result_in(const Output& output) {
  for (const fs::path& folder : {output.adapter(), output.model()}) {
    if (fs::exists(folder)) return folder;
  }
  return output.folder();
}

class Starter final : public ResumingRun {
 public:
  Starter(const Job& job, const Output& output, const Site& site, Trainer& trainer)
      : job_(job), output_(output), site_(site), trainer_(trainer) {}

  Start run() {
    if (Synchronizer* synchronizer = trainer_.synchronizer()) return join(*synchronizer);
    check_room_for_checkpoint(output_, trainer_.model().mesh(), trainer_.optimizer().state(),
                              bytes_with_mirror(), job_.run.last_step, job_.run.keep_checkpoints);
    site_.resume(output_, *this, warnings_);
    trainer_.model().clear_gradients();
    if (!resumed_) check_for_earlier_result();
    load_model(/*from_scratch=*/!resumed_);

    Progress progress = resumed_.value_or(Progress{.decay_steps = job_.run.last_step});
    adjust_to_job(job_, progress);
    if (const auto warning = warn_of_schedule(job_, output_, progress))
      warnings_.push_back(*warning);
    // These two happen only with --force-resume.
    if (!had_optimizer_state_ && job_.update.optimizer.kind != OptimizerSpec::Kind::kSgd)
      progress.updates = 0;
    if (job_.data && progress.row >= job_.data->size()) {
      ++progress.epoch;
      progress.row = 0;
    }
    if (changes_) warnings_.push_back("resuming although " + *changes_);
    if (site_.save_mode() != SaveMode::kHalves) progress.pair = {};
    return {progress, saved_step_, resumed_ ? last_metrics_ : std::nullopt, warnings_};
  }

  Progress load(int64_t up_to) override {
    resumed_.reset();
    saved_step_ = 0;
    resumed_ = read_checkpoint(up_to);
    if (!resumed_) return {};
    saved_step_ = resumed_->step;
    if (resumed_->pair.needs_gradient()) resumed_->pair.has_gradient = read_gradients(saved_step_);
    return *resumed_;
  }

  void complete_step(const StepStatistics& edge, const StepStatistics& cloud,
                     uint64_t digest) override {
    Progress progress = resumed_.value_or(Progress{});
    const int64_t step = ++progress.step;
    const double learning_rate = job_.update.schedule.over(progress.decay_steps).at(step);
    const StepStatistics both = combine(edge, cloud, job_.update.norm_type);
    const StepInput input{step, progress.updates + 1, learning_rate, take_samples(job_, progress)};
    const bool skipped = !trainer_.complete_step(input, both);
    if (!skipped) ++progress.updates;
    // The step's loss and costs were never recorded.
    last_metrics_ = encode_metrics({.step = step,
                                    .loss = NAN,
                                    .grad_norm = both.grad_norm.value_or(0),
                                    .lr = learning_rate,
                                    .skipped = skipped});
    progress.pair.history = extend_history(progress.pair.history, digest);
    progress.pair.has_gradient = false;
    resumed_ = progress;
  }

 private:
  // An edge with a mirror stores the state of the whole model.
  double bytes_with_mirror() const {
    if (site_.mirror() == nullptr || !job_.data) return 0;
    const StateFormats formats =
        StoragePolicy::of({.dtype = job_.model.dtype, .storage = job_.model.storage}, 1, {})
            .formats[kMatrices];
    std::vector<StorageFormat> copies{formats.master};
    if (job_.update.optimizer.kind == OptimizerSpec::Kind::kAdamW)
      copies.insert(copies.end(), {formats.first_moment, formats.second_moment});
    if (job_.parallel.wire(TensorKind::kWeights) == Wire::kInt4)
      copies.push_back(StorageFormat::kPlain);
    double bytes = 0;
    for (const StorageFormat format : copies)
      bytes += stored_bytes(format, job_.model.trained_parameters());
    return bytes;
  }

  std::optional<Progress> read_checkpoint(int64_t up_to) {
    const auto admit = [&](const Manifest& manifest) {
      changes_ = check_resume(job_, manifest);
      const auto metrics = manifest.settings.find(kMetricsSetting);
      last_metrics_ =
          metrics == manifest.settings.end() ? std::nullopt : std::optional(metrics->second);
      had_optimizer_state_ = std::ranges::any_of(manifest.pieces, [](const StoredPiece& piece) {
        return piece.role == StateRole::kFirstMoment;
      });
    };
    return resume(output_, trainer_.model().mesh(), trainer_.optimizer().state(),
                  {admit, [&](const std::string& message) { warnings_.push_back(message); }},
                  up_to);
  }

  // Returns false if they are damaged, or if only some of the survivors of a failure had theirs.
  bool read_gradients(int64_t step) const {
    try {
      const ResumeHooks hooks{[](const Manifest&) {}, [](const std::string&) {}};
      const std::optional<Progress> read =
          resume(output_, trainer_.model().mesh(), trainer_.gradients(), hooks, step);
      return read && read->step == step;
    } catch (const InputError&) {
      return false;
    }
  }

  // The other sites wait for this one only once it has loaded the model.
  Start join(Synchronizer& synchronizer) const {
    load_model(/*from_scratch=*/true);
    auto [progress, samples] = synchronizer.join(trainer_.optimizer().state());
    if (progress.step == 0) check_for_earlier_result();
    progress.decay_steps = job_.update.schedule.decay_steps;
    const int64_t size = job_.data ? job_.data->size() : 1;
    progress.epoch = samples / size;
    progress.row = samples % size;
    return {progress, progress.step, std::nullopt, warnings_};
  }

  // A cloud goes on after a refusal, so every rank must make it.
  void refusing_together(const std::function<void()>& work) const {
    if (const std::optional<std::string> failure = attempt_together(site_.ranks(), work))
      throw InputError("{}", *failure);
  }

  void check_for_earlier_result() const {
    refusing_together([&] {
      if (output_.is_writer()) check_no_result(output_);
    });
  }

  // Checkpoints do not hold frozen weights.
  void load_model(bool from_scratch) const {
    site_.context().enter("load the model");
    refusing_together([&] {
      std::vector<Slice> slices = trainer_.model().slices();
      if (from_scratch) {
        for (const StatePart& part : trainer_.optimizer().state()) part.values.zero();
      } else {
        std::erase_if(slices, [](const Slice& slice) { return slice.gradient.defined(); });
      }
      job_.model.source.fill(slices, job_.run.seed, *site_.context().activity());
    });
    refusing_together([&] { check_replicas_agree(job_.model.source, trainer_.model()); });
  }

  const Job& job_;
  const Output& output_;
  const Site& site_;
  Trainer& trainer_;
  std::vector<std::string> warnings_ = job_.warnings;
  std::optional<Progress> resumed_;
  int64_t saved_step_ = 0;
  std::optional<std::string> last_metrics_;
  std::optional<std::string> changes_;
  bool had_optimizer_state_ = true;
};

}  // namespace

void check_no_result(const Output& output) {
  for (const fs::path& result : {output.model(), output.adapter()}) {
    if (!fs::exists(result) || fs::is_empty(result)) continue;
    throw InputError(
        "{} exists, and there is no checkpoint to go on from; move it away, or choose another "
        "--out",
        result.string());
  }
}

void adjust_to_job(const Job& job, Progress& progress) {
  if (progress.step > job.run.last_step) {
    throw InputError(
        "{} is at step {} already, past this run's last step, {}; raise --steps or --epochs, or "
        "use farspan export",
        job.run.out.string(), progress.step, job.run.last_step);
  }
  if (job.update.schedule.decay_steps > 0) progress.decay_steps = job.update.schedule.decay_steps;
}

std::optional<std::string> warn_of_schedule(const Job& job, const Output& output,
                                            const Progress& progress) {
  const LrSchedule schedule = job.update.schedule.over(progress.decay_steps);
  const int64_t last = job.run.last_step;
  if (schedule.kind == LrSchedule::Kind::kConstant) return std::nullopt;
  if (schedule.warmup >= schedule.decay_steps && schedule.warmup < last) {
    return fmt::format(
        "the learning rate will drop to its floor at once after --warmup {}, since "
        "--decay-steps is {}; raise that{}",
        schedule.warmup, schedule.decay_steps, progress.step > 0 ? ", with --force-resume" : "");
  }
  const bool is_cloud = !job.data && job.parallel.placement.has_remote_stages();
  if (is_cloud || progress.step == 0 || progress.step >= last || schedule.decay_steps >= last)
    return std::nullopt;
  return fmt::format(
      "the schedule ends at step {}, so the steps from there to {} run at the floor of the "
      "learning rate, {:.2e}; to start a new schedule, give --model {} with another --out, or "
      "stretch this one with --decay-steps {} --force-resume",
      schedule.decay_steps, last, schedule.at(last + 1), result_in(output).string(), last);
}

Start find_start(const Job& job, const Output& output, const Site& site, Trainer& trainer) {
  return Starter(job, output, site, trainer).run();
}

}  // namespace farspan
