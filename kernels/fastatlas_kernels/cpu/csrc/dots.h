// Products of rows with rows, where lanes run along both and nothing is transposed: the micro-kernel for
// weights that only a few rows use.
#pragma once

#include "tiles.h"

namespace fastatlas {

// The product of two rows.
template <class Item>
float dot(const float* a, const Item* b, Index size) {
  Vec parts[4] = {};
  Index i = 0;
  for (; i + 4 * kLanes <= size; i += 4 * kLanes)
    UNROLL for (int v = 0; v < 4; ++v) parts[v] +=
        load(a + i + v * kLanes) * load_first(b + i + v * kLanes, kLanes);
  for (; i < size; i += kLanes) parts[0] += load_first(a + i, size - i) * load_first(b + i, size - i);
  return sum_lanes((parts[0] + parts[1]) + (parts[2] + parts[3]));
}

struct Dots {
  Block<const float> ins;
  float* to;  // to[row * row_stride + out * out_stride]
  Index row_stride, out_stride;
};

// Memory to prefetch during the products.
struct Prefetches {
  Prefetcher weights, rows;
};

struct ProductTerm {
  static INLINE Vec step(Vec sum, Vec in, Vec weight) { return sum + weight * in; }
};
// With in = 2 x, this sums to |x|^2 - |x - weight|^2.
struct DistanceTerm {
  static INLINE Vec step(Vec sum, Vec in, Vec weight) { return sum + weight * (in - weight); }
};

// The columns in one partial sum. Rounding error grows with a sum's length, and each stage ends with a
// reduction across lanes, so a shorter stage is more accurate and a little slower.
constexpr Index kDotStage = 128 * kLanes;

// kLanes / kOuts rows from `row` on, against all the weights. Each sum has the same bits for any kOuts.
template <class Rule, int kOuts, class Item>
__attribute__((noinline)) void dot_rows(const Dots job, Index row, const Block<Item> weights,
                                        Prefetches& prefetch) {
  constexpr int kRows = kLanes / kOuts;
  const Index n_rows = min(kRows, job.ins.n_rows - row);
  Prefetches next = prefetch;
  // Past the last row or output, the last one is computed again.
  const float* ins[kRows];
  UNROLL for (int r = 0; r < kRows; ++r) ins[r] = job.ins.row(row + min(r, n_rows - 1));
  // Lane r * kOuts + o of the result is row r's sum against output `out` + o, over one stage of the columns.
  const auto sum_stage = [&](Index out, Index n_outs, Index column) INLINE_LAMBDA {
    const Item* first = weights.row(out) + column;
    Vec parts[kLanes] = {};
    each_vector(min(kDotStage, weights.n_columns - column), [&](Index i, Index count) INLINE_LAMBDA {
      next.weights.fetch(kRows > 1 ? 2 : kOuts);
      if constexpr (kRows > 1) next.rows.fetch(2);
      Vec in[kRows];
      UNROLL for (int r = 0; r < kRows; ++r) in[r] = in_register(load_first(ins[r] + column + i, count));
      UNROLL for (int o = 0; o < kOuts; ++o) {
        Vec weight = load_first(first + min(o, n_outs - 1) * weights.stride + i, count);
        if constexpr (kRows > 1) weight = in_register(weight);
        UNROLL for (int r = 0; r < kRows; ++r) parts[r * kOuts + o] =
            Rule::step(parts[r * kOuts + o], in[r], weight);
      }
    });
    return sum_each(parts);
  };
  const auto block = [&](Index out, Index n_outs) INLINE_LAMBDA {
    Vec total = sum_stage(out, n_outs, 0);
    for (Index column = kDotStage; column < weights.n_columns; column += kDotStage)
      total += sum_stage(out, n_outs, column);
    alignas(64) float sums[kLanes];
    store(sums, total);
    float* to = job.to + row * job.row_stride + out * job.out_stride;
    if (kRows == 1 && job.out_stride == 1)
      store_first(to, load(sums), n_outs);
    else
      for (Index r = 0; r < n_rows; ++r)
        UNROLL for (int o = 0; o < kOuts; ++o) if (o < n_outs) to[r * job.row_stride + o * job.out_stride] =
            sums[r * kOuts + o];
  };
  Index out = 0;
  for (; out + kOuts <= weights.n_rows; out += kOuts) block(out, kOuts);
  if (out < weights.n_rows) block(out, weights.n_rows - out);
  prefetch = next;
}

// Every row of job.ins against every row of `weights`.
template <class Rule = ProductTerm, class Item>
void dots(const Dots& job, const Block<Item> weights, Prefetches&& prefetch = {}) {
  for (Index row = 0, taken; row < job.ins.n_rows; row += taken) {
    const auto take = [&](auto rows) INLINE_LAMBDA {
      taken = rows;
      dot_rows<Rule, kLanes / decltype(rows)::value>(job, row, weights, prefetch);
    };
    const Index left = job.ins.n_rows - row;
    if (left > 4 && weights.n_rows <= kLanes / 8)
      take(std::integral_constant<int, min(8, kLanes)>{});
    else if (left > 2 || weights.n_rows <= kLanes / 4)
      take(std::integral_constant<int, 4>{});
    else if (left > 1 || weights.n_rows <= kLanes / 2)
      take(std::integral_constant<int, 2>{});
    else
      take(std::integral_constant<int, 1>{});
  }
}

}  // namespace fastatlas
