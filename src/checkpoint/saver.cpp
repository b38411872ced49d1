#include "checkpoint/saver.h"

#include <algorithm>
#include <system_error>
#include <utility>

#include "base/error.h"
#include "base/hash.h"
#include "base/text.h"
#include "comm/collectives.h"

namespace farspan {
namespace {

// The ranks that hold the same values and see the same disk take turns, by name.
std::vector<StatePart> own_parts(const Output& output, const Mesh& mesh,
                                 const std::vector<StatePart>& state) {
  const int me = mesh.world.rank();
  std::vector<StatePart> parts;
  for (const StatePart& part : state) {
    std::vector<int> tp_replicas;
    for (const Group::Member& copy : mesh.replicate.members()) {
      for (int i = 0; i < part.piece.tp_replicas.count; ++i) {
        const int rank = copy.world_rank - mesh.tp.rank() + part.piece.tp_replicas.first + i;
        if (output.shares_disk(me, rank)) tp_replicas.push_back(rank);
      }
    }
    const uint64_t turn = hash_text(part.piece.name) + static_cast<uint64_t>(part.role);
    if (tp_replicas[turn % tp_replicas.size()] == me) parts.push_back(part);
  }
  return parts;
}

void save_together(const CheckpointWriter& writer, const Group& group,
                   const std::vector<StatePart>& parts, const Progress& progress) {
  const fs::path folder = writer.folder(progress.step);
  const bool is_writer = writer.output.is_writer();
  bool made_folder = false;
  const auto phase = [&](const std::function<void()>& work) {
    const std::optional<std::string> failure =
        attempt_together(group, [&] { writer.gate->pass(work); });
    if (!failure) return;
    std::error_code ignored;
    if (made_folder && writer.output.has_lock() && !fs::exists(folder / kManifestName, ignored))
      fs::remove_all(folder, ignored);
    barrier(group);  // the first rank to throw ends the job
    throw SaveError("step {} was not saved, and earlier checkpoints are untouched: {}",
                    progress.step, *failure);
  };

  phase([&] {
    writer.output.check_lock();
    if (!is_writer) return;
    remove_checkpoint(folder);
    make_folder(folder);
    made_folder = true;
  });
  std::string listing;
  phase([&] {
    listing = writer.write_pieces(folder / fmt::format("rank-{}.safetensors", group.rank()), parts);
    if (is_writer) writer.write_assets(progress.step);
  });
  const std::vector<std::string> listings = all_gather_text(group, listing);
  phase([&] {
    if (is_writer) writer.commit(progress, listings);
  });
}

// Parts that an earlier start left `after` a step never found their partners, or the run would have
// gone on from them. They would pile up if the job kept failing.
void remove_unconfirmed(const fs::path& checkpoints, int64_t after, int64_t except) {
  for (const int64_t step : checkpoint_steps(checkpoints)) {
    const fs::path folder = checkpoint_folder(checkpoints, step);
    if (step > after && step != except && fs::exists(folder / kUnconfirmedName))
      remove_checkpoint(folder);
  }
}

}  // namespace

void check_room_for_checkpoint(const Output& output, const Mesh& mesh,
                               const std::vector<StatePart>& state, double least_bytes,
                               int64_t last_step, int64_t keep) {
  double own_bytes = 0;
  for (const StatePart& part : own_parts(output, mesh, state))
    own_bytes += static_cast<double>(stored_bytes(part.values.format(), part.values.count()));
  const std::vector<std::vector<double>> by_rank = all_gather_numbers(mesh.world, {own_bytes});
  const std::optional<std::string> failure = attempt_together(mesh.world, [&] {
    if (!output.is_writer()) return;
    const std::vector<int64_t> steps = checkpoint_steps(output.checkpoints());
    const bool frees_room =
        std::ssize(steps) > keep || steps != committed_steps(output.checkpoints());
    if (frees_room || std::ranges::count(steps, last_step) > 0) return;
    double needed = 0;
    for (int rank = 0; rank < mesh.world.size(); ++rank)
      needed += output.shares_disk(mesh.world.rank(), rank) ? by_rank[rank][0] : 0;
    if (mesh.world.rank() == 0) needed = std::max(needed, least_bytes);
    // Some file systems, such as mounted object stores, report no size at all.
    const fs::space_info disk = fs::space(output.folder());
    if (disk.capacity == 0 || static_cast<double>(disk.available) >= needed) return;
    throw InputError(
        "--out {} has {} free, and one checkpoint needs {}; make room, or choose another disk",
        output.folder().string(), show_bytes(disk.available), show_bytes(needed));
  });
  if (failure) throw InputError("{}", *failure);
}

Saver::Saver(const Output& output, const Mesh& mesh, Group writers, Settings settings)
    : mesh_(mesh),
      writers_(std::move(writers)),
      retention_(settings.retention),
      writer_(std::make_shared<CheckpointWriter>(
          CheckpointWriter{output, std::move(settings.spec), mesh.context})),
      confirmed_(settings.first_step),
      saved_(settings.first_step),
      worker_(mesh.context) {}

void Saver::submit(std::vector<StatePart> parts, const Progress& progress) {
  work_ =
      worker_.submit(fmt::format("save step {}", progress.step),
                     [writer = writer_, group = writers_, parts = std::move(parts), progress,
                      previous = std::exchange(saved_, progress.step)] {
                       save_together(*writer, group, parts, progress);
                       if (previous && writer->output.is_writer())
                         remove_unconfirmed(writer->output.checkpoints(), *previous, progress.step);
                     });
  if (!writer_->spec.is_part) confirm(progress.step);
}

void Saver::start(const std::vector<StatePart>& state, const Progress& progress) {
  wait();
  std::vector<StatePart> parts = own_parts(writer_->output, mesh_, state);
  for (StatePart& part : parts) {
    part.values = part.values.moved([](const at::Tensor& tensor) {
      return tensor.to(at::kCPU, /*non_blocking=*/false, /*copy=*/true);
    });
  }
  submit(std::move(parts), progress);
}

void Saver::save(const std::vector<StatePart>& state, const Progress& progress) {
  submit(own_parts(writer_->output, mesh_, state), progress);
  wait();
}

void Saver::confirm(int64_t step, int64_t pinned) {
  retention_.pinned = pinned;
  const std::optional<int64_t> previous = std::exchange(confirmed_, step);
  if (!writer_->output.is_writer()) return;
  work_ = worker_.submit(
      "delete old checkpoints", [writer = writer_, retention = retention_, previous, step] {
        writer->output.check_lock();
        if (fs::remove(writer->folder(step) / kUnconfirmedName)) sync_folder(writer->folder(step));
        prune_checkpoints(writer->output.checkpoints(), retention, previous, step);
      });
}

}  // namespace farspan
