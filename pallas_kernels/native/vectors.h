// Vectors of LANES numbers, and the number formats that widen to them.
#pragma once

#include <immintrin.h>

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;
using Type = ffi::DataType;

#define INLINE inline __attribute__((always_inline))
#define APART __attribute__((noinline))  // For a loop that needs all the registers.
#define UNROLL _Pragma("GCC unroll 16")

constexpr int64_t kLanes = LANES;
typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));
typedef uint16_t Halves __attribute__((vector_size(2 * LANES)));
typedef uint16_t AllHalves __attribute__((vector_size(4 * LANES)));
typedef uint8_t AllBytes __attribute__((vector_size(4 * LANES)));
typedef uint8_t Table __attribute__((vector_size(16)));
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
  typedef int32_t Places __attribute__((vector_size(16)));
  Four v[4];
  UNROLL for (int i = 0; i < 4; i++) {
    union { Floats whole; Four parts[kLanes / 4]; } split = {vectors[i]};
    v[i] = split.parts[0];
    UNROLL for (int part = 1; part < kLanes / 4; part++) v[i] += split.parts[part];
  }
  auto pairs = [](Four a, Four b) {
    return __builtin_shuffle(a, b, Places{0, 2, 4, 6}) + __builtin_shuffle(a, b, Places{1, 3, 5, 7});
  };
  return pairs(pairs(v[0], v[1]), pairs(v[2], v[3]));
}

// A series of seven terms about the nearest power of two. It keeps NaN.
// Below -87 it is zero, and above 88 it rises no more.
INLINE Floats exponential(Floats x) {
  Floats clipped = x < -87 ? -87 : x > 88 ? 88 : x;
  Floats shifted = clipped * 1.44269504f + 0x1.8p23f, power = shifted - 0x1.8p23f;
  Floats rest = clipped - power * 0.693359375f + power * 2.12194440e-4f, series = {};
  UNROLL for (float factorial : {5040, 720, 120, 24, 6, 2, 1, 1}) series = series * rest + 1 / factorial;
  return x < -87 ? 0 : series * Floats((Words(shifted) + 127) << 23);
}

// `from_float16` is exact for subnormals too, though XLA's threads flush those to zero in arithmetic.
// `look_up` takes each byte's low four bits as an index, and gives 0 where its top bit is set.
#if LANES == 8
INLINE Floats from_float16(Halves bits) { return _mm256_cvtph_ps(__m128i(bits)); }
INLINE AllBytes look_up(Table table, AllBytes indices) {
  return AllBytes(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(__m128i(table)), __m256i(indices)));
}
#elif defined(__AVX512F__)
INLINE Floats from_float16(Halves bits) { return _mm512_cvtph_ps(__m256i(bits)); }
INLINE AllBytes look_up(Table table, AllBytes indices) {
  return AllBytes(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(__m128i(table)), __m512i(indices)));
}
#else  // To test 16 lanes on a CPU that has only 8.
inline Floats from_float16(Halves bits) {
  Floats values = {};
  for (int lane = 0; lane < kLanes; lane++) values[lane] = _cvtsh_ss(bits[lane]);
  return values;
}
inline AllBytes look_up(Table table, AllBytes indices) {
  for (int i = 0; i < 4 * kLanes; i++) indices[i] = indices[i] & 0x80 ? 0 : table[indices[i] & 15];
  return indices;
}
#endif

// A format is read a step at a time. Each lane of a step holds `kParts` neighbouring values, and `part(step, p)` widens
// the p-th of every lane. The result times `unit(p)` is the value, and the activations make up for that.
template <typename StepType, int parts, bool scaled = false, int zero = 0>
struct Format {
  using Step = StepType;
  static constexpr bool kScaled = scaled;
  static constexpr int kZero = zero;  // What a part holds for a value of 0, unless the weight has its own zeros.
  static constexpr int kParts = parts, kColumns = parts * kLanes, kBits = 8 * sizeof(Step) / kColumns;
  static constexpr int kArranged = (parts + bool(zero)) * kLanes;  // The numbers that `arrange` makes for each step.
  static constexpr float unit(int) { return 1; }
};

struct Float32 : Format<Floats, 1> {
  static INLINE Floats part(Step step, int) { return step; }
};

