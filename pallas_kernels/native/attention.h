// Attention for tokens that share no keys, and the choice of the blocks that they attend to.
#pragma once

#include <cmath>
#include <numeric>
#include <vector>

#include "dot.h"
#include "threads.h"

constexpr int64_t kPageSize = 128;
constexpr int64_t kMostSplits = 16;  // Of one token's blocks for one KV head, among the threads.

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

// Some heads' queries, and their products with the keys of one block.
template <typename F>
struct Scores {
  int64_t dim, pitch;
  std::vector<float> room;
  std::vector<float*> queries, products;

  Scores(ffi::AnyBuffer q, int64_t first, int64_t heads)
      : dim(q.dimensions()[2]), pitch(cdiv(dim, F::kColumns) * F::kColumns), room(heads * (pitch + kPageSize)) {
    for (int64_t head = 0; head < heads; head++) {
      queries.push_back(&room[head * (pitch + kPageSize)]), products.push_back(queries[head] + pitch);
      arrange<F>(q, (first + head) * dim, dim, Type::F32, queries[head]);
    }
  }

  void meet(const char* keys, int64_t count, const char* ahead) {
    dot<F>(queries.data(), queries.size(), {keys, count, dim, ahead}, products.data());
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

// sums[r] = shrink[r] * sums[r] + weights[r] @ values, with each row of sums in the order of F's parts.
template <typename F, int R>
INLINE void add_values(float* const* weights, const Band& values, const float* shrink, float* sums, int64_t pitch) {
  using Step = typename F::Step;
  const int64_t stride = values.columns * F::kBits / 8;
  auto add = [&](int64_t step, int64_t bytes) __attribute__((always_inline)) {
    Floats totals[R][F::kParts] = {};
    for (int64_t key = 0; key < values.rows; key++) {
      __builtin_prefetch(values.ahead + (step * values.rows + key) * sizeof(Step));
      Step stored = load<Step>(values.values + key * stride + step * sizeof(Step), bytes);
      UNROLL for (int r = 0; r < R; r++)
        UNROLL for (int p = 0; p < F::kParts; p++) totals[r][p] += weights[r][key] * F::part(stored, p);
    }
    UNROLL for (int r = 0; r < R; r++) UNROLL for (int p = 0; p < F::kParts; p++) {
      float* sum = sums + r * pitch + (step * F::kParts + p) * kLanes;
      store(sum, shrink[r] * load(sum) + totals[r][p]);
    }
  };
  for (int64_t step = 0; step < values.columns / F::kColumns; step++) add(step, sizeof(Step));
  if (int64_t bytes = stride % sizeof(Step)) add(values.columns / F::kColumns, bytes);
}

// Each token sees the positions from its begin up to its end, and if `blocks` is not empty only its KV head's of those.
template <typename F>
void attend(ffi::ThreadPool& pool, ffi::AnyBuffer q, Pages keys, Pages values, const int32_t* begins,
            const int32_t* ends, ffi::AnyBuffer blocks, int64_t block_size, float* out) {
  const int64_t tokens = q.dimensions()[0], dim = q.dimensions()[2], kv_heads = keys.stored.dimensions()[1];
  const int64_t group = q.dimensions()[1] / kv_heads, pitch = cdiv(dim, F::kColumns) * F::kColumns;
  const int64_t chosen = blocks.element_count() / (tokens * kv_heads);

  // An owner is one token's KV head, and a split some of the spans of positions that it sees.
  struct Span { int64_t vector, count; };
  struct Split { int64_t owner, first, end; };
  std::vector<Span> spans;
  std::vector<Split> splits;
  std::vector<int64_t> first_split = {0};
  for (int64_t owner = 0; owner < tokens * kv_heads; owner++) {
    const int64_t token = owner / kv_heads, begin = begins[token], end = ends[token], first = spans.size();
    for (int64_t i = chosen ? 0 : begin / block_size; i < (chosen ? chosen : cdiv(end, block_size)); i++) {
      int64_t block = chosen ? blocks.typed_data<int32_t>()[owner * chosen + i] : i;
      int64_t from = std::max(begin, block * block_size), to = std::min(end, (block + 1) * block_size);
      if (from < to) spans.push_back({keys.find(token, owner % kv_heads, from), to - from});
    }
    const int64_t last = spans.size(), size = std::max<int64_t>(2, cdiv(last - first, kMostSplits));
    for (int64_t i = first; i < last; i += size) splits.push_back({owner, i, std::min(i + size, last)});
    first_split.push_back(splits.size());
  }

  // For each split and head: the weighted values, the largest score, and the weights' sum, in which that score is 1.
  std::vector<float> sums(splits.size() * group * pitch), totals(splits.size() * group), peaks(totals.size(), -1e30f);
  parallel_for(pool, splits.size(), spans.size() * block_size * group * dim, [&](int64_t index) {
    const auto [owner, first, end] = splits[index];
    Scores<F> scores(q, owner * group, group);
    std::vector<float> shrink(group);
    for (int64_t i = first; i < end; i++) {
      const auto [vector, count] = spans[i];
      auto scale = [&, vector = vector, count = count](ffi::AnyBuffer scales, int64_t key) {
        if (F::kBits > 8) return 1 + Floats{};
        return load(scales.typed_data<float>() + vector + key, 4 * (count - key));
      };
      scores.meet(keys.at(vector), count, values.at(vector));
      for (int64_t head = 0; head < group; head++) {
        float *weights = scores.products[head], &peak = peaks[index * group + head], before = peak;
        for (int64_t key = 0; key < count; key += kLanes)
          store(weights + key, load(weights + key) * scale(keys.scales, key) * float(1 / std::sqrt(dim)));
        std::fill(weights + count, weights + cdiv(count, kLanes) * kLanes, -INFINITY);
        peak = std::max(peak, largest(weights, count)), shrink[head] = std::exp(before - peak);
        Floats total[4] = {};
        for (int64_t key = 0; key < count; key += kLanes) {
          Floats weight = exponential(load(weights + key) - peak);
          total[0] += weight, store(weights + key, weight * scale(values.scales, key));
        }
        totals[index * group + head] = shrink[head] * totals[index * group + head] + add_lanes(total)[0];
      }
      const Band band = {values.at(vector), count, dim, keys.at(spans[std::min<int64_t>(i + 1, spans.size() - 1)].vector)};
      in_tiles<std::min(6, 12 / F::kParts)>(group, [&](auto size, int64_t head) {
        add_values<F, size>(&scores.products[head], band, &shrink[head], &sums[(index * group + head) * pitch], pitch);
      });
    }
  });

  parallel_for(pool, tokens * kv_heads * group, sums.size(), [&](int64_t head) {
    const int64_t first = first_split[head / group] * group + head % group, end = first_split[head / group + 1] * group;
    float peak = -INFINITY, total = 0;
    std::vector<float> merged(pitch);
    for (int64_t i = first; i < end; i += group) peak = std::max(peak, peaks[i]);
    for (int64_t i = first; i < end; i += group) {
      float share = std::exp(peaks[i] - peak);
      total += share * totals[i];
      for (int64_t j = 0; j < pitch; j++) merged[j] += share * sums[i * pitch + j];
    }
    for (int64_t j = 0; j < dim; j++) {
      int64_t within = j % F::kColumns, place = j - within + within % F::kParts * kLanes + within / F::kParts;
      out[head * dim + j] = total == 0 ? 0 : F::unit(0) * merged[place] / total;
    }
  });
}

struct Rule {
  int64_t block_size, top_blocks, init_blocks, local_blocks;
};

// As `select_blocks`, for tokens at these positions, or at -1 for none.
template <typename F>
void select(ffi::ThreadPool& pool, ffi::AnyBuffer q, Pages keys, const int32_t* positions, Rule rule, int32_t* out) {
  const int64_t tokens = q.dimensions()[0], heads = q.dimensions()[1], size = rule.block_size, top = rule.top_blocks;
  constexpr int64_t kTaskBlocks = 4;
  auto seen = [&](int64_t token) { return positions[token] < 0 ? 0 : positions[token] / size + 1; };

  // Only the blocks between the first and the local ones compete, and only once not all of them fit.
  std::vector<std::vector<float>> best(tokens);
  std::vector<std::pair<int64_t, int64_t>> tasks;
  for (int64_t token = 0; token < tokens; token++) {
    if (seen(token) <= top) continue;
    best[token].resize(heads * seen(token));
    for (int64_t block = rule.init_blocks; block < seen(token) - rule.local_blocks; block += kTaskBlocks)
      tasks.emplace_back(token, block);
  }
  parallel_for(pool, tasks.size(), tasks.size() * kTaskBlocks * size * heads * q.dimensions()[2], [&](int64_t index) {
    const auto [token, first] = tasks[index];
    Scores<F> scores(q, token * heads, heads);
    for (int64_t block = first; block < std::min(first + kTaskBlocks, seen(token) - rule.local_blocks); block++) {
      scores.meet(keys.at(keys.find(token, 0, block * size)), size, keys.at(keys.find(token, 0, (block + 1) * size)));
      for (int64_t head = 0; head < heads; head++)
        best[token][head * seen(token) + block] = largest(scores.products[head], size);
    }
  });

  parallel_for(pool, tokens * heads, tasks.size() * kTaskBlocks * heads * 256, [&](int64_t owner) {
    const int64_t count = seen(owner / heads);
    std::vector<int32_t> order(count);
    std::iota(order.begin(), order.end(), 0);
    if (count > top) {
      const float* score = &best[owner / heads][owner % heads * count];
      auto first = order.begin() + rule.init_blocks, last = order.begin() + top - rule.local_blocks;
      std::partial_sort(first, last, order.end() - rule.local_blocks,
                        [&](int32_t a, int32_t b) { return score[a] > score[b] || (score[a] == score[b] && a < b); });
      std::sort(first, last);
      order.erase(last, order.end() - rule.local_blocks);
    }
    order.resize(top, -1);
    std::copy(order.begin(), order.end(), out + owner * top);
  });
}
