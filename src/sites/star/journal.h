#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>

#include "base/file.h"
#include "checkpoint/format/manifest.h"
#include "sites/star/central_model.h"
#include "sites/star/messages.h"

namespace farspan::star {

// How many samples each site has given to a run, by name. It is all that a site needs in order to
// find its place in its own data.
using SiteSamples = std::map<std::string, int64_t>;
std::string encode_site_samples(const SiteSamples& samples);
// Throws InputError.
SiteSamples decode_site_samples(const std::string& text, const std::string& file);

// One round, as the coordinator needs it in order to do it again.
struct JournalEntry {
  int64_t first_step = 0;  // at which the round began
  Progress progress;       // after it
  SiteSamples samples;     // likewise
  RoundSum sum;            // without fragments, if the round was skipped
};

// The journal's rounds were taken with other settings than the run now has.
class OtherSettings : public InputError {
 public:
  using InputError::InputError;
};

// The rounds since the coordinator's last checkpoint, one file each. A round is written before any
// site is told of it, so a coordinator that is killed loses none.
class Journal {
 public:
  // `settings` is a hash of all that decides what a round does.
  Journal(fs::path folder, uint64_t settings, UpdateShape shape);

  // Gives `redo` each round from `step` on, and deletes the rest. Returns why, if it could not go
  // on to the newest. Throws with nothing deleted if a later release has written one, or unless it
  // `is_forced`, if one has OtherSettings.
  std::optional<std::string> replay(int64_t step, bool is_forced,
                                    const std::function<void(const JournalEntry&)>& redo);

  // Returns a task that makes the entry safe from a power cut too.
  [[nodiscard]] std::function<void()> append(const JournalEntry& entry);
  // Deletes the rounds that a checkpoint of `step` holds.
  void forget_up_to(int64_t step);
  int64_t bytes() const;

 private:
  fs::path path_of(int64_t first_step) const;
  JournalEntry read(const fs::path& path) const;

  fs::path folder_;
  uint64_t settings_;
  UpdateShape shape_;
  std::map<int64_t, int64_t> sizes_;  // of the files, by first step
};

}  // namespace farspan::star
