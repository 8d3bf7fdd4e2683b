// Backward through the gate: the logits' gradients dl, and then those of x, the weight and the bias.
//
// With gain = 2 / T for a distance gate and 1 otherwise, and r the row in the frame:
//
//   dx = gain / scale * sum_i dl_i w_i      db_i = sum over rows of dl_i
//   dw_i = gain * (sum over rows of dl_i r - db_i w_i), whose last term only a distance gate has
//
// Routed, each sum takes the chosen pairs alone.
#pragma once

#include "gate_forward.h"
#include "groups.h"
#include "linear_backward.h"
#include "small_dim.h"

namespace fastatlas {

class GateBackwardKernel {
 public:
  GateBackwardKernel(const GateBackward& in, Index n_threads)
      : in_(in),
        team_(team_for(in, n_threads)),
        weight_{in.weight, in.weight_type},
        gain_(in.temperature ? 2 / *in.temperature : 1),
        x_(RowReader::of(in)),
        grad_x_{{in.grad_x, in.row_type}, in.dim, in.mask, nullptr, gain_ / scale_of(in), {}},
        n_tiles_(ceil_div(in.n_rows, kTile)),
        width_(in.top_k ? in.top_k : in.n_charts),
        small_(!in.top_k && in.dim <= kSmallDim),
        grads_(small_ ? 0 : n_tiles_ * width_ * kTile) {}

  void run() const {
    if (small_)
      return with_constant<kSmallDim>(in_.dim, [&](auto dim) { run_small<decltype(dim)::value>(); });
    team_.split(n_tiles_, [&](Index first, Index end) {
      float* spare;
      take_scratch({{spare, width_ * kTile}});
      for (Index tile = first; tile < end; ++tile)
        find_logit_gradients(nth_range(tile, kTile, in_.n_rows), grads_.data() + tile * width_ * kTile,
                             spare);
    });
    in_.top_k ? run_routed() : run_dense();
  }

 private:
  // grads_ is [tile][slot][64].
  float grad_of(Index row, Index slot) const {
    return grads_.data()[(row / kTile * width_ + slot) * kTile + row % kTile];
  }

  // `grads` and `alpha` are panels [slot][64].
  void find_logit_gradients(Range rows, float* grads, float* alpha) const {
    const RowFlags flags(in_.mask, rows);
    alignas(64) float grad_entropy[kLanes];
    load_transposed(block_of<const float>(in_.alpha, width_, rows, {0, width_}), alpha);
    load_transposed(block_of(in_.grad_alpha, width_, rows, {0, width_}), grads);
    for (Index r = 0; r < rows.count; r += kLanes) {
      if (in_.grad_entropy)
        store(grad_entropy, load_first(in_.grad_entropy + rows.first + r, rows.count - r));
      softmax_backward(alpha + r, grads + r, width_, in_.grad_entropy ? grad_entropy : nullptr,
                       load(flags.counts + r));
    }
  }

  // A point cloud's D would leave most lanes of `LinearBackward` empty. Here they run over rows.
  template <int kDim>
  void run_small() const {
    constexpr Index kStage = 16;  // charts in one sum
    const Index n_charts = in_.n_charts, n_sums = n_charts * (kDim + 1), n_runs = count_runs(in_.n_rows);
    const Buffer partials(n_runs * n_sums), widened(n_charts * kDim);
    const float* weight = weight_.floats(n_charts * kDim, widened.data());
    team_.run(n_runs, [&](Index run) {
      float *grads, *spare, *x, *grad_x, *sums;  // the last is [chart][column, then the bias][lanes]
      take_scratch({{grads, n_charts * kTile},
                    {spare, n_charts * kTile},
                    {x, kDim * kTile},
                    {grad_x, kDim * kTile},
                    {sums, n_sums * kLanes}});
      std::fill_n(sums, n_sums * kLanes, 0.0f);
      each_tile(in_.n_rows, run, n_runs, [&](Range rows) {
        find_logit_gradients(rows, grads, spare);
        x_.read_transposed(rows, {0, kDim}, x);
        for (Index chart = 0; chart < n_charts; ++chart) {
          Vec parts[kDim + 1] = {};
          for (Index r = 0; r < rows.count; r += kLanes) {
            const Vec grad = load(grads + chart * kTile + r);
            UNROLL for (int c = 0; c < kDim; ++c) parts[c] += grad * load(x + c * kTile + r);
            parts[kDim] += grad;
          }
          UNROLL for (int c = 0; c <= kDim; ++c) add_to(sums + (chart * (kDim + 1) + c) * kLanes, parts[c]);
        }
        if (!in_.grad_x) return;
        for (Index chart = 0; chart < n_charts; chart += kStage)
          product({weight + chart * kDim, 1, kDim, grads + chart * kTile, kDim, min(kStage, n_charts - chart),
                   rows.count},
                  from_zero, Accumulate{grad_x, chart == 0});
        grad_x_.write_transposed(rows, {0, kDim}, grad_x);
      });
      for (Index i = 0; i < n_sums; ++i)
        partials.data()[run * n_sums + i] = sum_lanes(load(sums + i * kLanes));
    });
    for (Index chart = 0; chart < n_charts; ++chart) {
      float totals[kLanes + 1] = {};
      for (int c = 0; c <= kDim; ++c) {
        double total = 0;
        for (Index run = 0; run < n_runs; ++run)
          total += partials.data()[run * n_sums + chart * (kDim + 1) + c];
        totals[c] = total;
      }
      write(chart, totals, totals[kDim]);
    }
  }

