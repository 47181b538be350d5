// Vectors of LANES numbers, and the number formats that widen to them. Only `from_float16` names an instruction.
#pragma once

#include <immintrin.h>

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;
using Type = ffi::DataType;

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

constexpr int64_t kLanes = LANES;
typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));
typedef int16_t Halves __attribute__((vector_size(2 * LANES)));
typedef uint16_t HalfWords __attribute__((vector_size(2 * LANES)));
typedef uint8_t Bytes __attribute__((vector_size(LANES)));
typedef float Four __attribute__((vector_size(16)));

constexpr int64_t cdiv(int64_t a, int64_t b) { return (a + b - 1) / b; }

// With fewer bytes than a vector has, the rest is zero.
template <typename Vector = Floats>
INLINE Vector load(const void* from, int64_t bytes = sizeof(Vector)) {
  Vector vector = {};
  if (bytes >= int64_t(sizeof vector)) std::memcpy(&vector, from, sizeof vector);
  else std::memcpy(&vector, from, bytes);
  return vector;
}

INLINE void store(float* to, Floats vector, int64_t count = kLanes) {
  if (count >= kLanes) std::memcpy(to, &vector, sizeof vector);
  else std::memcpy(to, &vector, 4 * count);
}

// The sum of each vector's lanes.
INLINE Four add_lanes(const Floats (&vectors)[4]) {
  Four v[4];
  UNROLL for (int i = 0; i < 4; i++) {
#if LANES == 16
    auto eight = __builtin_shufflevector(vectors[i], vectors[i], 0, 1, 2, 3, 4, 5, 6, 7) +
                 __builtin_shufflevector(vectors[i], vectors[i], 8, 9, 10, 11, 12, 13, 14, 15);
#else
    auto eight = vectors[i];
#endif
    v[i] = __builtin_shufflevector(eight, eight, 0, 1, 2, 3) + __builtin_shufflevector(eight, eight, 4, 5, 6, 7);
  }
  auto pairs = [](Four a, Four b) {
    return __builtin_shufflevector(a, b, 0, 2, 4, 6) + __builtin_shufflevector(a, b, 1, 3, 5, 7);
  };
  return pairs(pairs(v[0], v[1]), pairs(v[2], v[3]));
}

// Within two units in the last place, and it keeps NaN. Below -87 it is zero, and above 88 it rises no more.
INLINE Floats exponential(Floats x) {
  Floats clipped = x < -87 ? -87 : x > 88 ? 88 : x;
  Floats shifted = clipped * 1.44269504f + 0x1.8p23f, power = shifted - 0x1.8p23f;
  Floats rest = clipped - power * 0.693359375f + power * 2.12194440e-4f, series = {};
  UNROLL for (float factorial : {5040, 720, 120, 24, 6, 2, 1, 1}) series = series * rest + 1 / factorial;
  return x < -87 ? 0 : series * Floats((Words(shifted) + 127) << 23);
}

// Exact for subnormals too, though XLA's threads flush those to zero in arithmetic.
INLINE Floats from_float16(HalfWords bits) {
#if LANES == 8
  return _mm256_cvtph_ps(__m128i(bits));
#elif defined(__AVX512F__)
  return _mm512_cvtph_ps(__m256i(bits));
#else  // To test 16 lanes on a CPU that has only 8.
  Floats values = {};
  for (int lane = 0; lane < kLanes; lane++) values[lane] = _cvtsh_ss(bits[lane]);
  return values;
#endif
}

// A format is read a step at a time. Each lane of a step holds `kParts` neighbouring values, and `part(step, p)` widens
// the p-th of every lane, so no value changes lanes. It is `kUnit` times too small, which its scale makes up for.
template <typename StepType, int parts, bool scaled = false, int unit = 1>
struct Format {
  using Step = StepType;
  static constexpr int kParts = parts, kColumns = parts * kLanes, kBits = 8 * sizeof(Step) / kColumns, kUnit = unit;
  static constexpr bool kScaled = scaled;
};

struct Float32 : Format<Floats, 1> {
  static INLINE Floats part(Step step, int) { return step; }
};

struct BFloat16 : Format<Words, 2> {
  static INLINE Floats part(Step step, int p) { return Floats(p ? step & 0xffff0000 : step << 16); }
};

struct Float16 : Format<HalfWords, 1> {
  static INLINE Floats part(Step step, int) { return from_float16(step); }
};

// The exponent and mantissa go to the bottom of a float16's exponent and the top of its mantissa. Only NaN, whose seven
// bits are all set, needs the exponent's top bit as well.
struct E4M3 : Format<HalfWords, 2, true, 1 << 8> {
  static INLINE Floats part(Step step, int p) {
    HalfWords bits = HalfWords(Halves(p ? step : step << 8) >> 1) & 0xbf80;
    return from_float16(bits | ((bits + 0x80) & 0x4000));
  }
};

struct E2M1 : Format<HalfWords, 4, true, 1 << 14> {
  static INLINE Floats part(Step step, int p) {
    return from_float16(HalfWords(Halves(step << (12 - 4 * p)) >> 3) & 0x8e00);
  }
};

struct Int4 : Format<Words, 8, true> {
  static INLINE Floats part(Step step, int p) { return __builtin_convertvector(Ints(step >> 4 * p & 15), Floats); }
};

// Up to a vector of numbers that have a byte or more each, in their own order. Plain bytes are whole numbers.
INLINE Floats widen(Type type, const void* numbers, int64_t first, int64_t count) {
  auto halves = [&] { return load<HalfWords>(static_cast<const char*>(numbers) + 2 * first, 2 * count); };
  auto bytes = [&] {
    return __builtin_convertvector(load<Bytes>(static_cast<const char*>(numbers) + first, count), HalfWords);
  };
  switch (type) {
    case Type::F32: return load(static_cast<const float*>(numbers) + first, 4 * count);
    case Type::BF16: return Floats(__builtin_convertvector(halves(), Words) << 16);
    case Type::F16: return from_float16(halves());
    case Type::F8E4M3FN: return E4M3::part(bytes(), 0) * float(E4M3::kUnit);
    case Type::F8E8M0FNU: {
      Words exponents = __builtin_convertvector(bytes(), Words);
      return Floats(exponents << 23 | Words(exponents == 255) >> 9);
    }
    default: return __builtin_convertvector(__builtin_convertvector(bytes(), Ints), Floats);
  }
}

// To the nearest number that `type` has.
INLINE Floats round_to(Type type, Floats x) {
  if (type == Type::BF16) return x != x ? x : Floats((Words(x) + 0x7fff + (Words(x) >> 16 & 1)) & 0xffff0000);
  if (type == Type::F16)
    for (int lane = 0; lane < kLanes; lane++) x[lane] = _cvtsh_ss(_cvtss_sh(x[lane], _MM_FROUND_TO_NEAREST_INT));
  return x;
}

// `count` activations from `first` on, in the order in which F's parts meet them, with zeros up to a whole step.
template <typename F>
void arrange(ffi::AnyBuffer x, int64_t first, int64_t count, Type rounding, float* to) {
  for (int64_t column = 0; column < count; column += F::kColumns) {
    float step[F::kColumns] = {};
    for (int64_t i = 0, left = count - column; i < std::min<int64_t>(left, F::kColumns); i += kLanes)
      store(step + i, round_to(rounding, widen(x.element_type(), x.untyped_data(), first + column + i, left - i)));
    for (int lane = 0; lane < kLanes; lane++)
      UNROLL for (int p = 0; p < F::kParts; p++) to[column + p * kLanes + lane] = step[lane * F::kParts + p];
  }
}
