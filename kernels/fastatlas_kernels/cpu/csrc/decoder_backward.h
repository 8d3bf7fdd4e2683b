// Backward through the dense decoders and the mix: the gradients of alpha, Wd, bd and be, and of the
// encoders' pre-activations ("grad_codes", laid out like the codes). Given codes have no
// encoders: their gradient goes straight to the caller's array, and `grad_codes` is null.
//
// A task owns a few charts and a run of tiles. For each tile, 48 columns and chart, in L1:
//
//   y again, from the saved codes  ->  dy = alpha (g + 2 g_e (y - x)) where y > 0, and dalpha
//   grad_codes += Wd^T dy               lanes over rows
//   dWd += dy codes^T, dbd += dy        sums over rows, in decoder_sums.h
//
// With the identity decoder and no chart error, dy is alpha g and y is not needed. The kernel then takes g
// for dy and puts alpha on the codes' side of each product, which leaves the two plain matmuls' work.
//
// g is the gradient of x_hat, and g_e that of the chart error.
// When one run of tiles would leave cores idle it is cut, and the partial sums are added in order.
#pragma once

#include <vector>

#include "decoder_sums.h"
#include "dense.h"

namespace fastatlas {

class DecoderBackwardKernel {
 public:
  DecoderBackwardKernel(const MixBackward& in, const FoldedWeights& weights, const FoldedGradients& grads,
                        float* grad_codes)
      : in_(in),
        weights_(weights),
        grads_(grads),
        grad_codes_(grad_codes),
        linear_(!in.relu && !in.grad_error),
        sums_(in.dim, in.chart_dim),
        task_charts_(charts_per_task(in)) {}

  void run(const Team& team) const {
    const Index dim = in_.dim, chart_dim = in_.chart_dim;
    const Index n_tiles = ceil_div(in_.n_rows, kTile), blocks = ceil_div(in_.n_charts, task_charts_);
    const Index n_runs = max(1, ceil_div(n_tiles, max(1, ceil_div(n_tiles * blocks, wanted_tasks()))));
    std::vector<Task> tasks;
    std::vector<Buffer> partials;
    for (Index chart = 0; chart < in_.n_charts; chart += task_charts_) {
      const Index n_charts = min(task_charts_, in_.n_charts - chart);
      for (Index run = 0; run < n_runs; ++run) {
        Sums to = outputs(chart);
        if (run > 0) {
          float* partial = partials.emplace_back(n_charts * (dim * chart_dim + dim + chart_dim)).data();
          to = {partial, partial + n_charts * dim * chart_dim, partial + n_charts * dim * (chart_dim + 1)};
        }
        tasks.push_back({chart, n_charts, n_tiles * run / n_runs, n_tiles * (run + 1) / n_runs,
                         run == 0 ? n_runs - 1 : 0, to});
      }
    }
    team.run(tasks.size(), [&](Index task) { run_task(tasks[task]); });
    if (partials.empty()) return;
    team.run(tasks.size(), [&](Index index) {
      const Task& task = tasks[index];
      for (Index run = 1; run <= task.later_runs; ++run) {
        const Sums& partial = tasks[index + run].to;
        add_scaled(task.to.dec_weight, 1, partial.dec_weight, task.n_charts * dim * chart_dim);
        add_scaled(task.to.dec_bias, 1, partial.dec_bias, task.n_charts * dim);
        if (!in_.given_codes) add_scaled(task.to.enc_bias, 1, partial.enc_bias, task.n_charts * chart_dim);
      }
    });
  }

 private:
  struct Sums {
    float *dec_weight, *dec_bias, *enc_bias;
  };
  struct Task {
    Index first_chart, n_charts, first_tile, end_tile, later_runs;
    Sums to;
  };
  struct Workspace {
    float *g, *x, *dy, *grad_error;  // of the tile
    float* grad_alpha_part;          // of one chart and 48 columns
    float *alpha, *grad_alpha;       // [chart][64]
    float *arranged, *sums;          // each chart's codes and sums, as `DecoderSums` lays them out
    float *codes, *grad_codes;       // [chart][d][64], only for given codes
    float* enc_bias;                 // [chart][d][lanes]
  };

