#include "ops/kernel_check.h"

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <c10/core/GradMode.h>

#include <functional>

#include "base/error.h"
#include "base/text.h"
#include "ops/codec/plain.h"
#include "ops/storage/storage.h"
#include "ops/tensors.h"
#include "ops/views.h"

namespace farspan {
namespace {

// The scalar code that defines the wire and storage formats.
class PlainCodecs final : public Kernels {
 public:
  void encode(Wire wire, const at::Tensor& values, const at::Tensor& bytes) const override {
    plain::encode(wire, floats_of(values), start_of(bytes));
  }
  void decode(Wire wire, const at::Tensor& bytes, const at::Tensor& values,
              bool add) const override {
    (add ? plain::decode_add : plain::decode)(wire, start_of(bytes), floats_of(values));
  }
  void decode_stored(const StoredValues& stored, const at::Tensor& values) const override {
    storage::plain::run(decoding_task(stored, values), 0, blocks_for(stored.count()));
  }
  void update_compact(const CompactUpdate& update) const override {
    storage::plain::run(update.task(), 0, blocks_for(update.master.count()));
  }
};

// Noise of very different magnitudes, whose last block is partial.
StoredValues stored_noise(StorageFormat format, c10::Device device, uint64_t seed) {
  const at::Tensor noise =
      at::randn({3 * kBlockValues - 5}, at::detail::createCPUGenerator(seed), at::kFloat);
  const StoredValues stored =
      StoredValues::zeros(format, noise.numel(), at::dtype(at::kFloat).device(device));
  stored.assign(noise.pow(format == StorageFormat::kFourthRoot8 ? 6 : 3));
  return stored;
}

// The bytes that each format decodes to.
at::Tensor try_decodings(const Kernels& kernels, c10::Device device) {
  using enum StorageFormat;
  Tensors results;
  for (const StorageFormat format :
       {kCorrectedBf16, kFp8, kSquareRoot8, kFourthRoot8, kInt8, kNf4}) {
    const StoredValues stored = stored_noise(format, device, 1);
    for (const at::ScalarType dtype : {at::kFloat, at::kBFloat16}) {
      const at::Tensor values = stored.data().new_empty({stored.count()}, dtype);
      kernels.decode_stored(stored, values);
      results.push_back(values.cpu().view(at::kByte));
    }
  }
  return at::cat(results);
}

// The bytes of the state after an update of each kind.
at::Tensor try_updates(const Kernels& kernels, c10::Device device) {
  using enum StorageFormat;
  CompactUpdate update{.step = {0.5F, 0.99F, 0.1F, 0.001F, 0.01F, 2, 1e-8F},
                       .key = 0xFFFF'FF00,
                       .gradient = stored_noise(kFp8, device, 1)};
  const StoredValues first = stored_noise(kSquareRoot8, device, 2);
  const StoredValues second = stored_noise(kFourthRoot8, device, 3);
  Tensors results;
  for (const StorageFormat format : {kPlain, kCorrectedBf16}) {
    update.master = stored_noise(format, device, 4);
    for (const bool has_moments : {true, false}) {
      update.first_moment = has_moments ? first : StoredValues();
      update.second_moment = has_moments ? second : StoredValues();
      kernels.update_compact(update);
    }
    results.push_back(update.master.bytes());
  }
  return at::cat({at::cat(results), first.bytes(), second.bytes()});
}

// Runs a kernel on some [token, value] noise, and returns what it wrote.
using Trial = std::function<at::Tensor(const Kernels&, const at::Tensor& noise)>;

at::Tensor try_rope(const Kernels& kernels, const at::Tensor& noise) {
  const at::Tensor heads = noise.unflatten(1, {4, -1}).narrow(1, 1, 3);
  const Tensors angles = noise.unflatten(1, {8, -1}).split(1, 1);
  const at::Tensor out = noise.new_empty(heads.sizes());
  kernels.rope(heads, angles[0], angles[1], -1, out);
  return out;
}

at::Tensor try_swiglu(const Kernels& kernels, const at::Tensor& noise) {
  const at::Tensor out = noise.new_empty({noise.size(0), noise.size(1) / 2});
  kernels.swiglu(noise, out);
  return out;
}

at::Tensor try_swiglu_backward(const Kernels& kernels, const at::Tensor& noise) {
  const at::Tensor out = at::empty_like(noise);
  kernels.swiglu_backward(noise, noise.narrow(1, 1, noise.size(1) / 2), out);
  return out;
}

// The first token has no target.
at::Tensor targets_for(const at::Tensor& logits) {
  return at::arange(-1, 7 * logits.size(0) - 1, 7, logits.options().dtype(at::kLong));
}

at::Tensor try_softmax_sums(const Kernels& kernels, const at::Tensor& noise) {
  const at::Tensor sums = noise.new_empty({3, noise.size(0)}, at::kFloat);
  kernels.softmax_sums(noise.slice(1, 0, -3), targets_for(noise), sums);
  return sums;
}

at::Tensor try_logit_gradients(const Kernels& kernels, const at::Tensor& noise) {
  const at::Tensor logits = noise.slice(1, 0, -3).clone();
  const at::Tensor largest = logits.amax(1).to(at::kFloat);
  kernels.logit_gradients(logits, targets_for(noise), largest, largest / 8, 0.5F);
  return logits;
}

bool agrees(const Trial& trial, const Kernels& kernels, at::TensorOptions options) {
  // Sizes of whole vectors and of partial ones, below a warp's and above.
  return std::ranges::all_of(std::array{72, 1024, 1096}, [&](int64_t size) {
    const at::Tensor noise =
        at::randn({9, size}, at::detail::createCPUGenerator(size)).mul_(3).to(options.dtype());
    const at::Tensor expected = trial(Kernels(), noise.to(at::kDouble));
    const at::Tensor actual = trial(kernels, noise.to(options)).cpu().to(expected.scalar_type());
    return actual.allclose(expected, options.dtype() == at::kFloat ? 1e-5 : 0x1p-7, 1e-4);
  });
}

}  // namespace

std::vector<std::string> wrong_codecs(const Kernels& kernels, c10::Device device) {
  // One block at each magnitude from subnormal to nearly infinite; the last block is partial.
  const at::Tensor magnitudes = at::arange(-150, 126, at::kDouble).exp2().unsqueeze(1);
  const at::Tensor values =
      (at::rand({magnitudes.size(0), kBlockValues}, at::detail::createCPUGenerator(1)).sub(0.5) *
       magnitudes)
          .to(at::kFloat)
          .flatten()
          .slice(0, 0, -3);
  std::vector<std::string> names;
  for (const Wire wire : {Wire::kBf16, Wire::kFp8, Wire::kInt8, Wire::kInt4}) {
    const auto round_trip = [&](const Kernels& codecs, c10::Device where) {
      const at::Tensor sums = values.to(where, false, /*copy=*/true);
      const at::Tensor bytes = sums.new_empty({encoded_bytes(wire, sums.numel())}, at::kByte);
      codecs.encode(wire, sums, bytes);
      codecs.decode(wire, bytes, sums, /*add=*/true);
      return at::cat({bytes, sums.view(at::kByte)}).cpu();
    };
    if (!round_trip(kernels, device).equal(round_trip(PlainCodecs(), c10::kCPU)))
      names.push_back(fmt::format("the {} codec", wire_name(wire)));
  }
  return names;
}

std::vector<std::string> wrong_storage_kernels(const Kernels& kernels, c10::Device device) {
  std::vector<std::string> names;
  if (!try_decodings(kernels, device).equal(try_decodings(PlainCodecs(), c10::kCPU)))
    names.emplace_back("decoding stored values");
  if (!try_updates(kernels, device).equal(try_updates(PlainCodecs(), c10::kCPU)))
    names.emplace_back("the update of 8-bit state");
  return names;
}

std::vector<std::string> wrong_fused_kernels(const Kernels& kernels, c10::Device device) {
  const c10::NoGradGuard no_grad;
  std::vector<std::string> names;
  for (const auto& [name, trial] : {std::pair<const char*, Trial>{"RoPE", try_rope},
                                    {"SwiGLU", try_swiglu},
                                    {"SwiGLU's backward", try_swiglu_backward},
                                    {"the softmax", try_softmax_sums},
                                    {"the loss's gradient", try_logit_gradients}}) {
    for (const at::ScalarType dtype : {at::kFloat, at::kBFloat16}) {
      if (!agrees(trial, kernels, at::dtype(dtype).device(device)))
        names.push_back(fmt::format("{} in {}", name, dtype == at::kFloat ? "fp32" : "bf16"));
    }
  }
  return names;
}

void check_kernels(c10::Device device) {
  const Kernels& kernels = Kernels::on(device);
  if (!kernels.why_plain().empty()) return;
  std::vector<std::string> names = wrong_codecs(kernels, device);
  std::ranges::move(wrong_storage_kernels(kernels, device), std::back_inserter(names));
  std::ranges::move(wrong_fused_kernels(kernels, device), std::back_inserter(names));
  if (names.empty()) return;
  throw Error("the kernels for {} give wrong results on {}; install Farspan again with {}",
              show_list(names, "and"), device.str(),
              device.is_cpu() ? "another C++ compiler"
                              : "another CUDA toolkit, or with -DFARSPAN_CUDA=OFF");
}

}  // namespace farspan
