#pragma once

#include <cmath>
#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "base/error.h"
#include "ops/storage/format.h"
#include "parallel/piece.h"

namespace farspan {

// Version 2 adds StoredPiece::format. A checkpoint that is all fp32 is still written as version 1.
constexpr int kCheckpointVersion = 2;

// A piece has one checksum for each run of this many values, so a reader can check the part
// that it needs without reading the rest.
constexpr int64_t kChecksumValues = int64_t{1} << 20;

std::string_view role_name(StateRole role);  // "weight", "moment1", "moment2", "copy"

// A file in the checkpoint's folder. Its head is the header of a safetensors file, or all of an
// asset.
struct StoredFile {
  std::string name;
  int64_t bytes = 0;
  int64_t head_bytes = 0;
  uint64_t head_checksum = 0;
};

// Pieces of one tensor may overlap, with equal values, where hosts keep copies on their own disks.
struct StoredPiece {
  std::string name;
  StateRole role = StateRole::kWeight;
  Region region;
  std::string file;    // one of Manifest::files
  int64_t offset = 0;  // of its values, from the start of the file
  std::vector<uint64_t> checksums;
  // Each checksummed run is stored on its own, and blocks count from the piece's first value.
  StorageFormat format = StorageFormat::kPlain;
};

// What ties one site's half of a checkpoint to the other's; see Note [Halves].
struct PairMark {
  uint64_t history = 0;  // a hash of all steps so far, the same at both sites; 0 if there is none
  // What this site told the other about the last step whose gradient it computed.
  double grad_norm = 0;
  bool supervised = false;
  // Whether that step is the next one, and the checkpoint holds its gradient.
  bool has_gradient = false;
  // A step whose norm is not finite is skipped, so its gradient is not stored.
  bool needs_gradient() const { return has_gradient && std::isfinite(grad_norm); }
  bool operator==(const PairMark&) const = default;
};

// The start of the name under which a checkpoint stores a weight's gradient.
constexpr std::string_view kGradientPrefix = "gradient/";

// How far a run has come. Every random stream is a function of the seed and the step.
struct Progress {
  int64_t step = 0;
  int64_t updates = 0;  // steps that were not skipped
  int64_t epoch = 0;
  int64_t row = 0;
  int64_t decay_steps = 0;
  PairMark pair;
  bool operator==(const Progress&) const = default;
};

struct Manifest {
  Progress progress;
  std::map<std::string, std::string> settings;  // what a resumed run is compared with
  std::vector<StoredFile> files;
  std::vector<StoredFile> assets;  // config.json and the tokenizer's files
  std::vector<StoredPiece> pieces;

  std::vector<StoredFile> all_files() const;  // the files, and then the assets
};

constexpr int64_t kManifestByteLimit = int64_t{1} << 30;

// JSON that carries the version and a checksum of its own text.
std::string write_manifest(const Manifest& manifest);

// The checkpoint was written by a later release. That is no damage, and nothing may replace it.
class NewerVersionError : public InputError {
 public:
  using InputError::InputError;
};

// Throws InputError, naming `file`, if any byte has changed or a field is out of range.
Manifest parse_manifest(std::string_view text, const std::string& file);

}  // namespace farspan
