// Many rows of activations by a band, which is widened and transposed once for them all. No sum then crosses lanes.
#pragma once

#include <vector>

#include "dot.h"

// A panel is two vectors of a band's rows, for each of up to kDepth columns.
constexpr int64_t kPanelRows = 2 * kLanes, kDepth = 768;
// From this many rows of activations on, it pays to transpose the band.
constexpr int64_t kGemmRows = 32;

template <typename F>
void fill_panel(const Band& band, int64_t top, int64_t first, int64_t depth, Floats* panel) {
  using Step = typename F::Step;
  constexpr int64_t kBytes = sizeof(Step) / kLanes;  // Of a lane, whose neighbouring values move together.
  const int64_t words = depth / F::kParts, width = F::kScaled ? band.columns / band.scales_per_row : 0;
  auto row = [&](int64_t i) { return std::min(top + i, band.rows - 1); };
  alignas(64) char moved[kDepth / F::kParts][kPanelRows * kBytes];
  for (int64_t i = 0; i < kPanelRows; i++) {
    const char* from = band.values + (row(i) * band.columns + first) * F::kBits / 8;
    UNROLL for (int64_t word = 0; word < words; word++)
      std::memcpy(&moved[word][i * kBytes], from + word * kBytes, kBytes);
  }
  for (int half = 0; half < 2; half++) {
    Floats scale = 1 + Floats{}, zero = float(F::kZero) + Floats{};
    for (int64_t word = 0, until = 0; word < words; word++) {
      if (int64_t column = first + word * F::kParts; F::kScaled && column >= until) {
        until = (column / width + 1) * width;
        for (int lane = 0; lane < kLanes; lane++) {
          int64_t block = row(half * kLanes + lane) * band.scales_per_row + column / width;
          scale[lane] = band.scales[block], zero[lane] = band.zeros ? band.zeros[block] : F::kZero;
        }
      }
      UNROLL for (int p = 0; p < F::kParts; p++) {
        Floats value = F::part(load<Step>(&moved[word][half * sizeof(Step)]), p) * F::unit(p);
        panel[(word * F::kParts + p) * 2 + half] = F::kScaled ? (value - zero * F::unit(0)) * scale : value;
      }
    }
  }
}

// Sets `count` of each row's results from `top` on or, past the first columns, adds to them.
template <int R>
APART void panel_tile(const float* const* x, int64_t first, int64_t depth, const Floats* panel,
                      float* const* out, int64_t top, int64_t count) {
  Floats sums[R][2] = {};
  const float* rows[R];
  UNROLL for (int r = 0; r < R; r++) rows[r] = x[r] + first, __builtin_prefetch(out[r] + top);
  _Pragma("GCC unroll 4") for (int64_t k = 0; k < depth; k++)
    UNROLL for (int r = 0; r < R; r++)
      UNROLL for (int half = 0; half < 2; half++) sums[r][half] += rows[r][k] * panel[2 * k + half];
  UNROLL for (int r = 0; r < R; r++) UNROLL for (int half = 0; half < 2; half++)
    if (int64_t left = count - half * kLanes; left > 0) {
      float* to = out[r] + top + half * kLanes;
      store(to, first ? load(to, 4 * left) + sums[r][half] : sums[r][half], left);
    }
}

// As `dot`, but each x[r] is in its own order. The band's columns must be whole lanes.
template <typename F>
void gemm(const float* const* x, int64_t count, const Band band, float* const* out) {
  thread_local std::vector<Floats> room;
  room.resize(std::max<size_t>(room.size(), cdiv(band.rows, kPanelRows) * 2 * kDepth));
  const int64_t most = F::kParts * cdiv(band.columns / F::kParts, cdiv(band.columns, kDepth));
  for (int64_t first = 0; first < band.columns; first += most) {
    const int64_t depth = std::min(most, band.columns - first);
    auto panel = [&, all = room.data()](int64_t top) { return all + top / kLanes * depth; };
    for (int64_t top = 0; top < band.rows; top += kPanelRows) fill_panel<F>(band, top, first, depth, panel(top));
    in_tiles<6>(count, [&](auto size, int64_t row) {
      for (int64_t top = 0; top < band.rows; top += kPanelRows)
        panel_tile<size>(x + row, first, depth, panel(top), out + row, top, band.rows - top);
    });
  }
}
