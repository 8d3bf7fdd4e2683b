// Rounds a row of floats to 16 bits, and measures what that loses. For rows x and w, rounded to x' and w':
//
//   |x . w - x' . w'|  <=  |x - x'| |w| + |x'| |w - w'|
#pragma once

#include <cmath>
#include <limits>

#include "tiles.h"

namespace fastatlas {

// How a row's 16-bit values stand for it. For a row r and a chart c, the product of their values, times both
// steps, is within r.loss c.length + r.length c.loss of the product that `dot` computes in float32.
struct Rounding {
  float step;    // what a value of 1 stands for
  float length;  // no less than that of the row, rounded or not
  float loss;    // no less than the length of their difference

  // Lengths are kept in this range, so that no product of two of them underflows or overflows.
  static constexpr float kShortest = 0x1p-50f, kLongest = 0x1p50f;

  // That of the row times `gain`. The loss is infinite if the row is too long or not finite.
  Rounding times(float gain) const {
    const float size = std::fabs(gain);
    const bool in_range = length * size <= kLongest;
    return {step * gain, length * size + kShortest,
            in_range ? loss * size + kShortest : std::numeric_limits<float>::infinity()};
  }
  bool bounds_anything() const { return std::isfinite(loss); }
};

// The length of the `dim` floats that part(column, count) gives. It is a little too long, never too short.
template <class Part>
INLINE float length_of(Index dim, const Part& part) {
  constexpr float kMargin = 1.002f;  // covers this sum's own rounding, and that of the bound's arithmetic
  Vec squares[2] = {};               // two, so that one addition need not wait for the last
  each_vector(dim, [&](Index column, Index count) INLINE_LAMBDA {
    const Vec value = part(column, count);
    squares[0] = std::exchange(squares[1], squares[0] + value * value);
  });
  return std::sqrt(sum_lanes(squares[0] + squares[1])) * kMargin + Rounding::kShortest;
}

// `n_roundings` is the longest chain of float32 roundings in the cheap product. Those of `dot` are added
// here. Each costs at most 2^-23 of both lengths, even if it truncates. The row and the chart each bear half.
inline Rounding rounding_of(float step, float length, float loss, Index dim, Index n_roundings) {
  const Index in_dot = dim / (4 * kLanes) + 16;
  return {step, length + loss, loss + (n_roundings + in_dot) * 0x1p-24f * (length + loss)};
}

// The 32-bit words that hold a row of 16-bit integers.
constexpr Index int16_words(Index dim) { return round_up(dim, 2 * kLanes) / 2; }

// Writes int16_words(dim) words. Columns i and i + kLanes share a word, which spares a shuffle.
template <class Item>
Rounding round_to_int16(const Item* row, Index dim, float* words) {
  constexpr float kLength = 32000;       // of the integers: below 2^15, so that no 32-bit sum can overflow
  constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in a float's low bits
  const float length = length_of(dim, [=](Index i, Index n) INLINE_LAMBDA { return load_first(row + i, n); });
  const float step = length / kLength, inverse = kLength / length;
  std::fill_n(words, int16_words(dim), 0.0f);
  const float loss = length_of(dim, [=](Index column, Index count) INLINE_LAMBDA {
    const Vec value = load_first(row + column, count), rounded = value * inverse + kRounder;
    float* word = words + column / (2 * kLanes) * kLanes;
    const bool is_high_half = column & kLanes;
    store(word, Vec(is_high_half ? Words(load(word)) | Words(rounded) << 16 : Words(rounded) & 0xffff));
    return value - (rounded - kRounder) * step;
  });
  return rounding_of(step, length, loss, dim, /*n_roundings=*/4);  // integer sums are exact, but get scaled
}

// Writes `dim` values. A row that is already bfloat16 may be its own `to`, and is then only read.
template <class Item>
Rounding round_to_bfloat16(const Item* row, Index dim, BFloat16* to) {
  const float length = length_of(dim, [=](Index i, Index n) INLINE_LAMBDA { return load_first(row + i, n); });
  if (static_cast<const void*>(row) == to) return rounding_of(1, length, 0, dim, dim);
  const float loss = length_of(dim, [=](Index column, Index count) INLINE_LAMBDA {
    const Vec value = load_first(row + column, count);
    store_first(to + column, value, count);
    return value - load_first(to + column, count);
  });
  return rounding_of(1, length, loss, dim, dim);
}

}  // namespace fastatlas
