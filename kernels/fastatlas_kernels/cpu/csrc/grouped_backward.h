// Backward of grouped_forward.h. A task takes a run (a range of one chart's pairs), a batch at a time:
//
//   y again, from the saved codes  ->  dy = alpha (g + 2 g_e (y - x)) where y > 0, and dalpha
//   grad_codes = dy Wd where the code > 0
//   dWd^T and dbd += [codes, 1]^T dy      dWe += grad_codes^T x
//
// A chart with many pairs is cut into several runs, whose partial sums are added in order. Then dx is summed
// in output blocks. g is the gradient of x_hat, and g_e that of the chart error.
//
// With given codes, grad_codes has no condition and is the result: there is no dWe and no dx.
#pragma once

#include "dots.h"
#include "output_blocks.h"

namespace fastatlas {

class GroupedBackwardKernel {
 public:
  GroupedBackwardKernel(const MixBackward& in, Index n_threads)
      : in_(in),
        team_(team_for(in, n_threads)),
        weights_(arrays_of(in.weights, in.weight_type)),
        grads_(arrays_of(in.grads, in.weight_type)),
        groups_(in, in.n_charts, in.n_weights, in.charts),
        reads_x_(!in.given_codes || in.grad_error),
        n_encoded_(in.given_codes ? 0 : in.chart_dim),
        grad_codes_(groups_.size() * in.chart_dim),
        stride_(round_up(in.dim, kLanes) | 16),
        step_(std::clamp<Index>(fit_in_l2(2 * stride_, 3) / 12 * 12, 12, 60)) {}

  void run() const {
    if (in_.mask) std::fill_n(in_.grad_alpha, in_.n_rows * in_.n_weights, 0.0f);
    sum_runs();
    if (Index(groups_.used.size()) < in_.n_charts)
      team_.split(in_.n_charts, [&](Index first, Index end) {
        groups_.each_unused(first, end, [&](Index chart, Index count) { zero(chart, count); });
      });
    if (in_.given_codes) write_given_codes_gradient();
    if (!in_.grad_x) return;
    const OutputBlocks blocks(in_, groups_, false);
    blocks.each(team_, [&](const OutputBlock& block) { row_gradient(blocks, block); });
  }

 private:
  // The sums of a run are dWd^T, dbd and dWe as [2 d + 1][stride], and then dbe. Given codes have only the first two.
  Index enc_bias_offset() const { return (in_.chart_dim + 1 + n_encoded_) * stride_; }
  Index sums_size() const { return enc_bias_offset() + round_up(n_encoded_, kLanes); }

  struct Run {
    Group group;
    Index partial;  // the index of its partial sums, or -1 if it is its chart's only run
  };

  void sum_runs() const {
    const Index longest = max(4 * step_, ceil_div(groups_.size(), wanted_tasks()));
    std::vector<Run> runs;
    std::vector<Group> split_charts;  // those with several runs, each with its range of partial sums
    Index n_partials = 0;
    for (const auto& [chart, places] : groups_.used) {
      const Index n = ceil_div(places.count, longest), length = ceil_div(places.count, n);
      if (n > 1) split_charts.push_back({chart, {n_partials, n}});
      for (Index i = 0; i < n; ++i) {
        const Range part = nth_range(i, length, places.count);
        runs.push_back({{chart, {places.first + part.first, part.count}}, n > 1 ? n_partials++ : -1});
      }
    }
    const Buffer partials(n_partials * sums_size());
    const auto partial = [&](Index i) { return partials.data() + i * sums_size(); };
    team_.run(runs.size(), [&](Index i) {
      const Index next = runs[min(i + 2, runs.size() - 1)].group.chart;
      sum_run(runs[i].group, next, runs[i].partial < 0 ? nullptr : partial(runs[i].partial));
    });
    team_.run(split_charts.size(), [&](Index i) {
      const auto [chart, parts] = split_charts[i];
      for (Index p = parts.first + 1; p < parts.end(); ++p)
        add_scaled(partial(parts.first), 1, partial(p), sums_size());
      write(chart, partial(parts.first));
    });
  }

  struct Workspace {
    float *decoder, *bias, *row_origin;          // Wd^T [d][stride], and two [stride]
    float *x, *dy;                               // [pair][stride]; x is less its origin, and dy starts as g
    float* codes;                                // [pair][d + 1]: less their origin, and then 1
    float *alpha, *grad_error, *grad_alpha_sum;  // [pair], and two [pair][lanes]
    float* sums;
  };

