// One token of lightning attention's recurrence, in one pass over each state.
#pragma once

#include <vector>

#include "threads.h"

// q, k, v and out are [rows, heads, dim], and the pool [rows, heads, dim, dim]. An index outside it means no row.
inline void advance(ffi::ThreadPool& pool, const float* q, const float* k, const float* v, const float* shrink,
                    const int32_t* initial, const int32_t* final, ffi::AnyBuffer states, ffi::AnyBuffer out) {
  const int64_t rows = out.dimensions()[0], heads = out.dimensions()[1], dim = out.dimensions()[2];
  parallel_for(pool, rows * heads, 2 * rows * heads * dim * dim, [&](int64_t task) {
    auto state = [&](int64_t row) {
      bool inside = row >= 0 && row < states.dimensions()[0];
      return inside ? states.typed_data<float>() + (row * heads + task % heads) * dim * dim : nullptr;
    };
    float *from = state(initial[task / heads]), *to = state(final[task / heads]);
    std::vector<Floats> sums(cdiv(dim, kLanes));
    for (int64_t i = 0; i < dim; i++) {
      const float query = q[task * dim + i], key = k[task * dim + i], change = shrink[task % heads];
      for (int64_t j = 0; j < dim; j += kLanes) {
        if (from) __builtin_prefetch(from + i * dim + j + 1024);
        Floats old = from ? load(from + i * dim + j, 4 * (dim - j)) : Floats{};
        Floats now = old + change * old + key * load(v + task * dim + j, 4 * (dim - j));
        if (to) store(to + i * dim + j, now, dim - j);
        sums[j / kLanes] += query * now;
      }
    }
    std::memcpy(out.typed_data<float>() + task * dim, sums.data(), 4 * dim);
  });
}
