#include "data/dataset.h"

#include <algorithm>
#include <span>
#include <utility>

#include "base/error.h"
#include "base/hash.h"
#include "data/cache.h"

namespace farspan {
namespace {

constexpr int64_t kReportRows = 1 << 18;

struct RowView {
  std::span<const int32_t> inputs;
  std::span<const int32_t> targets;
};

// The rows of one file, at one sequence length.
struct FileRows {
  TokenFile tokens;
  FileKind kind;
  int64_t sequence_length;
  int64_t first;  // the index of its first row in the data set

  int64_t size() const {
    if (kind != FileKind::kText) return tokens.size();
    const int64_t count = std::ssize(tokens.sequence(0).ids);
    return count < 2 ? 0 : (count - 2) / sequence_length + 1;
  }

  bool is_truncated(int64_t index) const {
    return kind != FileKind::kText && std::ssize(tokens.sequence(index).ids) > sequence_length;
  }

  RowView row(int64_t index) const {
    const bool text = kind == FileKind::kText;
    const auto [ids, labels] = tokens.sequence(text ? 0 : index);
    const int64_t start = text ? index * sequence_length : 0;
    // A window takes its last target from the next; a record is cut before it is shifted.
    const int64_t length = std::min(std::ssize(ids) - start - 1, sequence_length - (text ? 0 : 1));
    if (length <= 0) return {};
    return {ids.subspan(start, length), labels.subspan(start + 1, length)};
  }
};

uint64_t hash_row(const RowView& row, uint64_t seed) {
  seed = hash_bytes(row.inputs.data(), row.inputs.size_bytes(), seed);
  return hash_bytes(row.targets.data(), row.targets.size_bytes(), seed);
}

}  // namespace

struct Dataset::Impl {
  std::vector<FileRows> files;
  int64_t size = 0;
  uint64_t fingerprint = 0;
  std::vector<std::string> warnings;
};

Dataset::Dataset(const DataSource& source) {
  if (source.files.empty()) throw InputError("--data names no file; give text or JSONL files");
  if (source.sequence_length < 1) {
    throw InputError("--seq-len is {}; it must be at least 1", source.sequence_length);
  }
  // A file that is missing or of a wrong kind is reported before any is tokenized.
  std::vector<FileKind> kinds(source.files.size());
  std::ranges::transform(source.files, kinds.begin(), find_file_kind);

  Impl impl;
  int64_t truncated = 0;
  std::string first_truncated;
  for (size_t f = 0; f < kinds.size(); ++f) {
    const fs::path& path = source.files[f];
    const FileRows& rows = impl.files.emplace_back(
        FileRows{load_tokens(path, kinds[f], source), kinds[f], source.sequence_length, impl.size});
    const int64_t count = rows.size();
    if (count == 0) {
      throw InputError("{} has fewer than the 2 tokens that one row needs; give a longer text",
                       path.string());
    }
    for (int64_t i = 0; i < count; ++i) {
      impl.fingerprint = hash_row(rows.row(i), impl.fingerprint);
      if (rows.is_truncated(i) && truncated++ == 0) {
        first_truncated = fmt::format("row {} of {}", i + 1, path.string());
      }
      if (source.on_progress && (i + 1) % kReportRows == 0) source.on_progress(path, i + 1, count);
    }
    impl.size += count;
  }
  if (truncated > 0) {
    impl.warnings.push_back(fmt::format(
        "truncated {} of {} rows to --seq-len {}, starting with {}; raise --seq-len to keep them "
        "whole",
        truncated, impl.size, source.sequence_length, first_truncated));
  }
  impl_ = std::make_shared<const Impl>(std::move(impl));
}

int64_t Dataset::size() const {
  return impl_->size;
}

Row Dataset::row(int64_t index) const {
  if (index < 0 || index >= size()) throw Error("there is no row {} among {} rows", index, size());
  const FileRows& rows =
      *std::prev(std::ranges::upper_bound(impl_->files, index, {}, &FileRows::first));
  const auto [inputs, targets] = rows.row(index - rows.first);
  return {{inputs.begin(), inputs.end()}, {targets.begin(), targets.end()}};
}

uint64_t Dataset::fingerprint() const {
  return impl_->fingerprint;
}

const std::vector<std::string>& Dataset::warnings() const {
  return impl_->warnings;
}

}  // namespace farspan
