#include "train/coordinator_state.h"

#include <algorithm>
#include <utility>

#include "base/hash.h"
#include "checkpoint/resume.h"
#include "train/agreement.h"
#include "train/result.h"
#include "train/start.h"

namespace farspan {
namespace {

// In a coordinator's checkpoint, its SiteSamples. It is never compared.
constexpr const char* kSamplesSetting = "samples by site";

// The journal may take this much of the disk, or as much as four checkpoints, before one is due.
constexpr int64_t kLeastJournalBytes = int64_t{256} << 20;
constexpr int64_t kJournalCheckpoints = 4;

}  // namespace

CoordinatorState::CoordinatorState(const Job& job, const Output& output, const Mesh& mesh,
                                   const std::vector<star::TensorFacts>& tensors,
                                   const star::CentralSpec& spec)
    : job_(job),
      output_(output),
      mesh_(mesh),
      takes_local_steps_(spec.outer.has_value()),
      model_(tensors, spec, mesh),
      shape_{model_.plan().encoded_sizes(spec.wire), tensors.size()},
      journal_(output.folder() / "journal",
               hash_text(wire_name(spec.wire), hash_of_settings(job.settings)), shape_) {
  check_room_for_checkpoint(output, mesh, model_.state(), 0, job.run.last_step,
                            job.run.keep_checkpoints);
  load();
  const auto redo = [this](const star::JournalEntry& entry) {
    if (!entry.sum.fragments.empty()) model_.load(entry.sum);
    apply(entry);
  };
  if (const std::optional<std::string> fault =
          journal_.replay(progress_.step, job.run.force_resume, redo))
    warnings_.push_back(
        fmt::format("the steps after {} are taken again: {}", progress_.step, *fault));
  if (progress_.step == 0) check_no_result(output);
  adjust_to_job(job, progress_);
  if (const auto warning = warn_of_schedule(job, output, progress_)) warnings_.push_back(*warning);
}

void CoordinatorState::load() {
  bool has_moments = false;
  const auto admit = [&](const Manifest& manifest) {
    const auto samples = manifest.settings.find(kSamplesSetting);
    if (samples == manifest.settings.end()) {
      throw InputError(
          "--out {} holds a run that no coordinator made; give it as --model, with another --out",
          output_.folder().string());
    }
    if (const auto changes = check_resume(job_, manifest))
      warnings_.push_back("resuming although " + *changes);
    samples_ = star::decode_site_samples(samples->second, kManifestName);
    has_moments =
        std::ranges::count(manifest.pieces, StateRole::kSecondMoment, &StoredPiece::role) > 0;
  };
  const auto warn = [this](const std::string& message) { warnings_.push_back(message); };
  const std::optional<Progress> resumed = resume(output_, mesh_, model_.state(), {admit, warn});
  if (!resumed)
    job_.model.source.fill(model_.model().slices(), job_.run.seed, *mesh_.context.activity());
  progress_ = resumed.value_or(Progress{.decay_steps = job_.run.last_step});
  // Adam's corrections count from when its moments were zero, as they are at a site that joins
  // local steps.
  if (!has_moments || takes_local_steps_) progress_.updates = 0;
  saved_step_ = progress_.step;
}

int64_t CoordinatorState::samples_of(const std::string& site) const {
  return samples_.contains(site) ? samples_.at(site) : 0;
}

double CoordinatorState::learning_rate_at(int64_t step) const {
  return job_.update.schedule.over(progress_.decay_steps).at(step);
}

void CoordinatorState::commit(int64_t step, const star::SiteSamples& samples, star::RoundSum sum,
                              const std::function<void()>& tell_sites) {
  star::JournalEntry entry{progress_.step, progress_, samples_, std::move(sum)};
  entry.progress.step = step;
  if (!entry.sum.fragments.empty() && !takes_local_steps_) ++entry.progress.updates;
  for (const auto& [site, count] : samples) entry.samples[site] += count;
  output_.check_lock();
  const std::function<void()> make_durable = journal_.append(entry);
  tell_sites();
  apply(entry);
  make_durable();

  if (saver_ && !saver_->is_busy()) finish_save();
  if (is_save_due(entry.first_step)) start_save();
}

void CoordinatorState::apply(const star::JournalEntry& entry) {
  progress_ = entry.progress;
  samples_ = entry.samples;
  if (!entry.sum.fragments.empty())
    model_.apply(learning_rate_at(progress_.step), progress_.updates);
}

bool CoordinatorState::is_save_due(int64_t step_before) const {
  const RunSpec& run = job_.run;
  if (run.save_every > 0 && progress_.step / run.save_every > step_before / run.save_every)
    return true;
  if (saver_) return false;
  int64_t state_bytes = 0;
  for (const StatePart& part : model_.state()) state_bytes += part.values.nbytes();
  const std::chrono::duration<double> age = std::chrono::steady_clock::now() - saved_at_;
  return (run.save_seconds > 0 && age.count() >= run.save_seconds) ||
         journal_.bytes() > std::max(kLeastJournalBytes, kJournalCheckpoints * state_bytes);
}

void CoordinatorState::start_save() {
  finish_save();
  Settings settings = job_.settings;
  settings[kSamplesSetting] = star::encode_site_samples(samples_);
  saver_.emplace(
      output_, mesh_, mesh_.world,
      Saver::Settings{
          {settings, checkpoint_assets(job_)}, {job_.run.keep_checkpoints}, saved_step_});
  saver_->start(model_.state(), progress_);
  saved_step_ = progress_.step;
  saved_at_ = std::chrono::steady_clock::now();
}

void CoordinatorState::finish_save() {
  if (!saver_) return;
  saver_->wait();
  saver_.reset();
  journal_.forget_up_to(saved_step_);
}

void CoordinatorState::save() {
  if (progress_.step > saved_step_) start_save();
  finish_save();
}

}  // namespace farspan
