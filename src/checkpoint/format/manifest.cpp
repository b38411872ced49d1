#include "checkpoint/format/manifest.h"

#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <array>
#include <bit>
#include <charconv>
#include <set>
#include <span>
#include <utility>

#include "base/hash.h"
#include "base/json.h"

namespace farspan {
namespace {

constexpr std::string_view kFormat = "farspan-checkpoint";
constexpr std::array<std::string_view, 4> kRoleNames = {"weight", "moment1", "moment2", "copy"};
// By StorageFormat. No checkpoint holds frozen weights, and so none has their formats.
constexpr std::array<std::string_view, 5> kStorageNames = {"fp32", "corrected-bf16", "fp8",
                                                           "square-root8", "fourth-root8"};

// Note [First line]: in every version, the first line holds a checksum of all the bytes after it.
// Any release can therefore tell a damaged manifest from one of a version that it does not know.
std::string first_line(std::string_view rest) {
  return fmt::format("{{\"checksum\": \"{}\",\n", to_hex(hash_text(rest)));
}

// One record per line keeps a manifest easy to search. dump(0) breaks lines but never indents, and
// escapes the line breaks inside strings.
std::string on_one_line(const OrderedJson& record) {
  std::string line;
  for (const char letter : record.dump(0, ' ', false, OrderedJson::error_handler_t::replace)) {
    if (letter != '\n' || line.ends_with(',')) line += letter == '\n' ? ' ' : letter;
  }
  return line;
}

std::string write_item(const std::pair<const std::string, std::string>& setting) {
  return fmt::format("{}: {}", json_quote(setting.first), json_quote(setting.second));
}

std::string write_item(const StoredFile& file) {
  return on_one_line({{"name", file.name},
                      {"bytes", file.bytes},
                      {"head_bytes", file.head_bytes},
                      {"head_checksum", to_hex(file.head_checksum)}});
}

std::string write_item(const StoredPiece& piece) {
  std::vector<std::string> checksums(piece.checksums.size());
  std::ranges::transform(piece.checksums, checksums.begin(), to_hex);
  const Region& region = piece.region;
  OrderedJson record{{"name", piece.name},      {"role", role_name(piece.role)},
                     {"shape", region.shape},   {"corner", region.corner},
                     {"extent", region.extent}, {"begin", region.begin},
                     {"end", region.end},       {"file", piece.file},
                     {"offset", piece.offset},  {"checksums", checksums}};
  if (piece.format != StorageFormat::kPlain)
    record["format"] = kStorageNames.at(static_cast<size_t>(piece.format));
  return on_one_line(record);
}

template <typename Items>
std::string write_lines(const Items& items) {
  std::string text;
  for (const auto& item : items) text += (text.empty() ? "\n  " : ",\n  ") + write_item(item);
  return text.empty() ? text : text + "\n ";
}

uint64_t parse_checksum(const JsonField& field) {
  const std::string text = field.text();
  uint64_t checksum = 0;
  std::from_chars(text.data(), text.data() + text.size(), checksum, 16);
  if (to_hex(checksum) != text) field.refuse("is not 16 lower-case hexadecimal digits");
  return checksum;
}

template <typename Enum>
Enum parse_name(const JsonField& field, std::span<const std::string_view> names) {
  const auto found = std::ranges::find(names, field.text());
  if (found == names.end()) field.refuse(fmt::format("is not one of {}", fmt::join(names, ", ")));
  return static_cast<Enum>(found - names.begin());
}

Progress parse_progress(const JsonField& field) {
  const int64_t step = field["step"].integer();
  return {step, field["updates"].integer(0, step), field["epoch"].integer(), field["row"].integer(),
          field["decay_steps"].integer()};
}

std::string write_pair(const PairMark& pair) {
  if (pair.history == 0) return "";
  return fmt::format(" \"pair\": {},\n",
                     on_one_line({{"history", to_hex(pair.history)},
                                  {"grad_norm", to_hex(std::bit_cast<uint64_t>(pair.grad_norm))},
                                  {"supervised", pair.supervised},
                                  {"has_gradient", pair.has_gradient}}));
}

PairMark parse_pair(const JsonField& field) {
  if (field.is_missing()) return {};
  return {parse_checksum(field["history"]),
          std::bit_cast<double>(parse_checksum(field["grad_norm"])),
          field["supervised"].flag(false), field["has_gradient"].flag(false)};
}

// `names` holds the names taken so far: files and assets share a folder.
StoredFile parse_file(const JsonField& field, std::set<std::string>& names) {
  const int64_t bytes = field["bytes"].integer();
  StoredFile file{field["name"].file_name(), bytes, field["head_bytes"].integer(0, bytes),
                  parse_checksum(field["head_checksum"])};
  if (!names.insert(file.name).second) field.refuse("repeats the name " + json_quote(file.name));
  return file;
}

Region parse_region(const JsonField& field) {
  Region region{field["shape"].shape(), {}, field["extent"].shape()};
  for (const JsonField& item : field["corner"].items()) region.corner.push_back(item.integer());
  const size_t dimensions = region.shape.size();
  bool inside = region.corner.size() == dimensions && region.extent.size() == dimensions;
  for (size_t d = 0; inside && d < dimensions; ++d) {
    inside = region.corner[d] + region.extent[d] <= region.shape[d];
  }
  if (!inside) field.refuse(fmt::format("has a box outside its shape {}", region.shape));
  region.end = field["end"].integer(0, numel(region.extent));
  region.begin = field["begin"].integer(0, region.end);
  return region;
}

StoredPiece parse_piece(const JsonField& field, const std::map<std::string, StoredFile>& files) {
  StoredPiece piece{field["name"].text(), parse_name<StateRole>(field["role"], kRoleNames),
                    parse_region(field), field["file"].text(), field["offset"].integer()};
  if (!field["format"].is_missing())
    piece.format = parse_name<StorageFormat>(field["format"], kStorageNames);
  const int64_t count = piece.region.count();
  const auto found = files.find(piece.file);
  if (found == files.end()) field.refuse("names the unlisted file " + json_quote(piece.file));
  const StoredFile& file = found->second;
  if (piece.offset < file.head_bytes ||
      piece.offset + stored_bytes(piece.format, count) > file.bytes) {
    field.refuse("lies outside the data of " + json_quote(file.name));
  }
  for (const JsonField& item : field["checksums"].items()) {
    piece.checksums.push_back(parse_checksum(item));
  }
  const int64_t needed = (count + kChecksumValues - 1) / kChecksumValues;
  if (std::ssize(piece.checksums) != needed) {
    field.refuse(fmt::format("has {} checksums, but {} values need {}", piece.checksums.size(),
                             count, needed));
  }
  return piece;
}

Manifest parse_fields(const JsonField& root) {
  Manifest manifest{parse_progress(root["progress"])};
  manifest.progress.pair = parse_pair(root["pair"]);
  for (const auto& [name, value] : root["settings"].members()) {
    manifest.settings[name] = value.text();
  }

  std::set<std::string> names;
  std::map<std::string, StoredFile> files;
  for (const JsonField& field : root["files"].items()) {
    const StoredFile& file = manifest.files.emplace_back(parse_file(field, names));
    files[file.name] = file;
  }
  for (const JsonField& field : root["assets"].items()) {
    const StoredFile& asset = manifest.assets.emplace_back(parse_file(field, names));
    if (asset.head_bytes != asset.bytes) field.refuse("has a checksum of only a part of the file");
  }

  std::map<std::string, Shape> shapes;
  for (const JsonField& field : root["pieces"].items()) {
    const StoredPiece& piece = manifest.pieces.emplace_back(parse_piece(field, files));
    const Shape& shape = shapes.try_emplace(piece.name, piece.region.shape).first->second;
    if (shape != piece.region.shape) {
      field.refuse(fmt::format("gives {} the shape {}, and an earlier piece {}",
                               json_quote(piece.name), piece.region.shape, shape));
    }
  }
  return manifest;
}

}  // namespace

std::string_view role_name(StateRole role) {
  return kRoleNames.at(static_cast<size_t>(role));
}

std::vector<StoredFile> Manifest::all_files() const {
  std::vector<StoredFile> all = files;
  all.insert(all.end(), assets.begin(), assets.end());
  return all;
}

std::string write_manifest(const Manifest& manifest) {
  const Progress& progress = manifest.progress;
  const bool is_all_fp32 = std::ranges::all_of(manifest.pieces, [](const StoredPiece& piece) {
    return piece.format == StorageFormat::kPlain;
  });
  const std::string rest = fmt::format(
      R"( "format": "{}",
 "version": {},
 "progress": {{"step": {}, "updates": {}, "epoch": {}, "row": {}, "decay_steps": {}}},
{} "settings": {{{}}},
 "files": [{}],
 "assets": [{}],
 "pieces": [{}]
}}
)",
      kFormat, is_all_fp32 ? 1 : kCheckpointVersion, progress.step, progress.updates,
      progress.epoch, progress.row, progress.decay_steps, write_pair(progress.pair),
      write_lines(manifest.settings), write_lines(manifest.files), write_lines(manifest.assets),
      write_lines(manifest.pieces));
  return first_line(rest) + rest;
}

Manifest parse_manifest(std::string_view text, const std::string& file) {
  if (std::ssize(text) > kManifestByteLimit) {
    refuse_damaged(file, fmt::format("it has {} bytes, and the limit of a manifest is {}",
                                     text.size(), kManifestByteLimit));
  }
  // See Note [First line].
  const size_t rest = text.find('\n') + 1;
  if (text.substr(0, rest) != first_line(text.substr(rest))) {
    refuse_damaged(file, "its text does not match the checksum on its first line");
  }

  const JsonField root = JsonField::parse_stored(text, file);
  if (root["format"].text() != kFormat) root["format"].refuse("is not " + json_quote(kFormat));
  const int64_t version = root["version"].integer(1);
  if (version > kCheckpointVersion) {
    throw NewerVersionError(
        "{} is of checkpoint version {}, and this release reads up to version "
        "{}; upgrade Farspan",
        file, version, kCheckpointVersion);
  }
  return parse_fields(root);
}

}  // namespace farspan
