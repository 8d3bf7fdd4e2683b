// x_hat and the chart error for many dense rows. Lanes run over a tile's rows, so any D and d fill them.
//
//   encode     x rows, transposed  ->  codes [charts * d][64]; or the given codes, transposed
//   mix_tile   for 48 columns at a time, in L1: the sum over charts of alpha * relu(Wd codes + bd)
//
// With many tiles, a task does both for as many as keep their codes in L2, and those share each block of
// weights that comes from further away. With few, all tiles are encoded first, and then each task owns some
// columns of x_hat. No two tasks share an output.
#pragma once

#include <vector>

#include "dense.h"

namespace fastatlas {

class DenseForwardKernel {
 public:
  static constexpr Index kMostCodesInScratch = 8192;  // for one row. Past this, all rows' codes are held

  DenseForwardKernel(const MixForward& in, Index n_threads)
      : in_(in),
        team_(team_for(in, n_threads)),
        weights_(in, team_),
        x_(RowReader::of(in)),
        n_tiles_(ceil_div(in.n_rows, kTile)),
        n_codes_(in.n_charts * in.chart_dim),
        depth_step_(even_step(in.dim, min(kMostDepth, fit_in_l2(kTile, 8)), 16)) {}

  void run() const {
    if (n_tiles_ >= wanted_tasks() && n_codes_ <= kMostCodesInScratch)
      run_fused();
    else if (n_tiles_ > 0)
      run_split();
  }

 private:
  static constexpr Index kMostDepth = 512;      // of one encoder pass: more would save few additions
  static constexpr Index kChartsPerStage = 64;  // of the sum over charts

  struct Workspace {
    float *x, *mixed, *mixed_total, *alpha, *alpha_sum, *error, *error_total, *codes;
    Workspace(const DenseForwardKernel& kernel, Index n_tiles, Index n_codes) {
      take_scratch({{x, n_tiles * max(kernel.depth_step_, kDecoderColumns) * kTile},
                    {mixed, kDecoderColumns * kTile},
                    {mixed_total, kDecoderColumns * kTile},
                    {alpha, kernel.in_.n_charts * kTile},
                    {alpha_sum, kTile},
                    {error, kTile},
                    {error_total, kTile},
                    {codes, n_tiles * n_codes * kTile}});
    }
  };

  Range rows_of(Index tile) const { return nth_range(tile, kTile, in_.n_rows); }

  void run_fused() const {
    const Index group = min(fit_in_l2((n_codes_ + depth_step_) * kTile, 2), n_tiles_ / wanted_tasks());
    const Index width = group == 1 ? in_.dim : even_step(in_.dim, fit_in_l2(n_codes_, 4), kDecoderColumns);
    team_.run(ceil_div(n_tiles_, group), [&](Index task) {
      const Range tiles = nth_range(task, group, n_tiles_);
      Workspace space(*this, tiles.count, in_.codes ? 0 : n_codes_);
      float* codes = in_.codes ? in_.codes + tiles.first * n_codes_ * kTile : space.codes;
      encode(tiles, {0, n_codes_}, codes, space);
      for (Index strip = 0; strip * width < in_.dim; ++strip)
        for (Index t = 0; t < tiles.count; ++t) {
          const Range rows = rows_of(tiles.first + t);
          mix_tile(rows, nth_range(strip, width, in_.dim), codes + t * n_codes_ * kTile, space);
          if (in_.error) add_errors(rows, space.error_total, strip == 0);
        }
    });
  }

  void run_split() const {
    const Index pieces = ceil_div(wanted_tasks(), n_tiles_);
    const Buffer own_codes(in_.codes ? 0 : n_tiles_ * n_codes_ * kTile);
    float* codes = in_.codes ? in_.codes : own_codes.data();

    const Index code_step = round_up(ceil_div(n_codes_, pieces), 4 * MultiplyAdd::kOuts);
    team_.run(n_tiles_ * ceil_div(n_codes_, code_step), [&](Index task) {
      Workspace space(*this, 1, 0);
      const Index tile = task % n_tiles_;
      encode({tile, 1}, nth_range(task / n_tiles_, code_step, n_codes_), codes + tile * n_codes_ * kTile,
             space);
    });

    const Index width = round_up(ceil_div(in_.dim, pieces), kDecoderColumns);
    const Index n_tasks = n_tiles_ * ceil_div(in_.dim, width);
    const Buffer errors(in_.error ? n_tasks * kTile : 0);
    team_.run(n_tasks, [&](Index task) {
      Workspace space(*this, 1, 0);
      const Index tile = task % n_tiles_;
      mix_tile(rows_of(tile), nth_range(task / n_tiles_, width, in_.dim), codes + tile * n_codes_ * kTile,
               space);
      if (in_.error) std::copy_n(space.error_total, kTile, errors.data() + task * kTile);
    });
    if (in_.error)
      for (Index task = 0; task < n_tasks; ++task)
        add_errors(rows_of(task % n_tiles_), errors.data() + task * kTile, task < n_tiles_);
  }

  void add_errors(Range rows, const float* errors, bool is_first) const {
    if (is_first) std::fill_n(in_.error + rows.first, rows.count, 0.0f);
    add_scaled(in_.error + rows.first, error_unit(in_), errors, rows.count);
  }

