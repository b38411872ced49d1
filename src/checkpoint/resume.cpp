#include "checkpoint/resume.h"

#include <fmt/ranges.h>

#include <set>
#include <sstream>

#include "base/error.h"
#include "checkpoint/checkpoint.h"
#include "checkpoint/disks.h"
#include "comm/collectives.h"

namespace farspan {
namespace {

std::set<int64_t, std::greater<>> steps_on_any_disk(const Output& output, const Group& world) {
  const std::vector<int64_t> own =
      output.is_writer() ? checkpoint_steps(output.checkpoints()) : std::vector<int64_t>();
  std::set<int64_t, std::greater<>> steps;
  for (const std::string& text : all_gather_text(world, fmt::to_string(fmt::join(own, " ")))) {
    std::istringstream stream(text);
    for (int64_t step = 0; stream >> step;) steps.insert(step);
  }
  return steps;
}

struct FoundManifest {
  std::optional<Manifest> manifest;
  bool committed = false;  // some disk has the file, sound or not
  std::string fault;
};

// A manifest is written only when every rank's pieces are safe, so any disk's copy serves all.
FoundManifest find_manifest(const Output& output, const Group& world, const fs::path& path) {
  std::string text;
  FoundManifest found;
  found.fault = attempt_together(world, [&] {
                  if (output.is_writer() && fs::exists(path)) {
                    text = read_file(path, kManifestByteLimit);
                    if (text.empty()) throw InputError("{} is empty", path.string());
                  }
                }).value_or("");
  found.committed = !found.fault.empty();
  for (const std::string& theirs : all_gather_text(world, text)) {
    if (theirs.empty() || found.manifest) continue;
    found.committed = true;
    try {
      found.manifest = parse_manifest(theirs, path);
    } catch (const NewerVersionError&) {
      throw;
    } catch (const InputError& error) {
      found.fault = error.what();
    }
  }
  if (!found.committed) {
    found.fault = fmt::format("{} is missing, as after a save that was cut short", path.string());
  }
  return found;
}

void read_state(Checkpoint& checkpoint, const std::vector<StatePart>& state, Activity& activity) {
  for (const StatePart& part : state) {
    const Piece& piece = part.piece;
    const bool is_stored = part.role == StateRole::kWeight || checkpoint.has(piece.name, part.role);
    if (is_stored || part.role == StateRole::kWeightCopy) {
      // Values that are decoded and put back into the same blocks keep their bits.
      part.values.fill([&](int64_t first, const at::Tensor& values) {
        checkpoint.read(piece.name, is_stored ? part.role : StateRole::kWeight,
                        piece.region.part(first, values.numel()), values);
      });
    } else {
      part.values.zero();  // a run that changes from SGD to AdamW starts its moments at zero
    }
    activity.tick();
  }
}

}  // namespace

std::optional<Progress> resume(const Output& output, const Mesh& mesh,
                               const std::vector<StatePart>& state, const ResumeHooks& hooks,
                               int64_t up_to) {
  const Group& world = mesh.world;
  mesh.context.enter("read the checkpoint");
  std::vector<std::string> passed_over;
  std::optional<std::string> newest_fault;
  std::optional<Progress> progress;
  for (const int64_t step : steps_on_any_disk(output, world)) {
    if (step > up_to) continue;
    const fs::path folder = checkpoint_folder(output.checkpoints(), step);
    FoundManifest found = find_manifest(output, world, folder / kManifestName);
    std::optional<std::string> fault = found.fault;
    if (found.manifest) {
      hooks.admit(*found.manifest);
      Checkpoint checkpoint(folder, std::move(*found.manifest));
      const auto read = [&] {
        read_state(checkpoint, state, *mesh.context.activity());
        if (output.is_writer()) checkpoint.read_assets();
      };
      fault = attempt_together(world, read);
      // The layout may have changed, or a host may have come back with an empty disk.
      if (fault && copy_between_disks(output, world, checkpoint.manifest(), Disks::kAll))
        fault = attempt_together(world, read);
      if (!fault) {
        progress = checkpoint.manifest().progress;
        break;
      }
    }
    if (found.committed && !newest_fault) newest_fault = fault;
    passed_over.push_back(fmt::format("passing over the checkpoint of step {}: {}", step, *fault));
  }
  if (!progress && newest_fault) {
    throw UnreadableRun(
        "no checkpoint in {} can be read: {}. Restore the files, or choose another --out",
        output.checkpoints().string(), *newest_fault);
  }
  for (const std::string& message : passed_over) hooks.warn(message);
  return progress;
}

}  // namespace farspan
