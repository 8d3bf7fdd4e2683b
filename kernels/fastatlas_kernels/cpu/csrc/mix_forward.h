// x_hat, and the chart error. Lanes run over a tile's rows, so any D and d fill the vectors.
//
//   encode_tile   x rows, transposed  ->  codes [charts * d][64]
//   mix_tile      for 48 columns at a time, in L1: the sum over charts of alpha * relu(Wd codes + bd)
//
// With many dense tiles, a task does both for one tile and its codes stay in cache. With few rows, or routed
// ones, all tiles are encoded first, and then each task owns some columns of x_hat. No two tasks share an
// output.
#pragma once

#include "plan.h"

namespace fastatlas {

class MixForwardKernel {
 public:
  MixForwardKernel(const MixForward& in, Index n_threads)
      : in_(in), plan_(in), team_(team_for(in, n_threads)) {}

  void run() const {
    if (!plan_.routed && plan_.n_tiles() >= wanted_tasks() && plan_.group_codes <= kMostCodesInScratch)
      run_fused();
    else if (plan_.n_tiles() > 0)
      run_split();
  }

 private:
  // Columns of x in one encoder pass. Its panel (128 KiB) streams from L2; more would save few additions.
  static constexpr Index kEncoderDepth = 512;
  static constexpr Index kMostCodesInScratch = 8192;
  static constexpr Index kChartsPerStage = 64;  // of the sum over charts

  struct Workspace {
    float *x, *mixed, *mixed_total, *alpha, *error, *error_total, *codes;
    FlushSubnormals flush;
    Workspace(const Plan& plan, Index n_codes) {
      take_scratch({{x, kEncoderDepth * kTile},
                    {mixed, kDecoderColumns * kTile},
                    {mixed_total, kDecoderColumns * kTile},
                    {alpha, plan.group_charts * kTile},
                    {error, kTile},
                    {error_total, kTile},
                    {codes, n_codes * kTile}});
    }
  };

  void run_fused() const {
    team_.run(plan_.n_tiles(), [&](Index index) {
      Workspace space(plan_, in_.codes ? 0 : plan_.group_codes);
      float* codes = in_.codes ? in_.codes + plan_.codes_offset(index) : space.codes;
      const Tile& tile = plan_.tile(index);
      encode_tile(tile, 0, plan_.group_codes, codes, space);
      mix_tile(tile, 0, in_.dim, codes, space);
      if (in_.error) std::copy_n(space.error_total, tile.rows.count, in_.error + tile.rows.first);
    });
  }

  void run_split() const {
    const Index n_tiles = plan_.n_tiles(), pieces = ceil_div(wanted_tasks(), n_tiles);
    const Buffer own_codes(in_.codes ? 0 : plan_.codes_offset(n_tiles));
    float* codes = in_.codes ? in_.codes : own_codes.data();

    const Index code_step = round_up(ceil_div(plan_.group_codes, pieces), 4 * MultiplyAdd::kOuts);
    team_.run(n_tiles * ceil_div(plan_.group_codes, code_step), [&](Index task) {
      Workspace space(plan_, 0);
      const Index index = task % n_tiles, first = task / n_tiles * code_step;
      encode_tile(plan_.tile(index), first, min(first + code_step, plan_.group_codes),
                  codes + plan_.codes_offset(index), space);
    });

    // Dense tiles have rows of their own. Routed ones share rows, so a task takes every tile.
    const Index n_runs = plan_.routed ? 1 : n_tiles, run_tiles = n_tiles / n_runs;
    const Index width = round_up(ceil_div(in_.dim, ceil_div(wanted_tasks(), n_runs)), kDecoderColumns);
    const Index n_strips = ceil_div(in_.dim, width);
    std::vector<float> errors(in_.error ? n_strips * in_.n_rows : 0);
    team_.run(n_runs * n_strips, [&](Index task) {
      Workspace space(plan_, 0);
      const Index strip = task / n_runs, first_tile = task % n_runs * run_tiles;
      const Index first = strip * width, end = min(first + width, in_.dim);
      if (plan_.routed) fill_zero({in_.x_hat + first, in_.dim, end - first}, in_.n_rows);
      for (Index index = first_tile; index < first_tile + run_tiles; ++index) {
        const Tile& tile = plan_.tile(index);
        mix_tile(tile, first, end, codes + plan_.codes_offset(index), space);
        if (in_.error)
          for (Index r = 0; r < tile.rows.count; ++r)
            errors[strip * in_.n_rows + tile.rows[r]] += space.error_total[r];
      }
    });
    if (!in_.error) return;
    std::copy_n(errors.data(), in_.n_rows, in_.error);
    for (Index strip = 1; strip < n_strips; ++strip)
      for (Index row = 0; row < in_.n_rows; ++row) in_.error[row] += errors[strip * in_.n_rows + row];
  }

