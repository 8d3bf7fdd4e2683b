// The dense mix for point clouds: D and d up to 4, both known when compiling. Lanes run over rows, and a
// chart goes from x to its output in registers. Backward encodes again, which costs less than storing the
// codes.
#pragma once

#include "dense.h"

namespace fastatlas {

constexpr int kSmallDim = 4;  // _MAX_SMALL_DIM in mix.py

// A task takes a run, which is a range of consecutive tiles.
inline Index count_runs(Index n_rows) {
  constexpr Index kLongestRun = 256;  // tiles in one float sum
  const Index n_tiles = ceil_div(n_rows, kTile);
  return max(min(ceil_div(n_tiles, 2), wanted_tasks()), ceil_div(n_tiles, kLongestRun));
}

template <class F>
void each_tile(Index n_rows, Index run, Index n_runs, const F& f) {
  const Index n_tiles = ceil_div(n_rows, kTile);
  for (Index tile = n_tiles * run / n_runs; tile < n_tiles * (run + 1) / n_runs; ++tile)
    f(nth_range(tile, kTile, n_rows));
}

template <int kDim, int kChartDim>
class SmallDimKernel {
 public:
  static void forward(const MixForward& in, Index n_threads) {
    const Index n_runs = count_runs(in.n_rows);
    const FoldedWeights weights(in, kOneThread);
    team_for(in, n_threads).run(n_runs, [&](Index run) {
      each_tile(in.n_rows, run, n_runs, [&](Range rows) { forward_tile(in, weights, rows); });
    });
  }

  // The tile's alpha is `given` as a panel [chart][64] or, if that is null, read from in.alpha.
  static void forward_tile(const MixForward& in, const FoldedWeights& weights, Range rows,
                           const float* given = nullptr) {
    alignas(64) float x_panel[kDim * kTile], loaded[kCharts * kTile];
    alignas(64) float x_hat[kDim * kTile] = {}, errors[kTile] = {};
    const Vec lowest = splat(activation_floor(in));
    const bool with_error = in.error;
    RowReader::of(in).read_transposed(rows, {0, kDim}, x_panel);
    for (Index first = 0; first < in.n_charts; first += kCharts) {
      const Index n_charts = min(kCharts, in.n_charts - first);
      if (!given) load_transposed(block_of(in.alpha, in.n_charts, rows, {first, n_charts}), loaded);
      const float* alpha = given ? given + first * kTile : loaded;
      for (Index lane = 0; lane < rows.count; lane += kLanes) {
        Vec x[kDim], mixed[kDim] = {}, error{};
        UNROLL for (int c = 0; c < kDim; ++c) x[c] = load(x_panel + c * kTile + lane);
        for (Index i = 0; i < n_charts; ++i) {
          Vec codes[kChartDim], y[kDim], squared{};
          Chart(weights, first + i).apply(x, lowest, codes, y);
          const Vec weight = load(alpha + i * kTile + lane);
          UNROLL for (int c = 0; c < kDim; ++c) mixed[c] += weight * y[c];
          if (!with_error) continue;
          UNROLL for (int c = 0; c < kDim; ++c) squared += (y[c] - x[c]) * (y[c] - x[c]);
          error += weight * squared;
        }
        UNROLL for (int c = 0; c < kDim; ++c) add_to(x_hat + c * kTile + lane, mixed[c]);
        add_to(errors + lane, error * error_unit(in));
      }
    }
    x_hat_writer(in).write_transposed(rows, {0, kDim}, x_hat);
    if (with_error) std::copy_n(errors, rows.count, in.error + rows.first);
  }

  static void backward(const MixBackward& in, Index n_threads) {
    const Index n_runs = count_runs(in.n_rows), n_sums = in.n_charts * kParameters;
    const FoldedWeights weights(in, kOneThread);
    const FoldedGradients grads(in);
    const Buffer partials(n_runs * round_up(n_sums, kLanes));
    const auto partial = [&](Index run) { return partials.data() + run * round_up(n_sums, kLanes); };
    team_for(in, n_threads).run(n_runs, [&](Index run) {
      float* sums;  // [chart][parameter][lanes]
      take_scratch({{sums, round_up(n_sums, kLanes) * kLanes}});
      std::fill_n(sums, round_up(n_sums, kLanes) * kLanes, 0.0f);
      each_tile(in.n_rows, run, n_runs, [&](Range rows) { backward_tile(in, weights, rows, sums); });
      for (Index first = 0; first < n_sums; first += kLanes) {
        Vec parts[kLanes];
        UNROLL for (int i = 0; i < kLanes; ++i) parts[i] = load(sums + (first + i) * kLanes);
        store(partial(run) + first, sum_each(parts));
      }
    });
    Index next = 0;
    const auto write = [&](float* to, Index chart, Index count) {
      for (Index i = 0; i < count; ++i, ++next) {
        double total = 0;
        for (Index run = 0; run < n_runs; ++run) total += partial(run)[next];
        to[chart * count + i] = total;
      }
    };
    for (Index chart = 0; chart < in.n_charts; ++chart) {
      write(grads.enc_weight, chart, kWeights);
      write(grads.enc_bias, chart, kChartDim);
      write(grads.dec_weight, chart, kWeights);
      write(grads.dec_bias, chart, kDim);
    }
    grads.unfold(kOneThread);
  }

 private:
  // Where each of a chart's gradients lies among its sums.
  static constexpr int kWeights = kDim * kChartDim, kEncBias = kWeights, kDecWeight = kEncBias + kChartDim,
                       kDecBias = kDecWeight + kWeights, kParameters = kDecBias + kDim;
  static constexpr Index kCharts = 64;  // at a time: their weights fill half of L1