  // The sums go to `partial` or, if that is null, to the chart's gradients.
  void sum_run(const Group& group, Index next, float* partial) const {
    const Index dim = in_.dim, d = in_.chart_dim, chart = group.chart;
    Workspace space;
    take_scratch({{space.decoder, d * stride_},
                  {space.bias, stride_},
                  {space.row_origin, stride_},
                  {space.x, step_ * stride_},
                  {space.dy, step_ * stride_},
                  {space.codes, step_ * (d + 1)},
                  {space.alpha, step_},
                  {space.grad_error, step_ * kLanes},
                  {space.grad_alpha_sum, step_ * kLanes},
                  {space.sums, partial ? 0 : sums_size()}});
    if (partial) space.sums = partial;
    weights_.dec_weight.visit([&](const auto* all) {
      load_transposed(Block{all + chart * dim * d, d, dim, d}, space.decoder, stride_);
    });
    for (float* padded : {space.bias, space.row_origin}) std::fill_n(padded, stride_, 0.0f);
    (weights_.dec_bias + chart * dim).read(dim, space.bias);
    if (in_.row_origin) std::copy_n(in_.row_origin + chart * dim, dim, space.row_origin);
    std::fill_n(space.sums + enc_bias_offset(), n_encoded_, 0.0f);

    Prefetches prefetch{{weights_.dec_weight + next * dim * d, dim * d}, {}};
    const Index step = even_step(group.places.count, step_, 12);
    for (Index place = group.places.first; place < group.places.end(); place += step) {
      const Range places{place, min(step, group.places.end() - place)};
      const Index n = places.count;
      gather(chart, places, space);
      in_.grad_error ? output_gradient<true>(places, space) : output_gradient<false>(places, space);
      // The next batch gathers rows of x and of g. Only one of the two is prefetched.
      prefetch.rows = {reads_x_ ? Array{in_.x, in_.row_type} : Array{in_.grad_x_hat, in_.out_type},
                       dim,
                       groups_.rows.data() + places.end(),
                       min(step, groups_.size() - places.end())};
      float* grad_codes = grad_codes_.data() + place * d;
      dots({{space.dy, stride_, n, dim}, grad_codes, d, 1},
           Block<const float>{space.decoder, stride_, d, dim}, std::move(prefetch));
      const bool is_first = place == group.places.first;
      product({space.codes, 1, d + 1, space.dy, d + 1, n, dim, stride_}, from_zero,
              Accumulate{space.sums, is_first, stride_});
      if (!in_.given_codes) encoder_gradient(places, is_first, space);
    }
    if (!partial) write(chart, space.sums);
  }

  // Takes a batch's grad_codes back through the encoder's ReLU, and adds to dWe and dbe.
  void encoder_gradient(Range places, bool is_first, const Workspace& space) const {
    const Index d = in_.chart_dim;
    float* grad_codes = grad_codes_.data() + places.first * d;
    float* enc_bias = space.sums + enc_bias_offset();
    for (Index i = 0; i < places.count; ++i)
      each_vector(d, [&](Index k, Index count) INLINE_LAMBDA {
        float* at = grad_codes + i * d + k;
        const Vec code = load_first(in_.codes + (places.first + i) * d + k, count);
        const Vec grad = where_above(code, Vec{}, load_first(at, count));
        store_first(at, grad, count);
        add_to(enc_bias + k, grad);
      });
    product({grad_codes, 1, d, space.x, d, places.count, in_.dim, stride_}, from_zero,
            Accumulate{space.sums + (d + 1) * stride_, is_first, stride_});
  }

  // From the order of the charts back to that of the rows. A masked row has no pairs, and gets zeros.
  void write_given_codes_gradient() const {
    const Index d = in_.chart_dim;
    const Array to{in_.grad_given_codes, in_.out_type};
    if (in_.mask) to.zero(in_.n_rows * in_.n_weights * d);
    team_.split(groups_.size(), [&](Index first, Index end) {
      for (Index place = first; place < end; ++place)
        (to + groups_.pairs[place] * d).write(d, grad_codes_.data() + place * d);
    });
  }

  void gather(Index chart, Range places, const Workspace& space) const {
    const Index dim = in_.dim, d = in_.chart_dim;
    const RowReader x = RowReader::of(in_), g = grad_x_hat_reader(in_);
    for (Index i = 0; i < places.count; ++i) {
      const Index place = places.first + i, row = groups_.rows[place];
      if (reads_x_) x.read(row, {0, dim}, space.x + i * stride_, in_.row_origin ? space.row_origin : nullptr);
      g.read(row, {0, dim}, space.dy + i * stride_);
      float* codes = space.codes + i * (d + 1);
      if (in_.given_codes)
        (Array{in_.given_codes, in_.out_type} + groups_.pairs[place] * d).read(d, codes);
      else
        std::copy_n(in_.codes + place * d, d, codes);
      if (in_.code_origin) add_scaled(codes, -1, in_.code_origin + chart * d, d);
      codes[d] = 1;
      space.alpha[i] = in_.alpha[groups_.pairs[place]];
      if (in_.grad_error) store(space.grad_error + i * kLanes, splat(in_.grad_error[row] * error_unit(in_)));
      store(space.grad_alpha_sum + i * kLanes, Vec{});
    }
  }

