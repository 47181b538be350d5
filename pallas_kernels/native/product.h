// Products with one matrix, or with each row's own experts in a stack. Each chosen expert is read once.
#pragma once

#include <numeric>
#include <vector>

#include "gemm.h"
#include "threads.h"

// A `QuantizedWeight` with a leading axis of experts. What it lacks is empty.
struct Weight {
  ffi::AnyBuffer values, scales, divisor, zeros;
};

struct SwiGLU {
  float alpha, limit, offset;

  INLINE Floats operator()(Floats gate, Floats up) const {
    gate = gate > limit ? limit : gate;
    up = up > limit ? limit : up < -limit ? -limit : up;
    return (up + offset) * gate / (1 + exponential(-alpha * gate));
  }
};

// A task is some rows of x by a band, which is long enough to stream well and short enough to stay in a core's cache.
constexpr int64_t kTaskRows = 512, kBandBytes = 160 << 10, kMostBandRows = 384, kGemmBandRows = 96;

// Cuts bands from a weight, with their scales as float32.
template <typename F>
class Bands {
 public:
  explicit Bands(Weight weight) : weight_(weight) {
    auto shape = weight.values.dimensions();
    rows_ = shape[1], columns_ = shape[2] * ffi::ByteWidth(weight.values.element_type()) * 8 / F::kBits;
    if (!F::kScaled) return;
    height_ = rows_ / weight.scales.dimensions()[1], per_row_ = weight.scales.dimensions()[2];
    for (int64_t column = 0, width = columns_ / per_row_; column < columns_; column += F::kColumns) {
      ScalePlaces places = {{}, column / width};
      for (int lane = 0; lane < kLanes; lane++)
        places.lanes[lane] = std::min(column + lane * F::kParts, columns_ - 1) / width - places.first;
      places_.push_back(places);
    }
  }

  // It lasts until this thread cuts the next.
  Band cut(int64_t expert, int64_t top, int64_t rows) const {
    const int64_t first = expert * rows_ + top, stride = columns_ * F::kBits / 8;
    Band band = {static_cast<const char*>(weight_.values.untyped_data()) + first * stride, rows, columns_};
    if (!F::kScaled) return band;

    thread_local std::vector<float> room;
    room.resize(2 * (rows * per_row_ + kLanes));
    band.scales = room.data(), band.scales_per_row = per_row_, band.places = places_.data();
    widen_rows(weight_.scales, first, rows, room.data());
    if (weight_.divisor.element_count())
      for (int64_t i = 0; i < rows * per_row_; i += kLanes)
        store(&room[i], load(&room[i]) / weight_.divisor.typed_data<float>()[expert]);
    if (std::is_same_v<F, Int4> && weight_.zeros.element_count())
      band.zeros = &room[room.size() / 2], widen_rows(weight_.zeros, first, rows, &room[room.size() / 2]);
    return band;
  }

 private:
  void widen_rows(ffi::AnyBuffer blocks, int64_t first, int64_t rows, float* to) const {
    const int64_t together = height_ == 1 ? rows : 1, count = together * per_row_;
    const Type type = blocks.element_type();
    const void* numbers = blocks.untyped_data();
    for (int64_t row = 0; row < rows; row += together, to += count)
      for (int64_t i = 0, from = (first + row) / height_ * per_row_; i < count; i += kLanes)
        store(to + i, widen(type, numbers, from + i, count - i));
  }

  Weight weight_;
  int64_t rows_, columns_, height_ = 1, per_row_ = 0;
  std::vector<ScalePlaces> places_;
};

// Each row of x has equally many of `choices`, and each choice a row of `out`, which is zero if its expert is outside
// the stack. With an `up` that is not empty, the result is the activation of both products.
template <typename F>
void multiply(ffi::ThreadPool& pool, ffi::AnyBuffer x, ffi::AnyBuffer choices, Weight weight, Weight up,
              SwiGLU activation, Type rounding, ffi::AnyBuffer out, ffi::AnyBuffer arranged) {
  const int64_t rows = x.dimensions()[0], columns = x.dimensions()[1], pitch = arranged.dimensions()[1];
  const int64_t experts = weight.values.dimensions()[0], width = weight.values.dimensions()[1];
  const int64_t count = choices.element_count();
  const int32_t* chosen = choices.typed_data<int32_t>();
  float *inputs = arranged.typed_data<float>(), *outputs = out.typed_data<float>();

  std::vector<int64_t> order, starts;
  for (int64_t choice = 0; choice < count; choice++) {
    if (chosen[choice] >= 0 && chosen[choice] < experts) order.push_back(choice);
    else std::fill_n(outputs + choice * width, width, 0);
  }
  std::stable_sort(order.begin(), order.end(), [&](int64_t a, int64_t b) { return chosen[a] < chosen[b]; });
  for (int64_t i = 0; i < int64_t(order.size()); i++)
    if (i == 0 || chosen[order[i]] != chosen[order[i - 1]] || i - starts.back() == kTaskRows) starts.push_back(i);
  starts.push_back(order.size());

  const int64_t groups = starts.size() - 1;
  const bool many = int64_t(order.size()) >= groups * kGemmRows && columns % F::kParts == 0;
  parallel_for(pool, rows, 4 * rows * columns, [&](int64_t row) {
    (many ? arrange<Float32> : arrange<F>)(x, row * columns, columns, rounding, inputs + row * pitch);
  });

  std::optional<Bands<F>> first(weight), second;
  if (up.values.element_count()) second.emplace(up);
  // A lone matrix is shared evenly among the threads, and 12 rows are whole tiles of either height.
  const int64_t ways = groups == 1 ? std::max<int64_t>(pool.num_threads(), 1) : 1;
  const int64_t fewest = std::max(cdiv(width * columns * F::kBits / 8, kBandBytes), cdiv(width, kMostBandRows));
  const int64_t height = many ? kGemmBandRows : 12 * cdiv(width, 12 * ways * cdiv(fewest, ways));
  const int64_t bands = cdiv(width, height);
  parallel_for(pool, groups * bands, order.size() * width * columns, [&](int64_t task) {
    const int64_t* members = &order[starts[task / bands]];
    const int64_t size = starts[task / bands + 1] - starts[task / bands];
    const int64_t expert = chosen[*members], top = task % bands * height, tall = std::min(height, width - top);
    thread_local std::vector<float> ups;
    ups.resize(std::max<size_t>(ups.size(), size * tall));
    const float* sources[kTaskRows];
    float *targets[kTaskRows], *beside[kTaskRows];
    for (int64_t i = 0; i < size; i++) {
      sources[i] = inputs + members[i] / (count / rows) * pitch;
      targets[i] = outputs + members[i] * width + top, beside[i] = &ups[i * tall];
    }
    (many ? gemm<F> : dot<F>)(sources, size, first->cut(expert, top, tall), targets);
    if (!second) return;
    (many ? gemm<F> : dot<F>)(sources, size, second->cut(expert, top, tall), beside);
    for (int64_t i = 0; i < size; i++)
      for (int64_t j = 0, left = tall; left > 0; j += kLanes, left -= kLanes)
        store(targets[i] + j, activation(load(targets[i] + j, 4 * left), load(beside[i] + j, 4 * left)), left);
  });
}
