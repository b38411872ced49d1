#include "checkpoint/checkpoint.h"

#include <ATen/ops/empty.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cstring>
#include <optional>

#include "base/error.h"
#include "base/hash.h"
#include "base/json.h"
#include "checkpoint/format/folders.h"
#include "ops/stored_values.h"

namespace farspan {
namespace {

// Copies values out of one stored piece, through a buffer of one checked run.
class PieceReader {
 public:
  PieceReader(File file, const StoredPiece& piece) : file_(std::move(file)), piece_(piece) {}

  void copy(int64_t first, int64_t count, float* out) {
    while (count > 0) {
      load(first / kChecksumValues);
      const int64_t skipped = first % kChecksumValues;
      const int64_t taken = std::min(count, buffer_.numel() - skipped);
      std::memcpy(out, buffer_.const_data_ptr<float>() + skipped, taken * sizeof(float));
      first += taken;
      out += taken;
      count -= taken;
    }
  }

 private:
  void load(int64_t run) {
    if (run == loaded_) return;
    const int64_t first = run * kChecksumValues;
    const int64_t count = std::min(kChecksumValues, piece_.region.count() - first);
    const at::Tensor bytes = at::empty({stored_bytes(piece_.format, count)}, at::kByte);
    file_.read_at(piece_.offset + stored_bytes(piece_.format, first), bytes.data_ptr(),
                  bytes.nbytes());
    if (hash_bytes(bytes.const_data_ptr(), bytes.nbytes()) != piece_.checksums.at(run)) {
      throw InputError("{} is damaged: the {} of {} does not match its checksum",
                       file_.path().string(), role_name(piece_.role), piece_.name);
    }
    buffer_ = StoredValues::from_bytes(piece_.format, count, bytes).decoded();
    loaded_ = run;
  }

  File file_;
  const StoredPiece& piece_;
  at::Tensor buffer_;
  int64_t loaded_ = -1;
};

bool covers(std::vector<SharedRun> runs, int64_t count) {
  std::ranges::sort(runs, {}, &SharedRun::in_first);
  int64_t reached = 0;
  for (const SharedRun& run : runs) {
    if (run.in_first > reached) break;
    reached = std::max(reached, run.in_first + run.count);
  }
  return reached == count;
}

}  // namespace

Checkpoint::Checkpoint(fs::path folder, Manifest manifest)
    : folder_(std::move(folder)), manifest_(std::move(manifest)) {
  for (size_t i = 0; i < manifest_.pieces.size(); ++i) {
    pieces_[{manifest_.pieces[i].name, manifest_.pieces[i].role}].push_back(i);
  }
  for (const StoredFile& file : manifest_.files) unchecked_[file.name] = file;
}

Checkpoint Checkpoint::open(const fs::path& folder) {
  const fs::path path = folder / kManifestName;
  return {folder, parse_manifest(read_file(path, kManifestByteLimit), path)};
}

std::map<std::string, Shape> Checkpoint::weight_shapes() const {
  std::map<std::string, Shape> shapes;
  for (const StoredPiece& piece : manifest_.pieces) {
    if (piece.role == StateRole::kWeight && !piece.name.starts_with(kGradientPrefix))
      shapes[piece.name] = piece.region.shape;
  }
  return shapes;
}

std::string Checkpoint::read_head(const File& file, const StoredFile& stored) {
  if (file.size() != stored.bytes) {
    throw InputError("{} is damaged: it has {} bytes, not {}", file.path().string(), file.size(),
                     stored.bytes);
  }
  std::string head(stored.head_bytes, '\0');
  file.read_at(0, head.data(), head.size());
  if (hash_text(head) != stored.head_checksum) {
    throw InputError("{} is damaged: it does not match its checksum", file.path().string());
  }
  return head;
}

File Checkpoint::open_file(const std::string& name) {
  File file = File::open(folder_ / name);
  if (const auto stored = unchecked_.find(name); stored != unchecked_.end()) {
    read_head(file, stored->second);
    unchecked_.erase(stored);
  }
  return file;
}

void Checkpoint::read(const std::string& name, StateRole role, const Region& region,
                      const at::Tensor& values) {
  if (!has(name, role)) {
    throw InputError("{} holds no {} of {}", folder_.string(), role_name(role), name);
  }
  const bool direct = values.is_cpu() && values.scalar_type() == at::kFloat;
  const at::Tensor fp32 = direct ? values : at::empty(values.sizes(), at::kFloat);
  std::vector<SharedRun> done;
  std::vector<Region> regions;
  std::string absent = "no file holds it";
  for (const size_t index : pieces_.at({name, role})) {
    const StoredPiece& piece = manifest_.pieces[index];
    if (piece.region.shape != region.shape) {
      throw InputError("{} holds {} with shape {}, but the model's is {}", folder_.string(), name,
                       piece.region.shape, region.shape);
    }
    if (std::ranges::find(regions, piece.region) != regions.end()) continue;  // another disk's copy
    std::vector<SharedRun> runs;
    for_each_shared_run(region, piece.region, [&](const SharedRun& run) { runs.push_back(run); });
    if (runs.empty()) continue;
    if (!fs::exists(folder_ / piece.file)) {
      absent = fmt::format("{} is missing", (folder_ / piece.file).string());
      continue;
    }
    PieceReader reader(open_file(piece.file), piece);
    for (const SharedRun& run : runs) {
      reader.copy(run.in_second, run.count, fp32.data_ptr<float>() + run.in_first);
    }
    done.insert(done.end(), runs.begin(), runs.end());
    regions.push_back(piece.region);
  }
  if (!covers(std::move(done), region.count())) {
    throw InputError("a piece of the {} of {} cannot be read: {}", role_name(role), name, absent);
  }
  if (!direct) values.copy_(fp32);
}

std::map<std::string, std::string> Checkpoint::read_assets() const {
  std::map<std::string, std::string> assets;
  for (const StoredFile& asset : manifest_.assets) {
    assets[asset.name] = read_head(File::open(folder_ / asset.name), asset);
  }
  return assets;
}

void Checkpoint::verify(const std::function<void()>& on_progress) {
  read_assets();
  int64_t file_bytes = 0;
  for (const StoredFile& file : manifest_.files)
    file_bytes += std::min(file.bytes, kSizeLimit - file_bytes);
  for (const auto& [tensor, indices] : pieces_) {
    const StoredPiece& first = manifest_.pieces[indices.front()];
    const Region whole = Region::whole(first.region.shape);
    if (whole.count() > file_bytes / (block_bytes(first.format) / kBlockValues))
      throw InputError("{} is too small to hold all of {}", folder_.string(), tensor.first);
    read(tensor.first, tensor.second, whole, at::empty({whole.count()}, at::kFloat));
    on_progress();
  }
}

}  // namespace farspan