  // Enough charts to share the cost of transposing g and x; more while their weights and sums fit L2.
  static Index charts_per_task(const MixInputs& in) {
    const Index wanted = max(ceil_div(128, in.chart_dim), fit_in_l2(2 * in.dim * in.chart_dim, 2));
    return even_step(in.n_charts, min(wanted, 16), 1);
  }

  Sums outputs(Index chart) const {
    return {grads_.dec_weight + chart * in_.dim * in_.chart_dim, grads_.dec_bias + chart * in_.dim,
            in_.given_codes ? nullptr : grads_.enc_bias + chart * in_.chart_dim};
  }

  void run_task(const Task& task) const {
    const Index panel = kDecoderColumns * kTile, n = task.n_charts, n_codes = n * in_.chart_dim;
    const Index given_size = in_.given_codes ? n_codes * kTile : 0;
    Workspace space;
    take_scratch({{space.g, panel},
                  {space.x, panel},
                  {space.dy, panel},
                  {space.grad_error, kTile},
                  {space.grad_alpha_part, kTile},
                  {space.alpha, n * kTile},
                  {space.grad_alpha, n * kTile},
                  {space.arranged, n * sums_.codes_size()},
                  {space.sums, n * sums_.sums_size()},
                  {space.codes, given_size},
                  {space.grad_codes, given_size},
                  {space.enc_bias, n_codes * kLanes}});
    if (linear_) space.dy = space.g;
    std::fill_n(space.sums, n * sums_.sums_size(), 0.0f);
    std::fill_n(space.grad_alpha_part, kTile, 0.0f);
    std::fill_n(space.enc_bias, n_codes * kLanes, 0.0f);
    for (Index tile = task.first_tile; tile < task.end_tile; ++tile) run_tile(task, tile, space);
    for (Index i = 0; i < n; ++i)
      sums_.write(space.sums + i * sums_.sums_size(), task.to.dec_weight + i * in_.dim * in_.chart_dim,
                  task.to.dec_bias + i * in_.dim);
    if (in_.given_codes) return;
    for (Index code = 0; code < n_codes; ++code)
      task.to.enc_bias[code] = sum_lanes(load(space.enc_bias + code * kLanes));
  }