  static constexpr Team kOneThread{1, 0};  // so few weights are not worth waking threads for

  struct Chart {
    const float *enc_weight, *enc_bias, *dec_weight, *dec_bias;

    Chart(const FoldedWeights& all, Index chart)
        : enc_weight(all.enc_weight + chart * kWeights),
          enc_bias(all.enc_bias + chart * kChartDim),
          dec_weight(all.dec_weight + chart * kWeights),
          dec_bias(all.dec_bias + chart * kDim) {}

    INLINE void apply(const Vec (&x)[kDim], Vec lowest, Vec (&codes)[kChartDim], Vec (&y)[kDim]) const {
      affine(enc_weight, enc_bias, x, Vec{}, codes);
      affine(dec_weight, dec_bias, codes, lowest, y);
    }
  };

  template <int kIns, int kOuts>
  static INLINE void affine(const float* weight, const float* bias, const Vec (&ins)[kIns], Vec lowest,
                            Vec (&outs)[kOuts]) {
    UNROLL for (int o = 0; o < kOuts; ++o) {
      Vec sum = splat(bias[o]);
      UNROLL for (int i = 0; i < kIns; ++i) sum += splat(weight[o * kIns + i]) * ins[i];
      outs[o] = larger(lowest, sum);
    }
  }

  struct Panels {
    alignas(64) float x[kDim * kTile], g[kDim * kTile], grad_error[kTile], grad_x[kDim * kTile];
    alignas(64) float alpha[kCharts * kTile];  // overwritten by its gradient
  };

  static void backward_tile(const MixBackward& in, const FoldedWeights& weights, Range rows, float* sums) {
    Panels panels;
    RowReader::of(in).read_transposed(rows, {0, kDim}, panels.x);
    grad_x_hat_reader(in).read_transposed(rows, {0, kDim}, panels.g);
    if (in.grad_error) grad_error_reader(in).read_transposed(rows, {0, 1}, panels.grad_error);
    alignas(64) float grad_x[kDim * kTile] = {};
    std::fill_n(panels.grad_x, kDim * kTile, 0.0f);
    for (Index first = 0; first < in.n_charts; first += kCharts) {
      const Index n_charts = min(kCharts, in.n_charts - first);
      load_transposed(block_of(in.alpha, in.n_charts, rows, {first, n_charts}), panels.alpha);
      for (Index i = 0; i < n_charts; ++i)
        backward_chart(in, Chart(weights, first + i), rows.count, panels, panels.alpha + i * kTile,
                       sums + (first + i) * kParameters * kLanes);
      store_transposed(panels.alpha, block_of(in.grad_alpha, in.n_charts, rows, {first, n_charts}));
      flush_partial(panels.grad_x, grad_x, kDim * kTile);
    }
    if (in.grad_x) grad_x_writer(in).write_transposed(rows, {0, kDim}, grad_x);
  }

  static INLINE void backward_chart(const MixBackward& in, const Chart chart, Index n_rows, Panels& panels,
                                    float* alpha, float* totals) {
    const Vec lowest = splat(activation_floor(in));
    const bool with_error = in.grad_error;
    Vec sums[kParameters] = {};
    for (Index lane = 0; lane < n_rows; lane += kLanes) {
      Vec x[kDim], codes[kChartDim], y[kDim], grad_codes[kChartDim] = {}, grad_x[kDim], grad_alpha{};
      UNROLL for (int c = 0; c < kDim; ++c) x[c] = load(panels.x + c * kTile + lane);
      chart.apply(x, lowest, codes, y);
      const Vec weight = load(alpha + lane);
      UNROLL for (int c = 0; c < kDim; ++c) {
        Vec upstream = load(panels.g + c * kTile + lane);
        grad_alpha += upstream * y[c];
        grad_x[c] = load(panels.grad_x + c * kTile + lane);
        if (with_error) {
          const Vec difference = y[c] - x[c];
          const Vec half_grad =
              load(panels.grad_error + lane) * difference;  // half the error's gradient in y
          grad_alpha += half_grad * difference;
          upstream += half_grad + half_grad;
          grad_x[c] -= weight * (half_grad + half_grad);
        }
        const Vec dy = where_above(y[c], lowest, weight * upstream);
        sums[kDecBias + c] += dy;
        UNROLL for (int k = 0; k < kChartDim; ++k) {
          sums[kDecWeight + c * kChartDim + k] += dy * codes[k];
          grad_codes[k] += splat(chart.dec_weight[c * kChartDim + k]) * dy;
        }
      }
      UNROLL for (int k = 0; k < kChartDim; ++k) {
        const Vec grad = where_above(codes[k], Vec{}, grad_codes[k]);
        sums[kEncBias + k] += grad;
        UNROLL for (int c = 0; c < kDim; ++c) {
          sums[k * kDim + c] += grad * x[c];
          grad_x[c] += splat(chart.enc_weight[k * kDim + c]) * grad;
        }
      }
      UNROLL for (int c = 0; c < kDim; ++c) store(panels.grad_x + c * kTile + lane, grad_x[c]);
      store(alpha + lane, grad_alpha);
    }
    UNROLL for (int i = 0; i < kParameters; ++i) add_to(totals + i * kLanes, sums[i]);
  }
};

// Calls f with the kernel for these sizes.
template <class F>
void with_small_dim_kernel(const MixInputs& in, const F& f) {
  with_constant<kSmallDim>(in.dim, [&](auto dim) {
    with_constant<kSmallDim>(in.chart_dim, [&](auto chart_dim) {
      f(SmallDimKernel<decltype(dim)::value, decltype(chart_dim)::value>{});
    });
  });
}

}  // namespace fastatlas
