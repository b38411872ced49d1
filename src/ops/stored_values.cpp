#include "ops/stored_values.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/error.h"
#include "ops/codec/codec.h"
#include "ops/kernels.h"
#include "ops/storage/storage.h"
#include "ops/threads.h"
#include "ops/views.h"

namespace farspan {
namespace {

// The most values that are held in fp32 on their way into or out of a format.
constexpr int64_t kStagedValues = int64_t{1} << 22;

void encode_on_cpu(const at::Tensor& values, const StoredValues& stored) {
  const StorageFormat format = stored.format();
  const storage::Encoding task{values.const_data_ptr<float>(), stored.array(), stored.count()};
  for_each_block_range(task.count, [&](int64_t first, int64_t end) {
    if (format == StorageFormat::kFp8) {
      encode(Wire::kFp8,
             floats_of(values)
                 .first(std::min(task.count, end * kBlockValues))
                 .subspan(first * kBlockValues),
             start_of(stored.data()) + first * block_bytes(format));
    } else if (format == StorageFormat::kInt8 || format == StorageFormat::kNf4) {
      storage::quantize(task, first, end);
    } else {
      storage::run(task, first, end);
    }
  });
}

}  // namespace

StoredValues::StoredValues(at::Tensor plain)
    : count_(plain.defined() ? plain.numel() : 0), data_(std::move(plain)) {}

StoredValues::StoredValues(StorageFormat format, int64_t count, at::Tensor data,
                           at::Tensor corrections)
    : format_(format),
      count_(count),
      data_(std::move(data)),
      corrections_(std::move(corrections)) {}

StoredValues StoredValues::zeros(StorageFormat format, int64_t count, at::TensorOptions options) {
  if (format == StorageFormat::kPlain) return at::zeros({count}, options);
  if (format == StorageFormat::kCorrectedBf16)
    return with_corrections(at::zeros({count}, options.dtype(at::kBFloat16)));
  return {format, count, at::zeros({stored_bytes(format, count)}, options.dtype(at::kByte))};
}

StoredValues StoredValues::with_corrections(const at::Tensor& bf16) {
  return {StorageFormat::kCorrectedBf16, bf16.numel(), bf16,
          bf16.new_zeros({bf16.numel()}, at::kChar)};
}

StoredValues StoredValues::from_bytes(StorageFormat format, int64_t count,
                                      const at::Tensor& bytes) {
  if (format == StorageFormat::kPlain) return bytes.view(at::kFloat);
  if (has_blocks(format)) return {format, count, bytes};
  return {format, count, bytes.narrow(0, 0, 2 * count).view(at::kBFloat16),
          bytes.narrow(0, 2 * count, count).view(at::kChar)};
}

int64_t StoredValues::nbytes() const {
  return (defined() ? static_cast<int64_t>(data_.nbytes()) : 0) +
         (corrections_.defined() ? count_ : 0);
}

const at::Tensor& StoredValues::tensor() const {
  if (!is_plain()) throw Error("values in a compact format were used as a plain tensor");
  return data_;
}

storage::Array StoredValues::array() const {
  return {format_, defined() ? data_.data_ptr() : nullptr,
          corrections_.defined() ? corrections_.data_ptr<int8_t>() : nullptr};
}

StoredValues StoredValues::narrow(int64_t first, int64_t count) const {
  if (!has_blocks(format_)) {
    const StoredValues part =
        moved([&](const at::Tensor& all) { return all.narrow(0, first, count); });
    return {format_, count, part.data_, part.corrections_};
  }
  if (first % kBlockValues != 0) throw Error("value {} does not start a block", first);
  return {format_, count,
          data_.narrow(0, stored_bytes(format_, first), stored_bytes(format_, count))};
}

StoredValues StoredValues::moved(const std::function<at::Tensor(const at::Tensor&)>& move) const {
  return {format_, count_, defined() ? move(data_) : data_,
          corrections_.defined() ? move(corrections_) : corrections_};
}

at::Tensor StoredValues::bytes() const {
  if (is_plain()) return data_.to(at::kCPU, at::kFloat).contiguous().view(at::kByte);
  if (has_blocks(format_)) return data_.cpu();
  const at::Tensor all = at::zeros({stored_bytes(format_, count_)}, at::kByte);
  const StoredValues joined = from_bytes(format_, count_, all);
  joined.data_.copy_(data_);
  joined.corrections_.copy_(corrections_);
  return all;
}

at::Tensor StoredValues::decoded(int64_t first, int64_t count) const {
  if (is_plain()) return data_.narrow(0, first, count);
  const int64_t skipped = first % kBlockValues;
  const at::Tensor values = data_.new_empty({skipped + count}, at::kFloat);
  Kernels::on(values.device()).decode_stored(narrow(first - skipped, skipped + count), values);
  return values.narrow(0, skipped, count);
}

bool StoredValues::is_finite() const {
  if (is_plain()) return all_finite(data_);
  for (int64_t first = 0; first < count_; first += kStagedValues) {
    if (!all_finite(decoded(first, std::min(kStagedValues, count_ - first)))) return false;
  }
  return true;
}

void StoredValues::zero() const {
  data_.zero_();
  if (corrections_.defined()) corrections_.zero_();
}

void StoredValues::assign(const at::Tensor& values) const {
  if (is_plain()) {
    data_.copy_(values);
  } else if (data_.is_cpu()) {
    encode_on_cpu(values, *this);
  } else if (format_ == StorageFormat::kFp8 && !values.is_cpu()) {
    Kernels::on(data_.device())
        .encode(Wire::kFp8, values, data_.narrow(0, 0, encoded_bytes(Wire::kFp8, count_)));
  } else {
    const StoredValues staged = zeros(format_, count_, at::kCPU);
    encode_on_cpu(values.cpu(), staged);
    data_.copy_(staged.data_);
    if (corrections_.defined()) corrections_.copy_(staged.corrections_);
  }
}

void StoredValues::fill(const std::function<void(int64_t, const at::Tensor&)>& read) const {
  if (is_plain() && data_.is_cpu() && data_.scalar_type() == at::kFloat) return read(0, data_);
  for (int64_t first = 0; first == 0 || first < count_; first += kStagedValues) {
    const at::Tensor values = at::empty({std::min(kStagedValues, count_ - first)}, at::kFloat);
    read(first, values);
    narrow(first, values.numel()).assign(values);
  }
}

storage::Update CompactUpdate::task() const {
  return {step,
          key,
          master.array(),
          gradient.array().data,
          first_moment.array().data,
          second_moment.array().data,
          master.count()};
}

storage::Decoding decoding_task(const StoredValues& from, const at::Tensor& to) {
  return {from.array(), to.data_ptr(), to.scalar_type() == at::kBFloat16, from.count()};
}

bool all_finite(const at::Tensor& values) {
  if (values.numel() == 0) return true;
  const auto [least, most] = values.aminmax();
  return std::isfinite(least.item<double>()) && std::isfinite(most.item<double>());
}

}  // namespace farspan
