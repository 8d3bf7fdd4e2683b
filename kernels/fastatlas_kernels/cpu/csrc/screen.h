// Each row's exact top k, for much less than the float32 product with all the charts.
//
//   1. Round the rows and the weights to 16 bits (rounding.h), and multiply those (cheap_product.h).
//   2. That bounds each logit from both sides, which rules out all but a few charts (shortlist.h).
//   3. Score those few in float32, and rank them.
//
// A row stays undecided if it is not finite, or if too many charts are within the bound of its best k.
// The gate then scores all of that row's charts.
#pragma once

#include <vector>

#include "cheap_product.h"
#include "dots.h"
#include "rows.h"
#include "shortlist.h"

namespace fastatlas {

// A logit is gain * (row . weight) + offset, for the rows that `x` reads.
struct LogitTerms {
  RowReader x;
  float gain;
  const float* offsets;  // [m]
};

template <class Product>
class Screen {
 public:
  Screen(const GateForward& in, const Team& team, const LogitTerms& terms, const AllTopK& best)
      : in_(in),
        team_(team),
        terms_(terms),
        weight_{in.weight, in.weight_type},
        best_(best),
        product_(in),
        lengths_(round_up(in.n_charts, kLanes)),
        losses_(lengths_.size()),
        roundings_(in.screen.n_rows),
        decided_(in.n_rows) {}

  // Writes the decided rows' charts into `best`, and returns the other rows. A masked row needs no charts.
  std::vector<Index> run() {
    round_charts();
    std::vector<Index> undecided;
    for (Range rows = block_from(0); rows.count > 0; rows = block_from(rows.end())) {
      const bool pays = 2 * Index(undecided.size()) <= rows.first;  // not if most rows so far were undecided
      if (pays) screen_block(rows);
      for (Index row = rows.first; row < rows.end(); ++row)
        if (counts(row) && !decided_[row]) undecided.push_back(row);
    }
    return undecided;
  }

 private:
  // Scoring one chart again costs about as much as this many charts in the float32 product.
  static constexpr Index kCostOfScoring = 12;

  bool counts(Index row) const { return !in_.mask || in_.mask[row]; }

  // The first block is a small share of the rows, so that little is lost if the screen turns out not to pay.
  Range block_from(Index first) const {
    const Index most = first == 0 ? min(in_.screen.n_rows, max(128, in_.n_rows / 8)) : in_.screen.n_rows;
    return {first, min(most, in_.n_rows - first)};
  }

  void round_charts() {
    team_.run(ceil_div(in_.n_charts, kStrip), [&](Index strip) {
      const Range charts = nth_range(strip, kStrip, in_.n_charts);
      Rounding roundings[kStrip];
      weight_.visit([&](const auto* weights) { product_.round_strip(charts, weights, roundings); });
      for (Index i = 0; i < charts.count; ++i) {
        const Rounding rounding = roundings[i].times(1);
        lengths_[charts.first + i] = rounding.length;
        losses_[charts.first + i] = rounding.loss;
      }
    });
  }

  void screen_block(Range rows) {
    team_.split(rows.count, [&](Index first, Index end) {
      float* x;
      take_scratch({{x, in_.dim}});
      for (Index i = first; i < end; ++i) {
        terms_.x.read(rows.first + i, {0, in_.dim}, x);
        roundings_[i] = product_.round_row(i, x).times(terms_.gain);
      }
    });
    product_.multiply(rows.count, team_);
    team_.split(rows.count, [&](Index first, Index end) {
      Shortlist shortlist(in_.n_charts, best_.k);
      for (Index i = first; i < end; ++i)
        if (counts(rows.first + i) && collect(i, shortlist)) decide(rows.first + i, shortlist);
    });
  }

  // Lists the candidates of the block's i-th row. Returns false if the bounds leave too many.
  bool collect(Index i, Shortlist& shortlist) const {
    const Rounding row = roundings_[i];
    const auto* products = product_.products(i);
    const float *lengths = lengths_.data(), *losses = losses_.data(), *offsets = terms_.offsets;
    const auto bounds_of = [=](Index chart, Index count) INLINE_LAMBDA {
      const Vec estimate = row.step * load_first(products + chart, count);
      Vec error = row.loss * load(lengths + chart) + row.length * load(losses + chart);
      if constexpr (Product::kRelativeLoss > 0) error += Product::kRelativeLoss * larger(estimate, -estimate);
      // The offset is added last: rounding keeps the order of sums, so that addition needs no allowance.
      const Vec offset = load_first(offsets + chart, count);
      return Bounds{(estimate - error) + offset, (estimate + error) + offset};
    };
    return row.bounds_anything() &&
           shortlist.collect(bounds_of, max(4 * best_.k, in_.n_charts / kCostOfScoring));
  }

  void decide(Index row, Shortlist& shortlist) {
    const Index dim = in_.dim;
    float* x;
    take_scratch({{x, dim}});
    terms_.x.read(row, {0, dim}, x);
    weight_.visit([&](const auto* weights) {
      const auto logit_of = [&](Index chart, Index next_chart) {
        Prefetcher(weight_ + next_chart * dim, dim).fetch_all();
        return dot(x, weights + chart * dim, dim) * terms_.gain + terms_.offsets[chart];
      };
      shortlist.rank(logit_of, best_.tile(row / kTile), row % kTile);
    });
    decided_[row] = true;
  }

  const GateForward& in_;
  const Team& team_;
  const LogitTerms terms_;
  const Array weight_;
  const AllTopK& best_;
  Product product_;
  std::vector<float> lengths_, losses_;  // of each chart's Rounding
  std::vector<Rounding> roundings_;      // of the block's rows
  std::vector<char> decided_;            // for each row
};

}  // namespace fastatlas
