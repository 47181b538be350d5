// The dot products of a few rows of activations with a band of a matrix's rows, which are widened in registers.
#pragma once

#include <type_traits>

#include "vectors.h"

// For one step of any row: the first scale that it needs, and each lane's from there.
struct ScalePlaces {
  Ints lanes;
  int64_t first;
};

struct Band {
  const char* values;
  int64_t rows, columns;
  const char* ahead = nullptr;  // As many bytes again, which will be needed next and are prefetched meanwhile.
  // A vector's worth may be read past the last of each.
  const float *scales = nullptr, *zeros = nullptr;
  int64_t scales_per_row = 0;
  const ScalePlaces* places = nullptr;
};

// R rows of x by row `top` of each of the band's C parts. A CPU fetches several such streams a quarter faster than one,
// and prefetching them only slows it. The order of each sum is the same whatever R and C are.
template <typename F, int R, int C>
INLINE void dot_tile(const float* const* x, const Band& band, int64_t top, float* const* out) {
  using Step = typename F::Step;
  const int64_t stride = band.columns * F::kBits / 8, whole = band.columns / F::kColumns;
  int64_t rows[C];
  UNROLL for (int c = 0; c < C; c++) rows[c] = std::min(top + c * cdiv(band.rows, C), band.rows - 1);
  Floats sums[R][4] = {};

  auto add = [&](int64_t step, int64_t bytes) __attribute__((always_inline)) {
    auto by_lane = [&](const float* numbers, int c) {
      const ScalePlaces& places = band.places[step];
      return __builtin_shuffle(load(numbers + rows[c] * band.scales_per_row + places.first), places.lanes);
    };
    auto activations = [&](int r, int p) { return load(x[r] + step * F::kArranged + p * kLanes); };
    Floats own[R][4] = {};  // This step's sums, which are scaled once.
    auto& into = F::kScaled ? own : sums;
    UNROLL for (int p = 0; p < F::kParts; p++) {
      Floats weights[C];
      UNROLL for (int c = 0; c < C; c++)
        weights[c] = F::part(load<Step>(band.values + rows[c] * stride + step * sizeof(Step), bytes), p);
      UNROLL for (int r = 0; r < R; r++)
        UNROLL for (int c = 0; c < C; c++) into[r][c] += weights[c] * activations(r, p);
    }
    if constexpr (F::kScaled) UNROLL for (int c = 0; c < C; c++) {
      const Floats scale = by_lane(band.scales, c);
      const Floats zero = F::kZero && band.zeros ? by_lane(band.zeros, c) : float(F::kZero) + Floats{};
      UNROLL for (int r = 0; r < R; r++) {
        if (F::kZero) own[r][c] += zero * activations(r, F::kParts);
        sums[r][c] += own[r][c] * scale;
      }
    }
  };
  for (int64_t step = 0; step < whole; step++) add(step, sizeof(Step));
  if (int64_t bytes = stride % sizeof(Step)) add(whole, bytes);
  UNROLL for (int r = 0; r < R; r++) {
    Four totals = add_lanes(sums[r]);
    UNROLL for (int c = 0; c < C; c++) out[r][rows[c]] = totals[c];
  }
}

// Calls `tile(size, first)` over `count` rows, in the fewest tiles of at most `most`. The size is a constant.
template <int most, typename Tile>
INLINE void in_tiles(int64_t count, const Tile& tile, int64_t first = 0) {
  for (; count - first > (most - 1) * cdiv(count - first, most); first += most)
    tile(std::integral_constant<int, most>(), first);
  if constexpr (most > 1) in_tiles<most - 1>(count, tile, first);
}

// out[r][row] = x[r] . band[row], where each x[r] is as `arrange` leaves it.
template <typename F>
APART void dot(const float* const* x, int64_t count, const Band band, float* const* out) {
  in_tiles<F::kScaled || kLanes == 16 ? 6 : 3>(count, [&](auto size, int64_t first) {
    // The sums must fit in the registers, of which AVX2 has 16 and AVX-512 32. A scaled format has two sets of them.
    constexpr int R = size, C = R == 1 ? 4 : F::kScaled ? (R == 2 ? 3 : kLanes / 8) : R == 2 || kLanes == 16 ? 4 : 3;
    for (int64_t top = 0, bytes = C * band.columns * F::kBits / 8; top < cdiv(band.rows, C); top++) {
      if (band.ahead && first == 0)
        for (int64_t line = 0; line < bytes; line += 64) __builtin_prefetch(band.ahead + top * bytes + line);
      dot_tile<F, R, C>(x + first, band, top, out + first);
    }
  });
}
