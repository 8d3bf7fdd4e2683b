// The softmax over a panel of logits [chart][64], whose lanes are rows, and its derivative.
#pragma once

#include <limits>

#include "tiles.h"

namespace fastatlas {

constexpr float kNegligibleLogit = -50;  // NEGLIGIBLE_LOGIT in interface.py
constexpr float kLogTwo = 0.69314718056f;

// exp(x) for x in [-87, 0], as 2^n exp(r) with |r| <= log(2) / 2, where eight terms of the series suffice.
INLINE Vec exponential(Vec x) {
  constexpr float kRounder = 0x1.8p23f + 127;  // leaves n + 127 in the low bits
  constexpr float kCoarse = 355.0f / 512, kRest = 0.693147180559945309 - kCoarse;  // n kCoarse is exact
  const Vec rounded = x * (1 / kLogTwo) + kRounder, n = rounded - kRounder;
  const Vec r = x - n * kCoarse - n * kRest;
  Vec sum = splat(1.0f / 5040);
  for (const float term : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f})
    sum = sum * r + term;
  return sum * Vec(Words(rounded) << 23);
}

// log(x) for positive x, as n log(2) + 2 atanh((f - 1) / (f + 1)) with f near 1. It is finite at 0.
INLINE Vec logarithm(Vec x) {
  const Bits n = (Bits(x) - Bits(splat(0.70710678f))) >> 23;
  const Vec f = Vec(Words(x) - (Words(n) << 23)), s = (f - 1) / (f + 1), square = s * s;
  Vec sum = splat(2.0f / 9);
  for (const float term : {2.0f / 7, 2.0f / 5, 2.0f / 3, 2.0f}) sum = sum * square + term;
  return __builtin_convertvector(n, Vec) * kLogTwo + sum * s;
}

// The sum of term(i) for i below `count`, in stages.
template <class Term>
INLINE Vec sum_over(Index count, const Term& term) {
  Vec total{};
  for (Index stage = 0; stage < count; stage += 128) {
    Vec subtotal{};
    for (Index first = stage; first < min(count, stage + 128); first += 8) {
      Vec part{};
      for (Index i = first; i < min(count, first + 8); ++i) part += term(i);
      subtotal += part;
    }
    total += subtotal;
  }
  return total;
}

// Turns one vector's column of logits into weights, which are 0 where `counts` is 0. Returns the entropy.
INLINE Vec softmax(float* logits, Index n_charts, Vec counts) {
  const Vec floor = splat(kNegligibleLogit);
  Vec largest = load(logits), other = load(logits + (n_charts - 1) * kTile), moment{};
  for (Index i = 0; i + 1 < n_charts; i += 2) {
    largest = larger(largest, load(logits + i * kTile));
    other = larger(other, load(logits + (i + 1) * kTile));
  }
  largest = larger(largest, other);
  const Vec total = sum_over(n_charts, [&](Index i) INLINE_LAMBDA {
    const Vec logit = larger(floor, load(logits + i * kTile) - largest);
    const Vec weight = where_above(logit, floor, exponential(logit));
    store(logits + i * kTile, weight);
    moment += weight * logit;
    return weight;
  });
  const Vec share = 1 / total;
  for (Index i = 0; i < n_charts; ++i)
    store(logits + i * kTile, where_above(counts, Vec{}, load(logits + i * kTile) * share));
  return where_above(counts, Vec{}, logarithm(total) - moment * share);
}

// Turns one vector's column of the weights' gradients into the logits'. `grad_entropy` may be null.
INLINE void softmax_backward(const float* alpha, float* grads, Index n_charts, const float* grad_entropy,
                             Vec counts) {
  if (grad_entropy)
    for (Index i = 0; i < n_charts; ++i)
      add_to(grads + i * kTile, -load(grad_entropy) * logarithm(load(alpha + i * kTile)));
  const Vec mean = sum_over(
      n_charts, [&](Index i) INLINE_LAMBDA { return load(alpha + i * kTile) * load(grads + i * kTile); });
  for (Index i = 0; i < n_charts; ++i) {
    const Vec grad = load(alpha + i * kTile) * (load(grads + i * kTile) - mean);
    store(grads + i * kTile, where_above(counts, Vec{}, grad));
  }
}

}  // namespace fastatlas
