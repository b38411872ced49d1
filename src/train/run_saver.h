#pragma once

#include <chrono>
#include <optional>

#include "checkpoint/saver.h"
#include "train/trainer.h"

namespace farspan {

// The saves of one run: when they are due by the clock, and how they become whole and mirrored
// across sites (Note [Halves]). Unless it says otherwise, a method is collective and may throw
// PeerLost.
class RunSaver {
 public:
  // `writers` is for Saver. This site has the checkpoint of `saved_step`, unless that is 0.
  RunSaver(const Job& job, const Output& output, const Site& site, Trainer& trainer, Group writers,
           int64_t saved_step);

  // Makes the step that the run goes on from a whole checkpoint.
  void begin(const Progress& progress);

  // Not collective. What this rank reports with the next step.
  SaveStatus status() const;
  // Takes what the job has reported. Returns whether a save is due by the clock.
  bool on_step(const SaveStatus& job);

  // Training goes on while it is written. A save that `must_be_mirrored` first waits for the mirror
  // to catch up. Any other is left out of the mirror if a newer one exists when its turn comes.
  void start(const Progress& progress, bool must_be_mirrored);
  // Returns when the checkpoint is whole, and mirrored if the job does that.
  void save(const Progress& progress);
  // After the other site has been lost, and collective within this one. Returns whether the site
  // has a checkpoint of that step, for the other's to match. `pending` describes the next step's
  // gradient, if that is complete.
  bool save_own_half(Progress progress, const std::optional<PairMark>& pending);

  // Not collective. Waits for what runs in the background at this rank.
  void wait() const;

  const std::shared_ptr<const CheckpointWriter>& writer() const { return saver_.writer(); }

 private:
  bool saves_here() const { return site_.save_mode() != SaveMode::kAtCoordinator; }
  bool saves_halves() const { return site_.save_mode() == SaveMode::kHalves; }
  void note_save(int64_t step);
  void confirm();
  void settle();
  void start_copy();
  void finish_copies();

  const Job& job_;
  const Output& output_;
  const Site& site_;
  Trainer& trainer_;
  Saver saver_;
  int64_t saved_step_;
  bool confirmed_ = true;  // whether the save of that step is known to be whole
  bool must_be_mirrored_ = false;
  int64_t copied_step_ = 0;  // the last that was given to the mirror
  std::chrono::steady_clock::time_point saved_at_ = std::chrono::steady_clock::now();
};

}  // namespace farspan