struct BFloat16 : Format<Words, 2> {
  static INLINE Floats part(Step step, int p) { return Floats(p ? step & 0xffff0000 : step << 16); }
};

struct Float16 : Format<Halves, 1> {
  static INLINE Floats part(Step step, int) { return from_float16(step); }
};

// Formats of 8 bits and fewer are widened within their lanes, since a CPU is slow to cross them.
// This one becomes bfloat16. Its exponent and mantissa, with subnormals normalised by a table, fill one byte.
// Another has the sign, and the top bits of the exponent: none for zero, and all for NaN.
struct E4M3 : Format<Words, 4, true> {
  static constexpr float unit(int) { return 1 << 8; }
  static INLINE Floats part(Step step, int p) {
    AllBytes size = AllBytes(step) | 0x80;
    AllBytes low = size - look_up(Table{128, 17, 10, 7, 4, 3, 2, 1}, size - 16);
    AllBytes high = AllBytes(step >> 4 & 0x08080808) | (low < 3 ? low : 3) | (AllBytes(low == 255) & 4);
    AllHalves lows = AllHalves(low), highs = AllHalves(high);
    Words pairs = Words(p % 2 ? lows >> 8 | (highs & 0xff00) : (lows & 0xff) | highs << 8);
    return Floats(p / 2 ? pairs << 4 & 0xfff00000 : pairs << 20);
  }
};

// Twice each value is a whole number, which 12 more makes a byte.
struct E2M1 : Format<Words, 8, true, 12> {
  static constexpr float unit(int p) { return 0.5f / (1 << p / 2 * 8); }
  static INLINE Floats part(Step step, int p) {
    AllBytes codes = AllBytes(step >> p % 2 * 4) & 15;
    Ints bytes = Ints(look_up(Table{12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0}, codes));
    return __builtin_convertvector(bytes & 0x1f << p / 2 * 8, Floats);
  }
};

struct Int4 : Format<Words, 8, true, 8> {
  static constexpr float unit(int p) { return 1.0f / (1 << p % 4 * 4); }
  static INLINE Floats part(Step step, int p) {
    return __builtin_convertvector(Ints(step >> p / 4 * 16 & 15 << p % 4 * 4), Floats);
  }
};

// Up to a vector of numbers that have a byte or more each, in their own order. Plain bytes are whole numbers.
INLINE Floats widen(Type type, const void* numbers, int64_t first, int64_t count) {
  auto halves = [&] { return load<Halves>(static_cast<const char*>(numbers) + 2 * first, 2 * count); };
  auto bytes = [&] {
    Bytes stored = load<Bytes>(static_cast<const char*>(numbers) + first, count);
    return __builtin_convertvector(__builtin_convertvector(stored, Halves), Words);
  };
  switch (type) {
    case Type::F32: return load(static_cast<const float*>(numbers) + first, 4 * count);
    case Type::BF16: return Floats(__builtin_convertvector(halves(), Words) << 16);
    case Type::F16: return from_float16(halves());
    case Type::F8E4M3FN: return E4M3::part(bytes(), 0) * E4M3::unit(0);
    case Type::F8E8M0FNU: return Floats(bytes() << 23 | Words(bytes() == 255) >> 9);
    default: return __builtin_convertvector(Ints(bytes()), Floats);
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
// If F has a zero, what multiplies that follows each step: the negated sum of each lane's activations.
template <typename F>
void arrange(ffi::AnyBuffer x, int64_t first, int64_t count, Type rounding, float* to) {
  for (int64_t column = 0; column < count; column += F::kColumns, to += F::kArranged) {
    float step[F::kColumns] = {};
    for (int64_t i = 0, left = count - column; i < std::min<int64_t>(left, F::kColumns); i += kLanes)
      store(step + i, round_to(rounding, widen(x.element_type(), x.untyped_data(), first + column + i, left - i)));
    Floats sum = {}, part = {};
    UNROLL for (int p = 0; p < F::kParts; p++) {
      UNROLL for (int lane = 0; lane < kLanes; lane++) part[lane] = step[lane * F::kParts + p];
      store(to + p * kLanes, part * F::unit(p)), sum += part;
    }
    if (F::kZero) store(to + F::kColumns, -sum * F::unit(0));
  }
}