  // Turns g into dy, and writes dalpha = g . y + g_e |y - x|^2.
  template <bool kWithError>
  void output_gradient(Range places, const Workspace& space) const {
    const Index d = in_.chart_dim;
    product({space.codes, d + 1, 1, space.decoder, places.count, d, in_.dim, stride_}, from_zero,
            [space, stride = stride_, floor = activation_floor(in_)](Index out, Index lane, const auto& sums)
                INLINE_LAMBDA {
                  const Vec bias = load(space.bias + lane), lowest = splat(floor);
                  const Vec origin = load(space.row_origin + lane);
                  each_out(sums, [&](int o, Vec sum) INLINE_LAMBDA {
                    const Index i = out + o, at = i * stride + lane;
                    const Vec y = larger(lowest, sum + bias);
                    Vec upstream = load(space.dy + at);
                    Vec grad_alpha_sum = load(space.grad_alpha_sum + i * kLanes) + upstream * y;
                    if constexpr (kWithError) {
                      const Vec difference = y - origin - load(space.x + at);
                      const Vec half_grad = load(space.grad_error + i * kLanes) * difference;
                      grad_alpha_sum += half_grad * difference;
                      upstream += 2 * half_grad;
                    }
                    store(space.grad_alpha_sum + i * kLanes, grad_alpha_sum);
                    store(space.dy + at, where_above(y, lowest, space.alpha[i] * upstream));
                  });
                });
    for (Index i = 0; i < places.count; ++i)
      in_.grad_alpha[groups_.pairs[places.first + i]] = sum_lanes(load(space.grad_alpha_sum + i * kLanes));
  }

  void write(Index chart, const float* sums) const {
    const Index dim = in_.dim, d = in_.chart_dim;
    grads_.dec_weight.visit(
        [&](auto* all) { store_transposed(sums, Block{all + chart * dim * d, d, dim, d}, stride_); });
    (grads_.dec_bias + chart * dim).write(dim, sums + d * stride_);
    if (in_.given_codes) return;
    grads_.enc_weight.visit([&](auto* all) {
      store_straight(sums + (d + 1) * stride_, Block{all + chart * d * dim, dim, d, dim}, stride_);
    });
    (grads_.enc_bias + chart * d).write(d, sums + enc_bias_offset());
  }

  void zero(Index chart, Index count) const {
    const Index dim = in_.dim, d = in_.chart_dim;
    (grads_.dec_weight + chart * dim * d).zero(count * dim * d);
    (grads_.dec_bias + chart * dim).zero(count * dim);
    if (in_.given_codes) return;
    (grads_.enc_weight + chart * d * dim).zero(count * d * dim);
    (grads_.enc_bias + chart * d).zero(count * d);
  }

  void row_gradient(const OutputBlocks& blocks, const OutputBlock& block) const {
    const Index dim = in_.dim, d = in_.chart_dim;
    float *total, *spare, *encoder;
    take_scratch({{total, block.size()}, {spare, blocks.spare_size(block)}, {encoder, d * kTile}});
    blocks.sum(block, total, spare, [&](const Group& group, Index next, float* sums) {
      for (Index c = 0; c < block.columns.count; c += kTile) {
        const Range columns{block.columns.first + c, min(kTile, block.columns.count - c)};
        for (Index k = 0; k < d; ++k)
          Prefetcher(weights_.enc_weight + ((next * d + k) * dim + columns.first), columns.count).fetch_all();
        weights_.enc_weight.visit([&](const auto* all) {
          load_straight(block_of(all, dim, {group.chart * d, d}, columns), encoder);
        });
        const Index first = group.places.first;
        product({grad_codes_.data() + first * d, d, 1, encoder, group.places.count, d, columns.count},
                from_zero,
                [rows = groups_.rows.data() + first, top = block.rows.first, stride = block.stride,
                 to = sums + c](Index out, Index lane, const auto& terms) INLINE_LAMBDA {
                  each_out(terms, [&](int o, Vec term) INLINE_LAMBDA {
                    add_to(to + (rows[out + o] - top) * stride + lane, term);
                  });
                });
      }
    });
    const RowWriter grad_x = grad_x_writer(in_);
    for (Index r = 0; r < block.rows.count; ++r) {
      add_error_gradient(in_, block.rows.first + r, block.columns, total + r * block.stride);
      grad_x.write(block.rows.first + r, block.columns, total + r * block.stride);
    }
  }

  const MixBackward& in_;
  const Team team_;
  const Charts<Array> weights_, grads_;
  const Groups groups_;
  const bool reads_x_;
  const Index n_encoded_;    // the outputs of a chart's encoder: d, or 0 with given codes
  const Buffer grad_codes_;  // [place][d]
  const Index stride_;       // an odd number of cache lines, so that a column's rows fall in different sets
  const Index step_;         // pairs in a batch, whose x and dy stay in L2
};

}  // namespace fastatlas