  // Codes `first` to `end` of the tile's group.
  void encode_tile(const Tile& tile, Index first, Index end, float* codes, Workspace& space) const {
    const Index dim = in_.dim, group_first = tile.first_chart * in_.chart_dim;
    const Index depth_step = round_up(ceil_div(dim, ceil_div(dim, kEncoderDepth)), 16);
    const float* bias = in_.enc_bias + group_first + first;
    float* to = codes + first * kTile;
    for (Index column = 0; column < dim; column += depth_step) {
      const Index depth = min(depth_step, dim - column);
      const bool is_first = column == 0, is_last = column + depth == dim;
      load_transposed({in_.x + column, dim, depth}, tile.rows, space.x);
      const float* weight = in_.enc_weight + (group_first + first) * dim + column;
      const auto finish = [=](Index out, Index lane, const auto& sums) INLINE_LAMBDA {
        each_out(sums, [&](int o, Vec sum) INLINE_LAMBDA {
          float* at = to + (out + o) * kTile + lane;
          sum += is_first ? splat(bias[out + o]) : load(at);
          store(at, is_last ? larger(Vec{}, sum) : sum);
        });
      };
      product({weight, dim, 1, space.x, end - first, depth, tile.rows.count}, from_zero, finish);
    }
  }

  // Columns `first` to `end` of x_hat. Their share of the chart error is left in space.error_total.
  void mix_tile(const Tile& tile, Index first, Index end, const float* codes, Workspace& space) const {
    const Index n_charts = plan_.group_charts;
    load_transposed({in_.alpha, n_charts, n_charts}, tile.alpha_rows, space.alpha);
    std::fill_n(space.error, kTile, 0.0f);
    std::fill_n(space.error_total, kTile, 0.0f);
    const bool in_stages = n_charts > kChartsPerStage;
    for (Index column = first; column < end; column += kDecoderColumns) {
      const Index n_columns = min(kDecoderColumns, end - column);
      const Target x_hat{in_.x_hat + column, in_.dim, n_columns};
      if (in_.error) load_transposed({in_.x + column, in_.dim, n_columns}, tile.rows, space.x);
      prefetch(x_hat, tile.rows);
      std::fill_n(space.mixed, n_columns * kTile, 0.0f);
      if (in_stages) std::fill_n(space.mixed_total, n_columns * kTile, 0.0f);
      for (Index i = 0; i < n_charts; ++i) {
        const Index chart = tile.first_chart + i;
        const auto add = in_.error ? &MixForwardKernel::add_chart<true> : &MixForwardKernel::add_chart<false>;
        (this->*add)(chart, column, n_columns, codes + i * in_.chart_dim * kTile, space.alpha + i * kTile,
                     tile.rows.count, space);
        if (i + 1 < n_charts && (i + 1) % kChartsPerStage) continue;
        if (in_stages) carry(space.mixed, space.mixed_total, n_columns * kTile);
        carry(space.error, space.error_total, kTile);
      }
      store_transposed(in_stages ? space.mixed_total : space.mixed, tile.rows, x_hat, plan_.routed);
    }
  }

  template <bool kWithError>
  void add_chart(Index chart, Index column, Index n_columns, const float* codes, const float* alpha,
                 Index n_rows, Workspace& space) const {
    decode(in_, chart, column, n_columns, codes, n_rows,
           [alpha, floor = activation_floor(in_), x = space.x, mixed = space.mixed, error = space.error](
               Index out, Index lane, const auto& sums) INLINE_LAMBDA {
             const Vec weight = load(alpha + lane), lowest = splat(floor);
             Vec squared{};
             const Index block = out * kTile + lane;
             each_out(sums, [&](int o, Vec sum) INLINE_LAMBDA {
               const Vec y = larger(lowest, sum);
               add_to(mixed + block + o * kTile, weight * y);
               if constexpr (kWithError) {
                 const Vec miss = y - load(x + block + o * kTile);
                 squared += miss * miss;
               }
             });
             if constexpr (kWithError) add_to(error + lane, weight * squared);
           });
  }

  const MixForward& in_;
  const Plan plan_;
  const Team team_;
};

}  // namespace fastatlas
