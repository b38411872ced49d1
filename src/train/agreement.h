#pragma once

#include <optional>
#include <string>

#include "checkpoint/format/manifest.h"
#include "parallel/zero/sharded_model.h"
#include "train/job.h"

namespace farspan {

// Collective. Throws InputError, naming the setting and the ranks, unless all have the same
// settings.
void check_ranks_agree(const RankContext& context, const Group& ranks, const Settings& mine);

// Collective. Settings hold only a hash of samples of the model's files. This compares every value
// that two replicas both hold, since nothing later would make their copies equal.
void check_replicas_agree(const ModelSource& source, const ShardedModel& model);

// What a checkpoint means by lacking a setting: the value that runs had before the setting existed.
// A new setting is added here. No entry may ever change, whatever becomes of its flag's default.
const Settings& settings_when_unrecorded();

// A hash that stays the same when a later release adds a setting, and the run leaves that alone.
uint64_t hash_of_settings(const Settings& settings);

// Throws InputError if `job` would not go on with the same mathematics as the checkpoint's run.
// With --force-resume it returns what differs instead.
std::optional<std::string> check_resume(const Job& job, const Manifest& manifest);

}  // namespace farspan
