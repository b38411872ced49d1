// The storage kernels for one block of values. The plain, Highway and CUDA forms all compile this
// text, and give the same bits; see Note [Identical results]. So it has no include guard.
//
// A form supplies a type `Lanes`, which says how the block is spread over vectors or threads:
//   Floats, Words           a float or a uint32_t, or a vector of them
//   kSteps, place(step)     the caller takes kSteps such vectors, which start at these places
//   load(array, place)      as Words; zero past the end of a partial block
//   store(words, array, place)
//   indices(place)          each lane's place
//   largest(words)          over all who share the block
//   writes_scale()          true for one of them
// and the functions of ops/storage/scalar_lanes.h for those two types.

// NOLINTBEGIN(readability-redundant-typename): CUDA code is C++17
template <typename Lanes>
struct Block {
  typename Lanes::Floats values[Lanes::kSteps];
};

// For each value, the bits that decide which way its master and its moments are rounded. A second
// moment changes the slowest, and so needs the finest draw.
template <typename Lanes>
struct Noise {
  typename Lanes::Words words[Lanes::kSteps];
};
// NOLINTEND(readability-redundant-typename)

constexpr int kMasterNoise = 24;  // each of these is the lowest of its bits
constexpr int kFirstMomentNoise = 16;
constexpr int kSecondMomentNoise = 5;
constexpr uint32_t kToNearest = 0x8080'8080;

constexpr float kSquareRootMax = 127;
constexpr float kFourthRootMax = 255;
// No moment's scale is smaller, so no code stands for a subnormal number.
constexpr float kLeastScale = 0x1p-90F;

template <StorageFormat Format>
FARSPAN_BLOCK_FUNCTION uint8_t* start_of_block(void* data, int64_t block) {
  return static_cast<uint8_t*>(data) + block * block_bytes(Format);
}

FARSPAN_BLOCK_FUNCTION float& scale_of(void* block) {
  return *static_cast<float*>(block);
}

FARSPAN_BLOCK_FUNCTION int8_t* as_signed(uint8_t* codes) {
  return reinterpret_cast<int8_t*>(codes);
}

// As scalar::Fp8::value(), but for the NaN code, which is never written.
template <typename Lanes, typename Words>
FARSPAN_BLOCK_FUNCTION auto fp8_values(const Lanes& lanes, Words codes) {
  using scalar::Fp8;
  const Words magnitude = codes & lanes.words(Fp8::kSignCode - 1);
  const auto normal =
      from_bits(shift_left<Fp8::kDroppedBits>(magnitude) + lanes.words(Fp8::kRebias));
  const auto subnormal = normal + normal - lanes.floats(Fp8::kMinNormal);
  return from_bits(smaller(to_bits(normal), to_bits(subnormal)) |
                   (codes & lanes.words(scalar::kSignBit)));
}

template <StorageFormat Format, typename Lanes>
FARSPAN_BLOCK_FUNCTION auto load_values(const Lanes& lanes, uint8_t* block, int place) {
  uint8_t* const codes = block + scalar::kScaleBytes;
  if constexpr (Format == StorageFormat::kFp8) {
    return fp8_values(lanes, lanes.load(as_signed(codes), place)) *
           lanes.floats(1 / scalar::Fp8::kMax) * lanes.floats(scale_of(block));
  } else if constexpr (Format == StorageFormat::kSquareRoot8) {
    const auto root =
        to_floats(lanes.load(as_signed(codes), place)) * lanes.floats(1 / kSquareRootMax);
    return root * magnitude(root) * lanes.floats(scale_of(block));
  } else if constexpr (Format == StorageFormat::kFourthRoot8) {
    const auto root = to_floats(lanes.load(codes, place)) * lanes.floats(1 / kFourthRootMax);
    return root * root * (root * root) * lanes.floats(scale_of(block));
  } else {
    const auto scale =
        lanes.floats(scalar::Bf16::value(reinterpret_cast<uint16_t*>(block)[place / kGroupValues]));
    if constexpr (Format == StorageFormat::kInt8) {
      return to_floats(lanes.load(as_signed(block + kGroupScaleBytes), place)) * scale;
    } else {
      constexpr int kHalf = kBlockValues / 2;
      const auto pairs = lanes.load(block + kGroupScaleBytes, place % kHalf);
      return nf4_levels(place < kHalf ? pairs & lanes.words(0xF) : shift_right<4>(pairs)) * scale;
    }
  }
}

template <StorageFormat Format, typename Lanes>
FARSPAN_BLOCK_FUNCTION Block<Lanes> load_block(const Lanes& lanes, void* data, int64_t block) {
  Block<Lanes> result;
  FARSPAN_UNROLL
  for (int i = 0; i < Lanes::kSteps; ++i)
    result.values[i] =
        load_values<Format>(lanes, start_of_block<Format>(data, block), lanes.place(i));
  return result;
}

