#pragma once

#include <chrono>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/saver.h"
#include "sites/star/journal.h"
#include "train/job.h"

namespace farspan {

// All that a coordinator must not lose, and its copy on disk: a checkpoint, and a journal of the
// rounds since.
class CoordinatorState {
 public:
  // Goes on from what the output folder holds, or else from the model. Throws InputError if it
  // cannot. The references must outlive this.
  CoordinatorState(const Job& job, const Output& output, const Mesh& mesh,
                   const std::vector<star::TensorFacts>& tensors, const star::CentralSpec& spec);

  star::CentralModel& model() { return model_; }
  const star::UpdateShape& shape() const { return shape_; }
  const Progress& progress() const { return progress_; }
  int64_t samples_of(const std::string& site) const;
  double learning_rate_at(int64_t step) const;
  const std::vector<std::string>& warnings() const { return warnings_; }

  // Ends the round that leads to `step`, in which the sites gave `samples`. The model has loaded
  // `sum`, unless that has no fragments. `tell_sites` is called as soon as the round is on disk.
  void commit(int64_t step, const star::SiteSamples& samples, star::RoundSum sum,
              const std::function<void()>& tell_sites);
  // Returns when a checkpoint holds everything.
  void save();

 private:
  void load();
  void apply(const star::JournalEntry& entry);
  bool is_save_due(int64_t step_before) const;
  void start_save();
  void finish_save();

  const Job& job_;
  const Output& output_;
  const Mesh& mesh_;
  bool takes_local_steps_;
  star::CentralModel model_;
  star::UpdateShape shape_;
  star::Journal journal_;
  Progress progress_;
  star::SiteSamples samples_;
  std::vector<std::string> warnings_ = job_.warnings;

  std::optional<Saver> saver_;  // of the save that is under way
  int64_t saved_step_ = 0;
  std::chrono::steady_clock::time_point saved_at_ = std::chrono::steady_clock::now();
};

}  // namespace farspan
