// Softmax attention over pages, or over chosen blocks of them, with float32 scores and sums.
#pragma once

#include "pages.h"
#include "threads.h"

// A tile is one KV head of neighbouring tokens that share their keys. Its spans of positions are split among threads.
constexpr int64_t kTileQueries = 192, kMostSplits = 16, kEnoughTasks = 128;

// sums[r] = shrink[r] * sums[r] + weights[r] @ values, with each row of sums in the order of F's parts.
template <typename F, int R>
APART void add_values(float* const* weights, const Band& values, const float* shrink, float* sums, int64_t pitch) {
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

// A running softmax for each of some queries: the weighted values, the largest score, and the sum of the weights, in
// which that score counts as 1. The peaks start finite, so that a query with nothing to see gives zeros and not NaN.
struct Running {
  std::vector<float> sums, peaks, totals;

  explicit Running(int64_t count = 0, int64_t pitch = 0) : sums(count * pitch), peaks(count, -1e30f), totals(count) {}

  // Turns one query's products into weights, and gives the factor by which its earlier sums shrink.
  INLINE float weigh(int64_t query, float* weights, int64_t count, float scale) {
    const float before = peaks[query], peak = peaks[query] = std::max(before, scale * largest(weights, count));
    Floats total[4] = {};
    for (int64_t key = 0; key < count; key += kLanes) {
      Floats weight = exponential(scale * load(weights + key) - peak);
      total[0] += weight, store(weights + key, weight);
    }
    const float shrink = peak == before ? 1 : std::exp(before - peak);
    totals[query] = shrink * totals[query] + add_lanes(total)[0];
    return shrink;
  }
};

// One query's output, from its share of each split.
template <typename F>
void merge(const Running* first, const Running* end, int64_t query, int64_t dim, float* out) {
  float peak = -INFINITY, total = 0;
  for (auto split = first; split < end; split++) peak = std::max(peak, split->peaks[query]);
  std::fill_n(out, dim, 0);
  for (auto split = first; split < end; split++) {
    const float share = std::exp(split->peaks[query] - peak);
    const float* sums = &split->sums[query * cdiv(dim, F::kColumns) * F::kColumns];
    total += share * split->totals[query];
    for (uint64_t j = 0, within; j < uint64_t(dim); j++)
      within = j % F::kColumns, out[j] += share * sums[j - within + within % F::kParts * kLanes + within / F::kParts];
  }
  for (int64_t j = 0; total != 0 && j < dim; j++) out[j] *= F::unit(0) / total;
}

// Who attends to what. Each token sees the positions from its begin up to its end, and if `blocks` is not empty only
// its KV head's of those.
struct Plan {
  struct Span { int64_t position, count; };
  struct Tile { int64_t token, head, queries, first_split, end_split; };
  struct Split { int64_t tile, first_span, end_span; };
  std::vector<Span> spans;
  std::vector<Tile> tiles;
  std::vector<Split> splits;
  int64_t multiplications = 0;

  Plan(ffi::AnyBuffer q, int64_t kv_heads, const int32_t* rows, const int32_t* begins, const int32_t* ends,
       ffi::AnyBuffer blocks, int64_t block_size) {
    const int64_t tokens = q.dimensions()[0], group = q.dimensions()[1] / kv_heads, dim = q.dimensions()[2];
    const int64_t chosen = blocks.element_count() / (tokens * kv_heads);
    for (int64_t token = 0, size; token < tokens; token += size) {
      auto sees = [&](int64_t i) { return begins[token + i] < ends[token + i]; };
      int64_t begin = begins[token], end = ends[token];
      for (size = 1; !chosen && sees(0) && token + size < tokens && (size + 1) * group <= kTileQueries; size++) {
        if (rows[token + size] != rows[token] || !sees(size)) break;
        begin = std::min<int64_t>(begin, begins[token + size]), end = std::max<int64_t>(end, ends[token + size]);
      }
      for (int64_t head = 0; head < kv_heads; head++) {
        const int64_t first = spans.size(), first_split = splits.size();
        for (int64_t i = chosen ? 0 : begin / block_size; i < (chosen ? chosen : cdiv(end, block_size)); i++) {
          int64_t block = chosen ? blocks.typed_data<int32_t>()[(token * kv_heads + head) * chosen + i] : i;
          int64_t from = std::max(begin, block * block_size), to = std::min(end, (block + 1) * block_size);
          if (from < to) spans.push_back({from, to - from}), multiplications += (to - from) * size * group * dim;
        }
        // A decoding token's splits, and so its rounding, do not depend on the rest of its batch.
        const int64_t enough = cdiv(kEnoughTasks * size, tokens * kv_heads);
        const int64_t most = size == 1 ? kMostSplits : std::min(kMostSplits, enough);
        const int64_t last = spans.size(), length = std::max<int64_t>(2, cdiv(last - first, most));
        for (int64_t i = first; i < last; i += length)
          splits.push_back({int64_t(tiles.size()), i, std::min(i + length, last)});
        tiles.push_back({token, head, size * group, first_split, int64_t(splits.size())});
      }
    }
  }
};

template <typename F>
void attend(ffi::ThreadPool& pool, ffi::AnyBuffer q, Pages keys, Pages values, const int32_t* begins,
            const int32_t* ends, ffi::AnyBuffer blocks, int64_t block_size, float* out) {
  const int64_t dim = q.dimensions()[2], kv_heads = keys.stored.dimensions()[1];
  const int64_t group = q.dimensions()[1] / kv_heads, pitch = cdiv(dim, F::kColumns) * F::kColumns;
  const Plan plan(q, kv_heads, keys.rows.typed_data<int32_t>(), begins, ends, blocks, block_size);
  auto place = [&](const Plan::Tile& tile, int64_t i) {
    return ((tile.token + i / group) * kv_heads + tile.head) * group + i % group;
  };

  std::vector<Running> results(plan.splits.size());
  parallel_for(pool, plan.splits.size(), plan.multiplications, [&](int64_t index) {
    const Plan::Split split = plan.splits[index];
    const Plan::Tile tile = plan.tiles[split.tile];
    Scores<F> scores(q, tile.queries, [&](int64_t i) { return place(tile, i); });
    std::vector<float> shrink(tile.queries);
    Running& running = results[index] = Running(tile.queries, pitch);
    auto find = [&](int64_t span) {
      return keys.find(tile.token, tile.head, plan.spans[std::min(span, split.end_span - 1)].position);
    };
    for (int64_t span = split.first_span; span < split.end_span; span++) {
      const int64_t position = plan.spans[span].position, count = plan.spans[span].count, vector = find(span);
      auto scale = [&](float* weights, ffi::AnyBuffer scales) {
        if (F::kBits == 8)
          for (int64_t key = 0; key < count; key++) weights[key] *= scales.typed_data<float>()[vector + key];
      };
      scores.meet(keys.at(vector), count, values.at(vector));
      for (int64_t i = 0; i < tile.queries; i++) {
        float* weights = scores.products[i];
        const int64_t token = tile.token + i / group;
        auto within = [&](const int32_t* edges) { return std::clamp<int64_t>(edges[token] - position, 0, count); };
        scale(weights, keys.scales);
        std::fill(weights, weights + within(begins), -INFINITY);
        std::fill(weights + within(ends), weights + cdiv(count, kLanes) * kLanes, -INFINITY);
        shrink[i] = running.weigh(i, weights, cdiv(count, kLanes) * kLanes, 1 / std::sqrt(float(dim)));
        scale(weights, values.scales);
      }
      const Band band = {values.at(vector), count, dim, keys.at(find(span + 1))};
      in_tiles<std::min(6, 12 / F::kParts)>(tile.queries, [&](auto size, int64_t i) {
        add_values<F, size>(&scores.products[i], band, &shrink[i], &running.sums[i * pitch], pitch);
      });
    }
  });

  parallel_for(pool, plan.tiles.size(), 4 * (q.element_count() + plan.splits.size() * group * dim), [&](int64_t index) {
    const Plan::Tile tile = plan.tiles[index];
    for (int64_t i = 0; i < tile.queries; i++)
      merge<F>(results.data() + tile.first_split, results.data() + tile.end_split, i, dim, out + place(tile, i) * dim);
  });
}
