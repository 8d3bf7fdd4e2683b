// Backward through outs = x W^T, for the dense encoders and the dense gate: dx = grads W and dW = grads^T x.
// Lanes run over 64 columns of D, so neither result needs transposing. A task owns its columns.
#pragma once

#include <functional>

#include "rows.h"
#include "threads.h"

namespace fastatlas {

struct LinearBackward {
  Index n_rows, dim, n_outs;
  const float* grads;  // of the outs, as [tile][out][64]
  RowReader x;
  Array weight;  // [out][D]
  float* grad_weight;
  RowWriter grad_x;  // with no data when it is not wanted
  // Called with each (row, columns, dx) before that is written.
  std::function<void(Index, Range, float*)> adjust_grad_x = nullptr;

  void run(const Team& team) const {
    const Index n_strips = ceil_div(dim, kTile), pieces = ceil_div(wanted_tasks(), n_strips);
    const Index out_step = even_step(n_outs, min(most_outs(), max(ceil_div(n_outs, pieces), 24)), 6);
    const Index weight_tasks = ceil_div(n_outs, out_step) * n_strips;
    const Index run_tiles = max(1, min(fit_in_l2(kTile * kTile, 4), n_tiles() / pieces));
    const Index row_tasks = grad_x.array.data ? ceil_div(n_tiles(), run_tiles) * n_strips : 0;
    team.run(weight_tasks + row_tasks, [&](Index task) {
      const Range columns = nth_range(task % n_strips, kTile, dim);
      if (task < weight_tasks)
        weight_gradient(nth_range(task / n_strips, out_step, n_outs), columns);
      else
        row_gradient(nth_range((task - weight_tasks) / n_strips, run_tiles * kTile, n_rows), columns);
    });
  }

 private:
  Index n_tiles() const { return ceil_div(n_rows, kTile); }
  // In one panel of W, or of dW's sums, which streams from L2.
  static Index most_outs() { return fit_in_l2(kTile, 7); }

  void row_gradient(Range rows, Range columns) const {
    const Index step = even_step(n_outs, most_outs(), 1);
    float *panel, *sums;
    take_scratch({{panel, step * kTile}, {sums, rows.count * kTile}});
    for (Index out = 0; out < n_outs; out += step) {
      const Range outs{out, min(step, n_outs - out)};
      weight.visit([&](const auto* all) { load_straight(block_of(all, dim, outs, columns), panel); });
      for (Index r = 0; r < rows.count; r += kTile) {
        const Index count = min(kTile, rows.count - r);
        product({grads + (rows.first + r) * n_outs + out * kTile, 1, kTile, panel, count, outs.count,
                 columns.count},
                from_zero, Accumulate{sums + r * kTile, out == 0});
        if (outs.end() < n_outs) continue;
        for (Index i = r; i < r + count; ++i) {
          if (adjust_grad_x) adjust_grad_x(rows.first + i, columns, sums + i * kTile);
          grad_x.write(rows.first + i, columns, sums + i * kTile);
        }
      }
    }
  }

  void weight_gradient(Range outs, Range columns) const {
    float *panel, *sums;
    take_scratch({{panel, kTile * kTile}, {sums, outs.count * kTile}});
    std::fill_n(sums, outs.count * kTile, 0.0f);
    for (Index tile = 0; tile < n_tiles(); ++tile) {
      const Range rows = nth_range(tile, kTile, n_rows);
      x.read(rows, columns, panel, kTile);
      product({grads + (tile * n_outs + outs.first) * kTile, kTile, 1, panel, outs.count, rows.count,
               columns.count},
              from_zero, Accumulate{sums, false});
    }
    store_straight(sums, block_of(grad_weight, dim, outs, columns));
  }
};

}  // namespace fastatlas