  void run_dense() const {
    const Index n_rows = in_.n_rows, dim = in_.dim, n_charts = in_.n_charts;
    const Buffer sums(n_charts * dim);
    LinearBackward{n_rows, dim, n_charts, grads_.data(), x_, weight_, sums.data(), grad_x_}.run(team_);
    team_.split(n_charts, [&](Index first, Index end) {
      for (Index chart = first; chart < end; ++chart) {
        const Vec total = sum_over(ceil_div(n_rows, kLanes), [&](Index i) INLINE_LAMBDA {
          return load(grads_.data() + (i * kLanes / kTile * n_charts + chart) * kTile + i * kLanes % kTile);
        });
        write(chart, sums.data() + chart * dim, sum_lanes(total));
      }
    });
  }

  void run_routed() const {
    const Index dim = in_.dim, k = in_.top_k, stride = round_up(dim, kLanes);
    const Groups groups(in_, in_.n_charts, k, in_.charts);
    team_.split(in_.n_charts, [&](Index first, Index end) {
      groups.each_unused(first, end, [&](Index chart, Index count) {
        (Array{in_.grad_weight, in_.weight_type} + chart * dim).zero(count * dim);
        (Array{in_.grad_bias, in_.weight_type} + chart).zero(count);
      });
    });
    team_.run(groups.used.size(), [&](Index index) {
      const auto [chart, places] = groups.used[index];
      float *row, *part, *total;
      take_scratch({{row, stride}, {part, stride}, {total, stride}});
      for (float* sums : {part, total}) std::fill_n(sums, stride, 0.0f);
      double bias = 0;
      for (Index place = places.first; place < places.end(); ++place) {
        const float grad = grad_of(groups.rows[place], groups.pairs[place] % k);
        x_.read(groups.rows[place], {0, dim}, row);
        add_scaled(part, grad, row, stride);
        bias += grad;
        if (place + 1 == places.end() || (place + 1) % kTile == 0) flush_partial(part, total, stride);
      }
      write(chart, total, bias);
    });
    if (!in_.grad_x) return;
    team_.split(in_.n_rows, [&](Index first, Index end) {
      float *total, *spare;
      take_scratch({{total, stride}, {spare, stride}});
      for (Index row = first; row < end; ++row) {
        std::fill_n(total, stride, 0.0f);
        if (!in_.mask || in_.mask[row])
          for (Index slot = 0; slot < k; ++slot)
            add_scaled(total, grad_of(row, slot),
                       (weight_ + in_.charts[row * k + slot] * dim).floats(dim, spare), dim);
        grad_x_.write(row, {0, dim}, total);
      }
    });
  }

  // One chart's gradients, from its sums of dl r and of dl.
  void write(Index chart, const float* sums, float bias) const {
    const Index at = chart * in_.dim;
    weight_.visit([&](auto* weight) {
      auto* grad = static_cast<decltype(weight)>(in_.grad_weight);
      each_vector(in_.dim, [&](Index i, Index count) INLINE_LAMBDA {
        Vec sum = load_first(sums + i, count);
        if (in_.temperature) sum -= bias * load_first(weight + at + i, count);
        store_first(grad + at + i, gain_ * sum, count);
      });
      store_first(static_cast<decltype(weight)>(in_.grad_bias) + chart, splat(bias), 1);
    });
  }

  const GateBackward& in_;
  const Team team_;
  const Array weight_;
  const float gain_;
  const RowReader x_;
  const RowWriter grad_x_;
  const Index n_tiles_, width_;
  const bool small_;
  const Buffer grads_;
};

}  // namespace fastatlas
