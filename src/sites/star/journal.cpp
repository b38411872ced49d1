#include "sites/star/journal.h"

#include <nlohmann/json.hpp>

#include <memory>
#include <numeric>
#include <set>
#include <utility>

#include "base/hash.h"
#include "base/json.h"

namespace farspan::star {
namespace {

constexpr int kJournalVersion = 1;
constexpr int64_t kMostHeadBytes = 16 << 20;
constexpr size_t kChecksumBytes = 16;

}  // namespace

std::string encode_site_samples(const SiteSamples& samples) {
  return nlohmann::json(samples).dump();
}

SiteSamples decode_site_samples(const std::string& text, const std::string& file) {
  SiteSamples samples;
  for (const auto& [site, count] : JsonField::parse_stored(text, file).members())
    samples[site] = count.integer();
  return samples;
}

Journal::Journal(fs::path folder, uint64_t settings, UpdateShape shape)
    : folder_(std::move(folder)), settings_(settings), shape_(std::move(shape)) {
  make_folder(folder_);
}

fs::path Journal::path_of(int64_t first_step) const {
  return folder_ / fmt::format("after-{}", first_step);
}

std::function<void()> Journal::append(const JournalEntry& entry) {
  std::string used;
  for (const bool is_used : entry.sum.used) used += is_used ? '1' : '0';
  const nlohmann::json head{{"version", kJournalVersion},
                            {"settings", to_hex(settings_)},
                            {"after", entry.first_step},
                            {"step", entry.progress.step},
                            {"updates", entry.progress.updates},
                            {"decay_steps", entry.progress.decay_steps},
                            {"samples", encode_site_samples(entry.samples)},
                            {"applied", !entry.sum.fragments.empty()},
                            {"used", used}};
  const auto file = std::make_shared<File>(File::create(path_of(entry.first_step)));
  int64_t size = 0;
  uint64_t checksum = 0;
  const auto write = [&](const std::string& bytes) {
    file->write_at(size, bytes.data(), bytes.size());
    size += std::ssize(bytes);
    checksum = hash_text(bytes, checksum);
  };
  write(head.dump() + '\n');
  for (const std::string& fragment : entry.sum.fragments) write(fragment);
  write(to_hex(checksum));
  sizes_[entry.first_step] = size;
  return [file, folder = folder_] {
    file->sync();
    sync_folder(folder);
  };
}

JournalEntry Journal::read(const fs::path& path) const {
  const std::vector<int64_t>& sizes = shape_.fragment_bytes;
  const std::string content =
      read_file(path, std::reduce(sizes.begin(), sizes.end(), kMostHeadBytes));
  std::string_view rest = content;
  uint64_t checksum = 0;
  const auto take = [&](size_t size) {
    if (size > rest.size()) refuse_damaged(path, "it is cut short");
    const std::string_view bytes = rest.substr(0, size);
    rest.remove_prefix(size);
    checksum = hash_text(bytes, checksum);
    return bytes;
  };
  const JsonField head =
      JsonField::parse_stored(take(std::min(rest.find('\n'), rest.size()) + 1), path);
  if (head["version"].integer() > kJournalVersion)
    throw NewerVersionError("{} was written by a later release of Farspan; use that one",
                            path.string());
  if (head["settings"].text() != to_hex(settings_))
    throw OtherSettings("{} holds steps that were taken with other settings", folder_.string());

  JournalEntry entry{head["after"].integer(),
                     {.step = head["step"].integer(head["after"].integer() + 1),
                      .updates = head["updates"].integer(),
                      .decay_steps = head["decay_steps"].integer()},
                     decode_site_samples(head["samples"].text(), path)};
  for (const char is_used : head["used"].text()) entry.sum.used.push_back(is_used == '1');
  if (head["applied"].flag(false)) {
    for (const int64_t size : sizes) entry.sum.fragments.emplace_back(take(size));
  }
  if (rest.size() != kChecksumBytes || rest != to_hex(checksum) ||
      path != path_of(entry.first_step) || entry.sum.used.size() != shape_.tensors)
    refuse_damaged(path, "it does not match its checksum");
  return entry;
}

std::optional<std::string> Journal::replay(int64_t step, bool is_forced,
                                           const std::function<void(const JournalEntry&)>& redo) {
  std::optional<std::string> fault;
  std::set<fs::path> unused{fs::directory_iterator(folder_), {}};
  while (!fault && unused.contains(path_of(step))) {
    JournalEntry entry;
    try {
      entry = read(path_of(step));
    } catch (const NewerVersionError&) {
      throw;
    } catch (const OtherSettings& error) {
      if (!is_forced) {
        throw OtherSettings(
            "{}. Use those, which options.toml has, or another --out; --force-resume takes the "
            "steps after {} again",
            error.what(), step);
      }
      fault = error.what();
      continue;
    } catch (const InputError& error) {
      fault = error.what();
      continue;
    }
    redo(entry);
    unused.erase(path_of(step));
    sizes_[step] = static_cast<int64_t>(fs::file_size(path_of(step)));
    step = entry.progress.step;
  }
  for (const fs::path& path : unused) {
    if (path.filename().string().starts_with("after-")) fs::remove(path);
  }
  return fault;
}

void Journal::forget_up_to(int64_t step) {
  for (; !sizes_.empty() && sizes_.begin()->first < step; sizes_.erase(sizes_.begin()))
    fs::remove(path_of(sizes_.begin()->first));
}

int64_t Journal::bytes() const {
  int64_t bytes = 0;
  for (const auto& [step, size] : sizes_) bytes += size;
  return bytes;
}

}  // namespace farspan::star
