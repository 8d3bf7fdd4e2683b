// Cuts the work into tiles, so that the dense op and the routed op run the same kernels.
//
// A group is a set of charts and the rows that they all see. The dense op has one group: every chart,
// every row. The routed op has m: one chart each, and the rows that chose it, in their own order.
// A tile is up to 64 of a group's rows. Codes are kept as [tile][chart of the group][d][64].
#pragma once

#include <limits>
#include <numeric>
#include <stdexcept>
#include <string>
#include <vector>

#include "threads.h"
#include "tiles.h"

namespace fastatlas {

// Columns of D that the decoders handle at a time: a multiple of a block's 6 outputs and of the lanes,
// with a panel (12 KiB) that leaves L1 room for a chart's codes and weights.
constexpr Index kDecoderColumns = 48;

struct Tile {
  Index index, first_chart;
  Rows rows;        // of x
  Rows alpha_rows;  // of alpha, seen as a matrix with a column for each of the group's charts
};

class Plan {
 public:
  const bool routed;
  const Index n_groups, group_charts;
  const Index group_codes;  // group_charts * d

  explicit Plan(const MixInputs& in)
      : routed(in.charts != nullptr),
        n_groups(routed ? in.n_charts : 1),
        group_charts(routed ? 1 : in.n_charts),
        group_codes(group_charts * in.chart_dim) {
    std::vector<Index> starts{0, in.n_rows};
    if (routed) starts = sort_by_chart(in);
    for (Index group = 0; group < n_groups; ++group) {
      first_tiles_.push_back(n_tiles());
      for (Index at = starts[group]; at < starts[group + 1]; at += kTile) {
        const Index count = min(kTile, starts[group + 1] - at);
        tiles_.push_back({n_tiles(),
                          group,
                          {count, at, routed ? &rows_[at] : nullptr},
                          {count, at, routed ? &pairs_[at] : nullptr}});
      }
    }
    first_tiles_.push_back(n_tiles());
  }
  Plan(const Plan&) = delete;

  Index n_tiles() const { return tiles_.size(); }
  const Tile& tile(Index index) const { return tiles_[index]; }
  Index first_tile(Index group) const { return first_tiles_[group]; }
  Index codes_offset(Index tile) const { return tile * group_codes * kTile; }

 private:
  // A counting sort of the (row, chart) pairs. Returns where each chart's pairs start.
  std::vector<Index> sort_by_chart(const MixInputs& in) {
    const Index n_pairs = in.n_rows * in.n_weights;
    std::vector<Index> starts(in.n_charts + 1);
    for (Index pair = 0; pair < n_pairs; ++pair) {
      const Index chart = in.charts[pair];
      if (chart < 0 || chart >= in.n_charts)
        throw std::out_of_range("charts must be in [0, " + std::to_string(in.n_charts) + "), got " +
                                std::to_string(chart) + " in row " + std::to_string(pair / in.n_weights));
      ++starts[chart + 1];
    }
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    std::vector<Index> next = starts;
    rows_.resize(n_pairs);
    pairs_.resize(n_pairs);
    for (Index row = 0, pair = 0; row < in.n_rows; ++row)
      for (Index slot = 0; slot < in.n_weights; ++slot, ++pair) {
        const Index at = next[in.charts[pair]]++;
        rows_[at] = row;
        pairs_[at] = pair;
      }
    return starts;
  }

  std::vector<Index> rows_, pairs_, first_tiles_;
  std::vector<Tile> tiles_;
};

inline Team team_for(const MixInputs& in, Index n_threads) {
  return Team(n_threads, 2.0 * round_up(in.n_rows, kLanes) * in.n_weights * in.dim * in.chart_dim);
}

// The decoder's activation is max(floor, y), so that one kernel serves both.
inline float activation_floor(const MixInputs& in) {
  return in.relu ? 0 : -std::numeric_limits<float>::infinity();
}

// Hands `finish` one chart's pre-activations, Wd codes + bd, for `n_columns` columns and a tile's rows.
template <class Finish>
INLINE void decode(const MixInputs& in, Index chart, Index column, Index n_columns, const float* codes,
                   Index n_rows, const Finish& finish) {
  const Index at = chart * in.dim + column;
  const float* bias = in.dec_bias + at;
  product<MultiplyAdd, 1, 2, 3, 4, 8, 16>(
      {in.dec_weight + at * in.chart_dim, in.chart_dim, 1, codes, n_columns, in.chart_dim, n_rows},
      [bias](Index out) INLINE_LAMBDA { return splat(bias[out]); }, finish);
}

}  // namespace fastatlas
