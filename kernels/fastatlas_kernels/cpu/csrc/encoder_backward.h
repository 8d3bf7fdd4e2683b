// Backward through the encoders: dx = grad_codes We and dWe = grad_codes^T x.
// Lanes run over 64 columns of D, so both results are written as they lie. A task owns its columns.
#pragma once

#include "plan.h"

namespace fastatlas {

class EncoderBackwardKernel {
 public:
  EncoderBackwardKernel(const MixBackward& in, const Plan& plan, const float* grad_codes)
      : in_(in), plan_(plan), grad_codes_(grad_codes), n_strips_(ceil_div(in.dim, kTile)) {}

  void run(const Team& team) const {
    const Index pieces = ceil_div(wanted_tasks(), n_strips_), n_tiles = plan_.n_tiles();
    const Index n_blocks = max(ceil_div(plan_.group_codes, kMostCodes), ceil_div(pieces, plan_.n_groups));
    const Index code_step = round_up(ceil_div(plan_.group_codes, n_blocks), 4 * MultiplyAdd::kOuts);
    const Index group_tasks = ceil_div(plan_.group_codes, code_step) * n_strips_;
    const Index weight_tasks = plan_.n_groups * group_tasks;
    // Routed tiles share rows, so one task takes them all.
    const Index n_runs = !in_.grad_x    ? 0
                         : plan_.routed ? 1
                                        : min(pieces, n_tiles),
                row_tasks = n_runs * n_strips_;
    team.run(row_tasks + weight_tasks, [&](Index task) {
      [[maybe_unused]] const FlushSubnormals flush;
      const Index column = task % n_strips_ * kTile;
      if (task < row_tasks) {
        const Index run = task / n_strips_;
        return row_gradient(n_tiles * run / n_runs, n_tiles * (run + 1) / n_runs, column);
      }
      const Index first = (task - row_tasks) % group_tasks / n_strips_ * code_step;
      weight_gradient((task - row_tasks) / group_tasks, first, min(code_step, plan_.group_codes - first),
                      column);
    });
  }

 private:
  // Codes in one panel of We, or of dWe's sums: 128 KiB, which streams from L2.
  static constexpr Index kMostCodes = 512;

  void row_gradient(Index first_tile, Index end_tile, Index column) const {
    const Index dim = in_.dim, width = min(kTile, dim - column);
    const Target grad_x{in_.grad_x + column, dim, width};
    float* panel;
    take_scratch({{panel, kMostCodes * kTile}});
    if (plan_.routed) fill_zero(grad_x, in_.n_rows);
    for (Index code = 0; code < plan_.group_codes; code += kMostCodes) {
      const Index depth = min(kMostCodes, plan_.group_codes - code);
      const auto weights = [&](const Tile& tile) {
        return Rows{depth, tile.first_chart * in_.chart_dim + code};
      };
      const Source enc_weight{in_.enc_weight + column, dim, width};
      for (Index index = first_tile; index < end_tile; ++index) {
        const Tile& tile = plan_.tile(index);
        if (index == first_tile || tile.first_chart != plan_.tile(index - 1).first_chart)
          load_straight(enc_weight, weights(tile), panel);
        if (index + 1 < end_tile) prefetch(grad_x, plan_.tile(index + 1).rows);
        product({grad_codes_ + plan_.codes_offset(index) + code * kTile, 1, kTile, panel, tile.rows.count,
                 depth, width},
                from_zero,
                [grad_x, rows = tile.rows, add = plan_.routed || code > 0](Index out, Index lane,
                                                                           const auto& sums) INLINE_LAMBDA {
                  const Index left = grad_x.count - lane;
                  each_out(sums, [&](int o, Vec sum) INLINE_LAMBDA {
                    float* at = grad_x.row(rows[out + o]) + lane;
                    store_first(at, add ? sum + load_first(at, left) : sum, left);
                  });
                });
      }
    }
  }

  void weight_gradient(Index group, Index first_code, Index n_codes, Index column) const {
    const Index dim = in_.dim, width = min(kTile, dim - column);
    const Index first_tile = plan_.first_tile(group), end_tile = plan_.first_tile(group + 1);
    const Source x{in_.x + column, dim, width};
    const Target to{in_.grad_enc_weight + (group * in_.chart_dim + first_code) * dim + column, dim, width};
    if (first_tile == end_tile) return fill_zero(to, n_codes);
    float *panel, *sums;
    take_scratch({{panel, kTile * kTile}, {sums, n_codes * kTile}});
    for (Index index = first_tile; index < end_tile; ++index) {
      const Rows rows = plan_.tile(index).rows;
      load_straight(x, rows, panel);
      if (index + 1 < end_tile) prefetch(x, plan_.tile(index + 1).rows);
      product({grad_codes_ + plan_.codes_offset(index) + first_code * kTile, kTile, 1, panel, n_codes,
               rows.count, width},
              from_zero, Accumulate{sums, index == first_tile});
    }
    store_straight(sums, {n_codes, 0}, to);
  }

  const MixBackward& in_;
  const Plan& plan_;
  const float* const grad_codes_;
  const Index n_strips_;
};

}  // namespace fastatlas
