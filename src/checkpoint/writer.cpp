#include "checkpoint/writer.h"

#include <algorithm>

#include "base/error.h"
#include "base/hash.h"
#include "checkpoint/format/safetensors.h"

namespace farspan {
namespace {

StoredFile describe(const std::string& name, std::string_view head, int64_t bytes) {
  return {name, bytes, std::ssize(head), hash_text(head)};
}

}  // namespace

void WriteGate::pass(const std::function<void()>& write) {
  const std::scoped_lock lock(mutex_);
  check();
  write();
}

void WriteGate::check() const {
  if (closed_) throw Closed();
}

void WriteGate::close() {
  closed_ = true;
  const std::scoped_lock lock(mutex_);
}

std::string CheckpointWriter::write_pieces(const fs::path& path,
                                           const std::vector<StatePart>& parts) const {
  std::vector<TensorEntry> entries;
  for (const StatePart& part : parts) {
    if (!part.values.is_finite()) {
      throw Error("the {} of {} is not finite; the run has diverged, so try a lower --lr",
                  role_name(part.role), part.piece.name);
    }
    const StoredValues& values = part.values;
    entries.push_back(
        {fmt::format("{}/{}/{}", entries.size(), role_name(part.role), part.piece.name),
         values.is_plain() ? "F32" : "U8",
         {values.is_plain() ? values.count() : stored_bytes(values.format(), values.count())}});
  }
  const std::string name = path.filename();
  const std::string head = make_safetensors_header(entries);
  const File file = File::create(path);
  file.write_at(0, head.data(), head.size());

  Manifest listing;
  for (size_t i = 0; i < parts.size(); ++i) {
    const auto& [piece, role, values] = parts[i];
    StoredPiece stored{piece.name,        role, piece.region,   name,
                       entries[i].offset, {},   values.format()};
    for (int64_t done = 0; done < values.count(); done += kChecksumValues) {
      const at::Tensor run =
          values.narrow(done, std::min(kChecksumValues, values.count() - done)).bytes();
      stored.checksums.push_back(hash_bytes(run.const_data_ptr(), run.nbytes()));
      file.write_at(stored.offset + stored_bytes(stored.format, done), run.const_data_ptr(),
                    run.nbytes());
      context.tick();
      gate->check();
    }
    listing.pieces.push_back(std::move(stored));
  }
  file.sync([&] {
    context.tick();
    gate->check();
  });
  listing.files = {describe(name, head, file.size())};
  return write_manifest(listing);
}

void CheckpointWriter::write_assets(int64_t step) const {
  for (const auto& [name, content] : spec.assets) {
    const File file = File::create(folder(step) / name);
    file.write_at(0, content.data(), content.size());
    file.sync();
  }
}

void CheckpointWriter::commit(const Progress& progress,
                              const std::vector<std::string>& listings) const {
  Manifest manifest{progress, spec.settings};
  for (const std::string& text : listings) {
    const Manifest listing = parse_manifest(text, "a rank's list of pieces");
    manifest.files.insert(manifest.files.end(), listing.files.begin(), listing.files.end());
    manifest.pieces.insert(manifest.pieces.end(), listing.pieces.begin(), listing.pieces.end());
  }
  for (const auto& [name, content] : spec.assets)
    manifest.assets.push_back(describe(name, content, std::ssize(content)));

  output.check_lock();
  const fs::path target = folder(progress.step);
  if (spec.is_part) File::create(target / kUnconfirmedName);
  if (fs::exists(output.metrics())) File::update(output.metrics()).sync();
  sync_folder(target);
  replace_file(target / kManifestName, write_manifest(manifest));
  sync_folder(output.checkpoints());
  sync_folder(output.folder());
}

}  // namespace farspan