// From fp32, or from kCorrectedBf16.
template <typename Lanes>
FARSPAN_BLOCK_FUNCTION auto load_master(const Lanes& lanes, Array from, int64_t block, int place) {
  const int64_t first = block * kBlockValues;
  if (from.format == StorageFormat::kPlain)
    return from_bits(lanes.load(static_cast<float*>(from.data) + first, place));
  return from_bits(shift_left<16>(lanes.load(static_cast<uint16_t*>(from.data) + first, place)) +
                   shift_left<8>(lanes.load(from.corrections + first, place)));
}

// The bits of a value, to which less than 2^16 can be added without turning a NaN into a number.
template <typename Lanes, typename Floats>
FARSPAN_BLOCK_FUNCTION auto roundable_bits(const Lanes& lanes, Floats values) {
  return smaller(to_bits(magnitude(values)), lanes.words(scalar::kNan)) |
         (to_bits(values) & lanes.words(scalar::kSignBit));
}

template <typename Lanes, typename Floats, typename Words>
FARSPAN_BLOCK_FUNCTION void store_master(const Lanes& lanes, Floats values, Words noise, Array to,
                                         int64_t block, int place) {
  const int64_t first = block * kBlockValues;
  if (to.format == StorageFormat::kPlain) {
    lanes.store(to_bits(values), static_cast<float*>(to.data) + first, place);
    return;
  }
  const Words kept =
      shift_right<8>(roundable_bits(lanes, values) + shift_right<kMasterNoise>(noise));
  const Words nearest = shift_right<8>(kept + lanes.words(0x80));
  lanes.store(nearest, static_cast<uint16_t*>(to.data) + first, place);
  lanes.store(kept - shift_left<8>(nearest), to.corrections + first, place);
}

// The offset is strictly between 0 and 1, so a value that is a code but for fp32's own rounding
// stays that code.
template <int FirstBit, int EndBit, typename Lanes, typename Floats, typename Words>
FARSPAN_BLOCK_FUNCTION Words rounded(const Lanes& lanes, Floats values, Words noise) {
  constexpr uint32_t kDraws = 1U << (EndBit - FirstBit);
  const Floats draw = to_floats(shift_right<FirstBit>(noise) & lanes.words(kDraws - 1));
  return truncated(values + (draw * lanes.floats(1.0F / kDraws) + lanes.floats(0.5F / kDraws)));
}

template <StorageFormat Format, typename Lanes>
FARSPAN_BLOCK_FUNCTION void store_moments(const Lanes& lanes, const Block<Lanes>& moments,
                                          const Noise<Lanes>& noise, void* data, int64_t block) {
  auto absmax = lanes.words(0);
  FARSPAN_UNROLL
  for (const auto& values : moments.values) absmax = larger(absmax, to_bits(magnitude(values)));
  float scale = scalar::block_scale(lanes.largest(absmax));
  scale = scalar::has_codes(scale) && scale < kLeastScale ? kLeastScale : scale;
  uint8_t* const start = start_of_block<Format>(data, block);
  uint8_t* const codes = start + scalar::kScaleBytes;
  if (lanes.writes_scale()) scale_of(start) = scale;
  if (!scalar::has_codes(scale)) {
    for (int i = 0; i < Lanes::kSteps; ++i) lanes.store(lanes.words(0), codes, lanes.place(i));
    return;
  }

  constexpr bool kIsFirst = Format == StorageFormat::kSquareRoot8;
  const auto inverse =
      lanes.floats(kIsFirst ? kSquareRootMax / sqrtf(scale) : kFourthRootMax / sqrtf(sqrtf(scale)));
  FARSPAN_UNROLL
  for (int i = 0; i < Lanes::kSteps; ++i) {
    const auto bits = to_bits(moments.values[i]);
    if constexpr (kIsFirst) {
      const auto root = square_root(magnitude(moments.values[i]));
      const auto code =
          rounded<kFirstMomentNoise, kMasterNoise>(lanes, root * inverse, noise.words[i]);
      const auto minus = lanes.words(0) - shift_right<31>(bits);
      lanes.store((code ^ minus) - minus, as_signed(codes), lanes.place(i));
    } else {
      // A first moment that is divided by a second of zero would throw its weight far off.
      const auto root = square_root(square_root(moments.values[i]));
      const auto code =
          rounded<kSecondMomentNoise, kFirstMomentNoise>(lanes, root * inverse, noise.words[i]);
      lanes.store(larger(code, smaller(bits, lanes.words(1))), codes, lanes.place(i));
    }
  }
}

template <typename Lanes>
FARSPAN_BLOCK_FUNCTION void run_block(const Lanes& lanes, const Encoding& task, int64_t block) {
  Block<Lanes> from;
  Noise<Lanes> noise;
  for (int i = 0; i < Lanes::kSteps; ++i) {
    from.values[i] = from_bits(lanes.load(task.from + block * kBlockValues, lanes.place(i)));
    noise.words[i] = lanes.words(kToNearest);
  }
  if (task.to.format == StorageFormat::kSquareRoot8) {
    store_moments<StorageFormat::kSquareRoot8>(lanes, from, noise, task.to.data, block);
  } else if (task.to.format == StorageFormat::kFourthRoot8) {
    store_moments<StorageFormat::kFourthRoot8>(lanes, from, noise, task.to.data, block);
  } else {
    for (int i = 0; i < Lanes::kSteps; ++i)
      store_master(lanes, from.values[i], noise.words[i], task.to, block, lanes.place(i));
  }
}