  void run_tile(const Task& task, Index tile, Workspace& space) const {
    const Range rows = nth_range(tile, kTile, in_.n_rows), charts{task.first_chart, task.n_charts};
    const Index dim = in_.dim, chart_dim = in_.chart_dim, n = task.n_charts, n_rows = rows.count;
    const Index offset = (tile * in_.n_charts + task.first_chart) * chart_dim * kTile;
    const RowReader x = RowReader::of(in_), g = grad_x_hat_reader(in_);
    const float* codes = in_.given_codes ? space.codes : in_.codes + offset;
    float* grad_codes = in_.given_codes ? space.grad_codes : grad_codes_ + offset;
    const Index chart_codes = chart_dim * kTile;
    const Range own_codes{task.first_chart * chart_dim, n * chart_dim};
    const auto weight_of = [&](Index i) { return linear_ ? space.alpha + i * kTile : nullptr; };
    if (in_.given_codes) given_codes_reader(in_).read_transposed(rows, own_codes, space.codes);

    load_transposed(block_of(in_.alpha, in_.n_charts, rows, charts), space.alpha);
    if (in_.grad_error) grad_error_reader(in_).read_transposed(rows, {0, 1}, space.grad_error);
    std::fill_n(space.grad_alpha, n * kTile, 0.0f);
    for (Index i = 0; i < n; ++i)
      sums_.arrange(codes + i * chart_codes, weight_of(i), n_rows, space.arranged + i * sums_.codes_size());

    for (Index column = 0; column < dim; column += kDecoderColumns) {
      const Index n_columns = min(kDecoderColumns, dim - column);
      g.read_transposed(rows, {column, n_columns}, space.g);
      if (in_.grad_error) x.read_transposed(rows, {column, n_columns}, space.x);
      const Range next{column + n_columns, min(kDecoderColumns, dim - column - n_columns)};
      for (Index i = 0; i < n; ++i) {
        // The hardware prefetcher misses short segments of 64 different rows.
        for (Index row = rows.first + i; row < rows.end(); row += n) {
          g.prefetcher(row, next).fetch_all();
          if (in_.grad_error) x.prefetcher(row, next).fetch_all();
        }
        const Index chart = task.first_chart + i;
        const auto find_dy = in_.grad_error ? &DecoderBackwardKernel::output_gradient<true>
                                            : &DecoderBackwardKernel::output_gradient<false>;
        if (!linear_) (this->*find_dy)(chart, i, column, n_columns, codes + i * chart_codes, n_rows, space);
        product({weights_.dec_weight + (chart * dim + column) * chart_dim, 1, chart_dim, space.dy, chart_dim,
                 n_columns, n_rows},
                from_zero, Accumulate{grad_codes + i * chart_codes, column == 0});
        sums_.add(space.dy, space.arranged + i * sums_.codes_size(), weight_of(i), {column, n_columns},
                  n_rows, space.sums + i * sums_.sums_size());
      }
      if (linear_)  // dalpha = bd . g, and codes . grad_codes below
        product({weights_.dec_bias + task.first_chart * dim + column, dim, 1, space.g, n, n_columns, n_rows},
                from_zero, Accumulate{space.grad_alpha, false});
    }

    for (Index i = 0; i < n; ++i)
      for (Index code = i * chart_dim; code < (i + 1) * chart_dim; ++code) {
        Vec total{};
        for (Index lane = 0; lane < n_rows; lane += kLanes) {
          const Vec value = load(codes + code * kTile + lane);
          Vec grad = load(grad_codes + code * kTile + lane);
          if (!in_.given_codes) grad = where_above(value, Vec{}, grad);  // the encoder's ReLU
          if (linear_) {
            add_to(space.grad_alpha + i * kTile + lane, value * grad);
            grad *= load(space.alpha + i * kTile + lane);
          }
          store(grad_codes + code * kTile + lane, grad);
          total += grad;
        }
        add_to(space.enc_bias + code * kLanes, total);
      }
    store_transposed(space.grad_alpha, block_of(in_.grad_alpha, in_.n_charts, rows, charts));
    if (in_.given_codes) grad_given_codes_writer(in_).write_transposed(rows, own_codes, grad_codes);
  }

  // Fills space.dy, and adds to the task's i-th chart's dalpha = g . y + g_e |y - x|^2.
  template <bool kWithError>
  void output_gradient(Index chart, Index i, Index column, Index n_columns, const float* codes, Index n_rows,
                       Workspace& space) const {
    decode(in_, weights_, chart, {column, n_columns}, codes, n_rows,
           [floor = activation_floor(in_), g = space.g, x = space.x, dy = space.dy,
            grad_error = space.grad_error, alpha = space.alpha + i * kTile,
            grad_alpha = space.grad_alpha_part](Index out, Index lane, const auto& sums) INLINE_LAMBDA {
             const Vec weight = load(alpha + lane), lowest = splat(floor);
             const Vec error_weight = kWithError ? load(grad_error + lane) : Vec{},
                       twice = error_weight + error_weight;
             Vec grad_alpha_sum{}, squared{};
             const Index block = out * kTile + lane;
             each_out(sums, [&](int o, Vec sum) INLINE_LAMBDA {
               const Vec y = larger(lowest, sum);
               Vec upstream = load(g + block + o * kTile);
               grad_alpha_sum += upstream * y;
               if constexpr (kWithError) {
                 const Vec difference = y - load(x + block + o * kTile);
                 squared += difference * difference;
                 upstream += twice * difference;
               }
               store(dy + block + o * kTile, where_above(y, lowest, weight * upstream));
             });
             add_to(grad_alpha + lane, kWithError ? grad_alpha_sum + error_weight * squared : grad_alpha_sum);
           });
    flush_partial(space.grad_alpha_part, space.grad_alpha + i * kTile, kTile);
  }

  const MixBackward& in_;
  const FoldedWeights& weights_;
  const FoldedGradients& grads_;
  float* const grad_codes_;
  const bool linear_;
  const DecoderSums sums_;
  const Index task_charts_;
};

}  // namespace fastatlas
