#include "train/run_saver.h"

#include <algorithm>

#include <utility>

#include "sites/mirror.h"
#include "train/result.h"

namespace farspan {
namespace {

Saver::Settings saver_settings(const Job& job, const Site& site, int64_t saved_step) {
  // A site cannot tell whether the other's newest half can be read, so each keeps the one before.
  const int64_t least = site.save_mode() == SaveMode::kWhole ? 1 : 2;
  return {{job.settings, checkpoint_assets(job), site.save_mode() == SaveMode::kHalves},
          {std::max(job.run.keep_checkpoints, least), site.mirror() != nullptr},
          saved_step};
}

}  // namespace

RunSaver::RunSaver(const Job& job, const Output& output, const Site& site, Trainer& trainer,
                   Group writers, int64_t saved_step)
    : job_(job),
      output_(output),
      site_(site),
      trainer_(trainer),
      saver_(output, trainer.model().mesh(), std::move(writers),
             saver_settings(job, site, saved_step)),
      saved_step_(saved_step) {}

void RunSaver::begin(const Progress& progress) {
  if (progress.step == 0 || !saves_here()) return;
  if (progress.step > saved_step_) {
    saver_.save(trainer_.optimizer().state(), progress);
    note_save(progress.step);
  }
  if (saves_halves()) site_.barrier();
  confirm();
  start_copy();
  if (progress.step == job_.run.last_step) finish_copies();
}

SaveStatus RunSaver::status() const {
  output_.check_lock();
  const bool is_writing = saver_.is_busy();
  const bool is_mirroring = site_.mirror() != nullptr && site_.mirror()->is_busy();
  const std::chrono::duration<double> age = std::chrono::steady_clock::now() - saved_at_;
  const bool is_old = job_.run.save_seconds > 0 && age.count() >= job_.run.save_seconds;
  // A save by the clock waits for the last one to settle, so that it never stalls training.
  return {is_old && confirmed_ && !is_writing, is_mirroring, is_writing ? 0 : saved_step_};
}

bool RunSaver::on_step(const SaveStatus& job) {
  if (!confirmed_ && job.saved_step == saved_step_) confirm();
  if (confirmed_ && !job.mirroring) start_copy();
  return job.due && site_.save_mode() != SaveMode::kHalvesByStep;
}

void RunSaver::start(const Progress& progress, bool must_be_mirrored) {
  settle();
  if (must_be_mirrored) finish_copies();
  saver_.start(trainer_.optimizer().state(), progress);
  note_save(progress.step);
  must_be_mirrored_ = must_be_mirrored;
}

// A machine that is being taken away has only seconds, so no copy is awaited before the write.
void RunSaver::save(const Progress& progress) {
  if (!saves_here()) return;
  settle();
  if (progress.step > saved_step_) {
    saver_.save(trainer_.optimizer().state(), progress);
    note_save(progress.step);
    if (saves_halves()) settle();
  }
  finish_copies();
}

bool RunSaver::save_own_half(Progress progress, const std::optional<PairMark>& pending) {
  saver_.wait();
  const bool can_save = saves_halves() && progress.step > 0;
  if (can_save && progress.step > saved_step_) {
    std::vector<StatePart> state = trainer_.optimizer().state();
    if (pending && site_.has_reported_step()) {
      progress.pair = *pending;
      if (pending->needs_gradient())
        std::ranges::move(trainer_.gradients(), std::back_inserter(state));
    }
    saver_.save(state, progress);
  }
  wait();
  return can_save;
}

void RunSaver::wait() const {
  saver_.wait();
  if (site_.mirror() != nullptr) site_.mirror()->wait();
}

void RunSaver::note_save(int64_t step) {
  saved_step_ = step;
  must_be_mirrored_ = false;
  confirmed_ = !saves_halves();
  saved_at_ = std::chrono::steady_clock::now();
}

void RunSaver::confirm() {
  saver_.confirm(saved_step_, /*pinned=*/copied_step_);
  confirmed_ = true;
  if (must_be_mirrored_) start_copy();
}

// Returns when the last save is whole.
void RunSaver::settle() {
  saver_.wait();
  site_.barrier();
  if (!confirmed_) confirm();
  saver_.wait();
}

void RunSaver::start_copy() {
  if (site_.mirror() != nullptr && std::exchange(copied_step_, saved_step_) != saved_step_)
    site_.mirror()->start(output_, saved_step_);
}

// Returns when the edge has a mirror of the last save, which must be whole.
void RunSaver::finish_copies() {
  if (site_.mirror() == nullptr) return;
  start_copy();
  site_.mirror()->wait();
  site_.barrier();
}

}  // namespace farspan
