// The dense mix for point clouds: D and d up to 4, both known when compiling. Lanes run over rows, and a
// chart goes from x to its output in registers. Backward encodes again, which costs less than storing the
// codes.
#pragma once

#include "plan.h"

namespace fastatlas {

constexpr int kSmallDim = 4;  // _SMALL_DIM in mix.py

template <int kDim, int kChartDim>
class SmallDimKernel {
 public:
  static void forward(const MixForward& in, Index n_threads) {
    const Index n_runs = count_runs(in);
    team_for(in, n_threads).run(n_runs, [&](Index run) {
      [[maybe_unused]] const FlushSubnormals flush;
      each_tile(in, run, n_runs, [&](Rows rows) { forward_tile(in, rows); });
    });
  }

  static void backward(const MixBackward& in, Index n_threads) {
    const Index n_runs = count_runs(in), n_sums = in.n_charts * kParameters;
    const Buffer pieces(n_runs * round_up(n_sums, kLanes));
    const auto piece = [&](Index run) { return pieces.data() + run * round_up(n_sums, kLanes); };
    team_for(in, n_threads).run(n_runs, [&](Index run) {
      [[maybe_unused]] const FlushSubnormals flush;
      float* sums;  // [chart][parameter][lanes]
      take_scratch({{sums, round_up(n_sums, kLanes) * kLanes}});
      std::fill_n(sums, round_up(n_sums, kLanes) * kLanes, 0.0f);
      each_tile(in, run, n_runs, [&](Rows rows) { backward_tile(in, rows, sums); });
      for (Index first = 0; first < n_sums; first += kLanes) {
        Vec parts[kLanes];
        UNROLL for (int i = 0; i < kLanes; ++i) parts[i] = load(sums + (first + i) * kLanes);
        store(piece(run) + first, sum_each(parts));
      }
    });
    Index next = 0;
    const auto write = [&](float* to, Index chart, Index count) {
      for (Index i = 0; i < count; ++i, ++next) {
        double total = 0;
        for (Index run = 0; run < n_runs; ++run) total += piece(run)[next];
        to[chart * count + i] = total;
      }
    };
    for (Index chart = 0; chart < in.n_charts; ++chart) {
      write(in.grad_enc_weight, chart, kWeights);
      write(in.grad_enc_bias, chart, kChartDim);
      write(in.grad_dec_weight, chart, kWeights);
      write(in.grad_dec_bias, chart, kDim);
    }
  }

 private:
  // Where each of a chart's gradients lies among its sums.
  static constexpr int kWeights = kDim * kChartDim, kEncBias = kWeights, kDecWeight = kEncBias + kChartDim,
                       kDecBias = kDecWeight + kWeights, kParameters = kDecBias + kDim;
  static constexpr Index kCharts = 64;       // at a time: their weights fill half of L1
  static constexpr Index kLongestRun = 256;  // tiles in one float sum

  static Index count_runs(const MixInputs& in) {
    const Index n_tiles = ceil_div(in.n_rows, kTile);
    return max(min(ceil_div(n_tiles, 2), wanted_tasks()), ceil_div(n_tiles, kLongestRun));
  }

  template <class F>
  static void each_tile(const MixInputs& in, Index run, Index n_runs, const F& f) {
    const Index n_tiles = ceil_div(in.n_rows, kTile);
    for (Index tile = n_tiles * run / n_runs; tile < n_tiles * (run + 1) / n_runs; ++tile)
      f(Rows{min(kTile, in.n_rows - tile * kTile), tile * kTile});
  }

  struct Chart {
    const float *enc_weight, *enc_bias, *dec_weight, *dec_bias;

    Chart(const MixInputs& in, Index chart)
        : enc_weight(in.enc_weight + chart * kWeights),
          enc_bias(in.enc_bias + chart * kChartDim),
          dec_weight(in.dec_weight + chart * kWeights),
          dec_bias(in.dec_bias + chart * kDim) {}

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

  static void forward_tile(const MixForward& in, Rows rows) {
    alignas(64) float x_panel[kDim * kTile], alpha[kCharts * kTile];
    alignas(64) float x_hat[kDim * kTile] = {}, errors[kTile] = {};
    const Vec lowest = splat(activation_floor(in));
    const bool with_error = in.error;
    load_transposed({in.x, kDim, kDim}, rows, x_panel);
    for (Index first = 0; first < in.n_charts; first += kCharts) {
      const Index n_charts = min(kCharts, in.n_charts - first);
      load_transposed({in.alpha + first, in.n_charts, n_charts}, rows, alpha);
      for (Index lane = 0; lane < rows.count; lane += kLanes) {
        Vec x[kDim], mixed[kDim] = {}, error{};
        UNROLL for (int c = 0; c < kDim; ++c) x[c] = load(x_panel + c * kTile + lane);
        for (Index i = 0; i < n_charts; ++i) {
          Vec codes[kChartDim], y[kDim], squared{};
          Chart(in, first + i).apply(x, lowest, codes, y);
          const Vec weight = load(alpha + i * kTile + lane);
          UNROLL for (int c = 0; c < kDim; ++c) mixed[c] += weight * y[c];
          if (!with_error) continue;
          UNROLL for (int c = 0; c < kDim; ++c) squared += (y[c] - x[c]) * (y[c] - x[c]);
          error += weight * squared;
        }
        UNROLL for (int c = 0; c < kDim; ++c) add_to(x_hat + c * kTile + lane, mixed[c]);
        add_to(errors + lane, error);
      }
    }
    store_transposed(x_hat, rows, {in.x_hat, kDim, kDim}, false);
    if (with_error) std::copy_n(errors, rows.count, in.error + rows.first);
  }

  struct Panels {
    alignas(64) float x[kDim * kTile], g[kDim * kTile], grad_error[kTile], grad_x[kDim * kTile];
    alignas(64) float alpha[kCharts * kTile];  // overwritten by its gradient
  };

  static void backward_tile(const MixBackward& in, Rows rows, float* sums) {
    Panels panels;
    load_transposed({in.x, kDim, kDim}, rows, panels.x);
    load_transposed({in.grad_x_hat, kDim, kDim}, rows, panels.g);
    if (in.grad_error) load_transposed({in.grad_error, 1, 1}, rows, panels.grad_error);
    alignas(64) float grad_x[kDim * kTile] = {};
    std::fill_n(panels.grad_x, kDim * kTile, 0.0f);
    for (Index first = 0; first < in.n_charts; first += kCharts) {
      const Index n_charts = min(kCharts, in.n_charts - first);
      load_transposed({in.alpha + first, in.n_charts, n_charts}, rows, panels.alpha);
      for (Index i = 0; i < n_charts; ++i)
        backward_chart(in, Chart(in, first + i), rows.count, panels, panels.alpha + i * kTile,
                       sums + (first + i) * kParameters * kLanes);
      store_transposed(panels.alpha, rows, {in.grad_alpha + first, in.n_charts, n_charts}, false);
      carry(panels.grad_x, grad_x, kDim * kTile);
    }
    if (in.grad_x) store_transposed(grad_x, rows, {in.grad_x, kDim, kDim}, false);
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
          const Vec miss = y[c] - x[c], pull = load(panels.grad_error + lane) * miss;
          grad_alpha += pull * miss;
          upstream += pull + pull;
          grad_x[c] -= weight * (pull + pull);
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