template <StorageFormat Format, typename Lanes>
FARSPAN_BLOCK_FUNCTION void decode_block(const Lanes& lanes, const Decoding& task, int64_t block) {
  const int64_t first = block * kBlockValues;
  Block<Lanes> from;
  if constexpr (has_blocks(Format)) {
    from = load_block<Format>(lanes, task.from.data, block);
  } else {
    for (int i = 0; i < Lanes::kSteps; ++i)
      from.values[i] = load_master(lanes, task.from, block, lanes.place(i));
  }
  FARSPAN_UNROLL
  for (int i = 0; i < Lanes::kSteps; ++i) {
    if (!task.to_bf16) {
      lanes.store(to_bits(from.values[i]), static_cast<float*>(task.to) + first, lanes.place(i));
      continue;
    }
    const auto bits = roundable_bits(lanes, from.values[i]);
    const auto half =
        (shift_right<16>(bits) & lanes.words(1)) + lanes.words(scalar::Bf16::kUnderHalf);
    lanes.store(shift_right<16>(bits + half), static_cast<uint16_t*>(task.to) + first,
                lanes.place(i));
  }
}

template <typename Lanes>
FARSPAN_BLOCK_FUNCTION void run_block(const Lanes& lanes, const Decoding& task, int64_t block) {
  switch (task.from.format) {
    case StorageFormat::kPlain:
    case StorageFormat::kCorrectedBf16:
      return decode_block<StorageFormat::kCorrectedBf16>(lanes, task, block);
    case StorageFormat::kFp8:
      return decode_block<StorageFormat::kFp8>(lanes, task, block);
    case StorageFormat::kSquareRoot8:
      return decode_block<StorageFormat::kSquareRoot8>(lanes, task, block);
    case StorageFormat::kFourthRoot8:
      return decode_block<StorageFormat::kFourthRoot8>(lanes, task, block);
    case StorageFormat::kInt8:
      return decode_block<StorageFormat::kInt8>(lanes, task, block);
    case StorageFormat::kNf4:
      return decode_block<StorageFormat::kNf4>(lanes, task, block);
  }
}

// See Note [Stochastic rounding]. The factors are those of MurmurHash3's finaliser.
template <typename Lanes>
FARSPAN_BLOCK_FUNCTION Noise<Lanes> draw_noise(const Lanes& lanes, uint32_t key) {
  Noise<Lanes> noise;
  FARSPAN_UNROLL
  for (int i = 0; i < Lanes::kSteps; ++i) {
    const auto bits = (lanes.indices(lanes.place(i)) + lanes.words(key)) * lanes.words(0x85EB'CA6B);
    noise.words[i] = (bits ^ shift_right<15>(bits)) * lanes.words(0xC2B2'AE35);
  }
  return noise;
}

template <typename Lanes>
FARSPAN_BLOCK_FUNCTION void run_block(const Lanes& lanes, const Update& task, int64_t block) {
  const kernel::AdamWStep& step = task.step;
  const Noise<Lanes> noise =
      draw_noise(lanes, task.key + static_cast<uint32_t>(block * kBlockValues));
  Block<Lanes> change = load_block<StorageFormat::kFp8>(lanes, task.gradient, block);
  FARSPAN_UNROLL
  for (auto& gradient : change.values) gradient = gradient * lanes.floats(step.grad_scale);

  if (task.first_moment != nullptr) {
    Block<Lanes> first = load_block<StorageFormat::kSquareRoot8>(lanes, task.first_moment, block);
    Block<Lanes> second = load_block<StorageFormat::kFourthRoot8>(lanes, task.second_moment, block);
    FARSPAN_UNROLL
    for (int i = 0; i < Lanes::kSteps; ++i) {
      const auto gradient = change.values[i];
      auto& mean = first.values[i];
      auto& square = second.values[i];
      mean = mean + (gradient - mean) * lanes.floats(step.first_share);
      square = square + (gradient * gradient - square) * lanes.floats(step.second_share);
      change.values[i] =
          mean / (square_root(square) * lanes.floats(step.root_scale) + lanes.floats(step.epsilon));
    }
    store_moments<StorageFormat::kSquareRoot8>(lanes, first, noise, task.first_moment, block);
    store_moments<StorageFormat::kFourthRoot8>(lanes, second, noise, task.second_moment, block);
  }

  FARSPAN_UNROLL
  for (int i = 0; i < Lanes::kSteps; ++i) {
    const auto master =
        load_master(lanes, task.master, block, lanes.place(i)) * lanes.floats(step.weight_scale) -
        change.values[i] * lanes.floats(step.step_size);
    store_master(lanes, master, noise.words[i], task.master, block, lanes.place(i));
  }
}
