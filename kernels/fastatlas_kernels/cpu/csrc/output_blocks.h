// Sums over each row's charts, for the grouped kernels.
//
// The (row, chart) pairs come sorted by chart, so their rows are scattered. A task therefore owns an output
// block, which is some rows by some columns of the result. It keeps that block packed in L2 while every chart
// adds to it. Each row is summed in the order of its charts, however the blocks are cut.
#pragma once

#include "groups.h"
#include "mix.h"

namespace fastatlas {

struct OutputBlock {
  Range rows, columns;
  Index strip;   // its index among the blocks that share these rows
  Index stride;  // of its arrays, which are [rows][stride]
  Index size() const { return rows.count * stride; }
};

class OutputBlocks {
 public:
  // With the chart error, a task also holds its block of x, and a row's sums end with a vector of squares.
  OutputBlocks(const MixInputs& in, const Groups& groups, bool with_error)
      : in_(in), groups_(groups), extra_(with_error ? kLanes : 0) {
    const Index n_arrays = 1 + with_error;
    const Index narrowest = min(kTile, round_up(in.dim, kLanes));
    // Each block of rows reads the charts' weights again, so it needs enough rows to repay that.
    const Index least_height = kPairsPerRead * ceil_div(groups.used.size(), in.n_weights);
    const Index for_cores = ceil_div(in.n_rows, ceil_div(wanted_tasks(), ceil_div(in.dim, kTile)));
    height_ = even_step(max(1, in.n_rows),
                        max(least_height, min(for_cores, fit_in_l2(narrowest * n_arrays, 2))), 1);
    const Index strips = ceil_div(wanted_tasks(), max(1, ceil_div(in.n_rows, height_)));
    const Index widest = min(round_up(ceil_div(in.dim, strips), kTile), fit_in_l2(height_ * n_arrays, 2));
    width_ = min(round_up(in.dim, kLanes), even_step(in.dim, min(widest, kLongestSum * kLanes), kTile));
  }

  Index n_strips() const { return ceil_div(in_.dim, width_); }

  template <class F>
  void each(const Team& team, const F& f) const {
    team.run(ceil_div(in_.n_rows, height_) * n_strips(), [&](Index task) {
      const Index strip = task % n_strips();
      f(OutputBlock{nth_range(task / n_strips(), height_, in_.n_rows), nth_range(strip, width_, in_.dim),
                    strip, width_ + extra_});
    });
  }

  // The floats of `spare` that `sum` needs.
  Index spare_size(const OutputBlock& block) const {
    return in_.n_weights > kChartsPerStage ? block.size() : 0;
  }

  // Fills `total` by calling add(group, next, sums) for each chart's pairs in the block's rows. `next` is the
  // chart whose weights to prefetch.
  template <class Add>
  void sum(const OutputBlock& block, float* total, float* spare, const Add& add) const {
    const Index n_used = groups_.used.size(), stage = ceil_div(kChartsPerStage * n_used, in_.n_weights);
    const bool in_stages = spare_size(block) > 0;
    std::fill_n(total, block.size(), 0.0f);
    std::fill_n(spare, spare_size(block), 0.0f);
    for (Index i = 0; i < n_used; ++i) {
      const Group group = groups_.within(groups_.used[i], block.rows);
      if (group.places.count > 0)
        add(group, groups_.used[min(i + 1, n_used - 1)].chart, in_stages ? spare : total);
      if (in_stages && (i + 1 == n_used || (i + 1) % stage == 0)) flush_partial(spare, total, block.size());
    }
  }

 private:
  static constexpr Index kPairsPerRead = 32;    // more reads the weights less often, but leaves fewer tasks
  static constexpr Index kChartsPerStage = 64;  // in one partial sum: more rounds worse
  static constexpr Index kLongestSum = 32;      // vectors in one sum along a row: more rounds worse

  const MixInputs& in_;
  const Groups& groups_;
  const Index extra_;
  Index height_, width_;
};

}  // namespace fastatlas