  // Some of the codes of each of `tiles`. `codes` is where the first tile's begin.
  void encode(Range tiles, Range wanted, float* codes, Workspace& space) const {
    if (in_.given_codes) {
      for (Index t = 0; t < tiles.count; ++t)
        given_codes_reader(in_).read_transposed(rows_of(tiles.first + t), wanted,
                                                codes + (t * n_codes_ + wanted.first) * kTile);
      return;
    }
    const Index dim = in_.dim, panel = depth_step_ * kTile;
    const Index step = even_step(wanted.count, fit_in_l2(depth_step_, 8), MultiplyAdd::kOuts);
    for (Index pass = 0; pass * depth_step_ < dim; ++pass) {
      const Range columns = nth_range(pass, depth_step_, dim);
      const bool is_first = pass == 0, is_last = columns.end() == dim;
      for (Index t = 0; t < tiles.count; ++t)
        x_.read_transposed(rows_of(tiles.first + t), columns, space.x + t * panel);
      for (Index code = wanted.first; code < wanted.end(); code += step)
        for (Index t = 0; t < tiles.count; ++t) {
          const float* bias = weights_.enc_bias + code;
          float* to = codes + (t * n_codes_ + code) * kTile;
          const auto finish = [=](Index out, Index lane, const auto& sums) INLINE_LAMBDA {
            each_out(sums, [&](int o, Vec sum) INLINE_LAMBDA {
              float* at = to + (out + o) * kTile + lane;
              sum += is_first ? splat(bias[out + o]) : load(at);
              store(at, is_last ? larger(Vec{}, sum) : sum);
            });
          };
          product({weights_.enc_weight + code * dim + columns.first, dim, 1, space.x + t * panel,
                   min(step, wanted.end() - code), columns.count, rows_of(tiles.first + t).count},
                  from_zero, finish);
        }
    }
  }

  // A strip of x_hat. Its share of the chart error is left in space.error_total.
  void mix_tile(Range rows, Range strip, const float* codes, Workspace& space) const {
    const Index n_charts = in_.n_charts;
    load_transposed(block_of(in_.alpha, n_charts, rows, {0, n_charts}), space.alpha);
    for (float* sums : {space.error, space.error_total, space.alpha_sum}) std::fill_n(sums, kTile, 0.0f);
    if (in_.residual)
      for (Index i = 0; i < n_charts; ++i)
        add_scaled(space.alpha_sum, 1, space.alpha + i * kTile, rows.count);
    const Array x_hat{in_.x_hat, in_.out_type};
    const bool in_stages = n_charts > kChartsPerStage;
    float* mixed = in_stages ? space.mixed_total : space.mixed;
    for (Index column = strip.first; column < strip.end(); column += kDecoderColumns) {
      const Range columns{column, min(kDecoderColumns, strip.end() - column)};
      if (in_.error) x_.read_transposed(rows, columns, space.x);
      std::fill_n(space.mixed, columns.count * kTile, 0.0f);
      if (in_stages) std::fill_n(space.mixed_total, columns.count * kTile, 0.0f);
      for (Index i = 0; i < n_charts; ++i) {
        // The hardware prefetcher misses short segments of 64 different rows.
        for (Index row = rows.first + i; row < rows.end(); row += n_charts)
          Prefetcher(x_hat + (row * in_.dim + column), columns.count).fetch_all();
        const auto add =
            in_.error ? &DenseForwardKernel::add_chart<true> : &DenseForwardKernel::add_chart<false>;
        (this->*add)(i, columns, codes + i * in_.chart_dim * kTile, rows.count, space);
        if (i + 1 < n_charts && (i + 1) % kChartsPerStage) continue;
        if (in_stages) flush_partial(space.mixed, space.mixed_total, columns.count * kTile);
        flush_partial(space.error, space.error_total, kTile);
      }
      if (in_.residual) {
        for (Index at = 0; at < columns.count * kTile; at += kLanes)
          store(space.x + at, load(mixed + at) - load(space.alpha_sum + at % kTile) * load(space.x + at));
        store_transposed(space.x, block_of(in_.residual, in_.dim, rows, columns));
      }
      x_hat_writer(in_).write_transposed(rows, columns, mixed);
    }
  }

  template <bool kWithError>
  void add_chart(Index chart, Range columns, const float* codes, Index n_rows, Workspace& space) const {
    decode(in_, weights_, chart, columns, codes, n_rows,
           [alpha = space.alpha + chart * kTile, floor = activation_floor(in_), x = space.x,
            mixed = space.mixed, error = space.error](Index out, Index lane, const auto& sums) INLINE_LAMBDA {
             const Vec weight = load(alpha + lane), lowest = splat(floor);
             Vec squared{};
             const Index block = out * kTile + lane;
             each_out(sums, [&](int o, Vec sum) INLINE_LAMBDA {
               const Vec y = larger(lowest, sum);
               add_to(mixed + block + o * kTile, weight * y);
               if constexpr (kWithError) {
                 const Vec difference = y - load(x + block + o * kTile);
                 squared += difference * difference;
               }
             });
             if constexpr (kWithError) add_to(error + lane, weight * squared);
           });
  }

  const MixForward& in_;
  const Team team_;
  const FoldedWeights weights_;
  const RowReader x_;
  const Index n_tiles_, n_codes_, depth_step_;
};

}  // namespace fastatlas
