// The blocks that a sparse layer's tokens attend to, for tokens that share no keys.
#pragma once

#include <numeric>

#include "pages.h"
#include "threads.h"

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
    Scores<F> scores(q, heads, [&, token = token](int64_t head) { return token * heads + head; });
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
