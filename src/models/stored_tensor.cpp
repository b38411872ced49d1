#include "models/stored_tensor.h"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <map>

#include "base/error.h"
#include "base/hash.h"
#include "ops/stored_values.h"

namespace farspan {
namespace {

constexpr int64_t kChunkValues = int64_t{1} << 20;
constexpr int64_t kSampleBytes = 4096;

using Location = WeightIndex::Location;

at::ScalarType dtype_of(const Location& location) {
  static const std::map<std::string, at::ScalarType> kTypes = {
      {"F32", at::kFloat}, {"BF16", at::kBFloat16}, {"F16", at::kHalf}, {"F64", at::kDouble}};
  const auto found = kTypes.find(location.entry.dtype);
  if (found == kTypes.end()) {
    throw InputError("{}: {} has dtype {}; weights must be F32, BF16, F16 or F64",
                     location.file.string(), location.entry.name, location.entry.dtype);
  }
  return found->second;
}

// Reads values [first, first + out.numel()) of a stored tensor.
void read_values(const File& file, const Location& location, int64_t first, const at::Tensor& out) {
  for (int64_t done = 0; done < out.numel(); done += kChunkValues) {
    const at::Tensor part = out.slice(0, done, done + kChunkValues);
    const at::Tensor stored = at::empty({part.numel()}, dtype_of(location));
    file.read_at(location.entry.offset + (first + done) * stored.element_size(), stored.data_ptr(),
                 stored.nbytes());
    part.copy_(stored);
  }
}

}  // namespace

Shape StoredTensor::shape() const {
  Shape sizes = location.entry.shape;
  if (transposed) std::ranges::reverse(sizes);
  return sizes;
}

void StoredTensor::check_dtype() const {
  dtype_of(location);
}

void StoredTensor::read(const Region& region, const at::Tensor& values) const {
  const File file = File::open(location.file);
  if (transposed) {
    const at::Tensor whole = at::empty(location.entry.shape, at::kFloat);
    read_values(file, location, 0, whole.flatten());
    copy_region(whole.t(), region, values);
  } else {
    for_each_shared_run(region, Region::whole(region.shape), [&](const SharedRun& run) {
      read_values(file, location, run.in_second, values.narrow(0, run.in_first, run.count));
    });
  }
  if (!all_finite(values)) {
    throw InputError("{}: {} holds a NaN or an infinity", location.file.string(),
                     location.entry.name);
  }
}

uint64_t StoredTensor::sample(uint64_t hash) const {
  const File file = File::open(location.file);
  std::string bytes(std::min(kSampleBytes, location.entry.bytes), '\0');
  const int64_t last_offset = location.entry.bytes - std::ssize(bytes);
  for (const int64_t offset : {int64_t{0}, last_offset / 2, last_offset}) {
    file.read_at(location.entry.offset + offset, bytes.data(), bytes.size());
    hash = hash_text(bytes, hash);
  }
  return hash;
}

void copy_region(const at::Tensor& whole, const Region& region, const at::Tensor& values) {
  const at::Tensor flat = whole.flatten();
  for_each_shared_run(region, Region::whole(region.shape), [&](const SharedRun& run) {
    values.narrow(0, run.in_first, run.count).copy_(flat.narrow(0, run.in_second, run.count));
  });
}

bool same_values(const Shape& shape, const RegionReader& first, const RegionReader& second) {
  Region part = Region::whole(shape);
  for (const int64_t count = part.end; part.begin < count; part.begin = part.end) {
    part.end = std::min(count, part.begin + kChunkValues);
    const at::Tensor pair = at::empty({2, part.count()}, at::kFloat);
    first(part, pair[0]);
    second(part, pair[1]);
    if (!pair[0].equal(pair[1])) return false;
  }
  return true;
}

}  // namespace farspan
