// The sum over rows of min(alpha_i, alpha_j), and its gradient. Lanes run over charts.
#pragma once

#include <cmath>
#include <vector>

#include "threads.h"
#include "tiles.h"

namespace fastatlas {

struct MinAdd : MultiplyAdd {
  static constexpr int kOuts = kLanes == 16 ? 8 : 6;  // a strip is two of the widest vectors
  // On Zen 4 a 512-bit minimum and an addition compete for the same units, so every other output adds on
  // the multipliers, by a 1 that the compiler cannot see. The bits are the same.
  static INLINE Vec step(Vec sum, Vec scalar, Vec panel, [[maybe_unused]] int out) {
#if defined(__AVX512F__)
    Vec one = splat(1);
    asm("" : "+v"(one));
    if (out % 2) return sum + one * smaller(scalar, panel);
#endif
    return sum + smaller(scalar, panel);
  }
};

// A task takes a strip of columns, down to the diagonal, over a slice of the rows. A run of rows is
// summed in registers, a chunk of runs in float, and the chunks in double, so the error does not grow with N.
inline void overlap_forward(const OverlapForward& in, Index n_threads) {
  constexpr Index kRun = 32, kChunk = 512;
  constexpr Index kStrip = 32;  // narrower than a panel: less is computed twice, across the diagonal
  constexpr Index kHalf = kStrip / 2;
  const Index m = in.n_charts, n_strips = ceil_div(m, kStrip), n_chunks = ceil_div(in.n_rows, kChunk);
  const Index n_slices = max(1, min(n_chunks, ceil_div(wanted_tasks(), n_strips)));
  std::vector<std::vector<double>> totals(n_strips * n_slices);  // each [row of W][kStrip]
  const Team team(n_threads, 1.0 * in.n_rows * m * m, Subnormals::kKeep);
  team.run(totals.size(), [&](Index countdown) {
    const Index task = totals.size() - 1 - countdown;  // the tallest strips first
    const Index slice = task % n_slices, column = task / n_slices * kStrip, width = min(kStrip, m - column);
    totals[task].resize((column + width) * kStrip);
    float *panel, *sums;
    take_scratch({{panel, kRun * kTile}, {sums, (column + width) * kTile}});
    for (Index chunk = n_chunks * slice / n_slices; chunk < n_chunks * (slice + 1) / n_slices; ++chunk) {
      for (Index row = chunk * kChunk; row < min((chunk + 1) * kChunk, in.n_rows); row += kRun) {
        const Range rows{row, min(kRun, in.n_rows - row)};
        load_straight(block_of(in.alpha, m, rows, {column, width}), panel);
        const auto add = [&](Index out, Index end, Index lane) {
          product<MinAdd>({in.alpha + row * m + out, 1, m, panel + lane, end - out, rows.count, width - lane},
                          from_zero, Accumulate{sums + out * kTile + lane, row == chunk * kChunk});
        };
        add(0, column + min(width, kHalf), 0);
        if (width > kHalf)
          add(column + kHalf, column + width, kHalf);  // its first half is below the diagonal
      }
      for (Index i = 0; i < column + width; ++i)
        for (Index j = max(0, i - column); j < width; ++j)
          totals[task][i * kStrip + j] += sums[i * kTile + j];
    }
  });
  const auto entry = [&](Index i, Index j) {
    double sum = 0;
    for (Index slice = 0; slice < n_slices; ++slice)
      sum += totals[j / kStrip * n_slices + slice][i * kStrip + j % kStrip];
    return sum;
  };
  std::vector<double> diagonal(m);
  for (Index i = 0; i < m; ++i) diagonal[i] = entry(i, i);
  team.run(n_strips, [&](Index strip) {
    const Index first = strip * kStrip, end = min(first + kStrip, m);
    // `smaller` kept the NaNs of column j alone. Those of column i show on the diagonal.
    for (Index i = 0; i < end; ++i)
      for (Index j = max(i, first); j < end; ++j)
        in.total[i * m + j] = in.total[j * m + i] = std::isnan(diagonal[i]) ? diagonal[i] : entry(i, j);
  });
}

// dalpha_i = the sum over j of half_ij ([alpha_i < alpha_j] + [alpha_i <= alpha_j]), for kRows rows.
template <int kRows, int kVectors>
INLINE void overlap_backward_block(const OverlapBackward& in, const float* half, Index row, Index column) {
  const Index m = in.n_charts;
  const float* alpha = in.alpha + row * m;
  Vec own[kRows][kVectors], below[kRows][kVectors] = {}, up_to[kRows][kVectors] = {};
  UNROLL for (int r = 0; r < kRows; ++r) UNROLL for (int v = 0; v < kVectors; ++v) own[r][v] =
      load_first(alpha + r * m + column + v * kLanes, m - column - v * kLanes);
  for (Index j = 0; j < m; ++j) UNROLL for (int v = 0; v < kVectors; ++v) {
      const Vec share = load(half + (j * kVectors + v) * kLanes);
      UNROLL for (int r = 0; r < kRows; ++r) {
        const Vec other = splat(alpha[r * m + j]);
        below[r][v] = add_where_above(below[r][v], other, own[r][v], share);
        up_to[r][v] = add_where_not_below(up_to[r][v], other, own[r][v], share);
      }
    }
  UNROLL for (int r = 0; r < kRows; ++r) UNROLL for (int v = 0; v < kVectors; ++v)
      store_first(in.grad_alpha + (row + r) * m + column + v * kLanes, below[r][v] + up_to[r][v],
                  m - column - v * kLanes);
}

// A task takes a strip of columns and a slice of the rows, with its strip of (G + G^T) / 2 in cache.
inline void overlap_backward(const OverlapBackward& in, Index n_threads) {
  constexpr int kVectors = kBlockVectors / 2, kRows = 4;  // three registers for each pair of the two
  const Index m = in.n_charts, n_strips = ceil_div(m, kVectors * kLanes);
  const Index n_slices = min(ceil_div(in.n_rows, 256), ceil_div(wanted_tasks(), n_strips));
  Team(n_threads, 4.0 * in.n_rows * m * m, Subnormals::kKeep).run(n_strips * n_slices, [&](Index task) {
    const Index slice = task / n_strips, column = task % n_strips * kVectors * kLanes;
    const Index end = in.n_rows * (slice + 1) / n_slices;
    with_constant<kVectors>(ceil_div(m - column, kLanes), [&](auto vectors) {
      constexpr int kUsed = decltype(vectors)::value;
      constexpr Index kWidth = kUsed * kLanes;
      float* half;
      take_scratch({{half, m * kWidth}});
      for (Index j = 0; j < m; ++j)
        for (Index i = column; i < column + kWidth; ++i)
          half[j * kWidth + i - column] =
              i < m ? 0.5f * in.grad_total[i * m + j] + 0.5f * in.grad_total[j * m + i] : 0;
      Index row = in.n_rows * slice / n_slices;
      for (; row + kRows <= end; row += kRows) overlap_backward_block<kRows, kUsed>(in, half, row, column);
      for (; row < end; ++row) overlap_backward_block<1, kUsed>(in, half, row, column);
    });
  });
}

}  // namespace fastatlas
