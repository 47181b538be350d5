// Reading a paged cache, and the products of queries with its keys.
#pragma once

#include <cmath>
#include <vector>

#include "gemm.h"

constexpr int64_t kPageSize = 128;

// Keys or values [pages, heads, page size, dim], and the page table row of each token.
struct Pages {
  ffi::AnyBuffer stored, scales, table, rows;

  // The number of the vector at that position. A page outside the cache counts as the nearest one inside.
  int64_t find(int64_t token, int64_t head, int64_t position) const {
    int64_t entry = rows.typed_data<int32_t>()[token] * table.dimensions()[1] + position / kPageSize;
    int64_t page = std::clamp<int64_t>(table.typed_data<int32_t>()[entry], 0, stored.dimensions()[0] - 1);
    return (page * stored.dimensions()[1] + head) * kPageSize + position % kPageSize;
  }

  const char* at(int64_t vector) const {
    int64_t bytes = stored.dimensions()[3] * ffi::ByteWidth(stored.element_type());
    return static_cast<const char*>(stored.untyped_data()) + vector * bytes;
  }
};

// A format of pages, whose scales are applied to whole sums.
template <typename F>
struct Unscaled : F {
  static constexpr bool kScaled = false;
};

// Some queries, and their products with the keys of one block.
template <typename F>
struct Scores {
  int64_t dim, pitch;
  bool many;
  std::vector<Floats> room;
  std::vector<float*> queries, products;

  // Query i is the `index(i)`-th of q's tokens and heads.
  template <typename Index>
  Scores(ffi::AnyBuffer q, int64_t count, const Index& index)
      : dim(q.dimensions()[2]), pitch(cdiv(dim, F::kColumns) * F::kColumns),
        many(count >= kGemmRows && dim % F::kParts == 0), room(count * (pitch + kPageSize) / kLanes),
        queries(count), products(count) {
    for (int64_t i = 0; i < count; i++) {
      queries[i] = reinterpret_cast<float*>(room.data()) + i * (pitch + kPageSize), products[i] = queries[i] + pitch;
      (many ? arrange<Float32> : arrange<F>)(q, index(i) * dim, dim, Type::F32, queries[i]);
    }
  }

  void meet(const char* keys, int64_t count, const char* ahead) {
    (many ? gemm<F> : dot<F>)(queries.data(), queries.size(), {keys, count, dim, ahead}, products.data());
  }
};

// A maximum that skips NaN.
INLINE float largest(const float* numbers, int64_t count) {
  Floats peaks = -INFINITY + Floats{};
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) peaks = load(numbers + i) > peaks ? load(numbers + i) : peaks;
  float peak = -INFINITY;
  for (int lane = 0; lane < kLanes; lane++) peak = std::max(peak, peaks[lane]);
  for (; i < count; i++) peak = std::max(peak, numbers[i]);
  return peak;
}
