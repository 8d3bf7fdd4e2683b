// The mix for too few rows to fill a vector, as in decoding, where reading the weights is the cost. A task
// takes some charts, and has a sum over them of its own. Backward encodes again, from weights that it reads
// anyway.
#pragma once

#include "affine.h"
#include "plan.h"

namespace fastatlas {

class FewRowsKernel {
 public:
  FewRowsKernel(const MixInputs& in, Index n_threads)
      : in_(in),
        plan_(in),
        team_(team_for(in, n_threads)),
        n_tasks_(min(min(in.n_charts, wanted_tasks()), max(8, in.n_weights))),
        stride_(round_up(in.dim, kLanes)) {}

  void forward(const MixForward& out) const {
    std::vector<float> x_hats(n_tasks_ * in_.n_rows * stride_), errors(n_tasks_ * in_.n_rows);
    each_chart([&](Index task, Index, const Workspace& space) {
      for (Index i = 0; i < space.n_pairs(); ++i) {
        const Index row = task * in_.n_rows + space.pairs[i] / in_.n_weights;
        const float weight = in_.alpha[space.pairs[i]];
        Vec squared{};
        for (Index c = 0; c < in_.dim; c += kLanes) {
          const Vec y = load(space.y[i] + c), miss = y - load(space.x[i] + c);
          add_to(&x_hats[row * stride_ + c], splat(weight) * y);
          squared += miss * miss;
        }
        errors[row] += weight * sum_lanes(squared);
      }
    });
    add_up(x_hats, stride_, in_.dim, out.x_hat);
    if (out.error) add_up(errors, 1, 1, out.error);
  }

  void backward(const MixBackward& out) const {
    std::vector<float> grad_xs(n_tasks_ * in_.n_rows * stride_);
    const Vec lowest = splat(activation_floor(in_));
    each_chart([&](Index task, Index chart, const Workspace& space) {
      const Index n = space.n_pairs();
      const Padded dy = space.y, grad_x = space.y;  // each is finished with before the next is written
      for (Index i = 0; i < n; ++i) {
        const Index row = space.pairs[i] / in_.n_weights;
        const Vec weight = splat(in_.alpha[space.pairs[i]]);
        Vec grad_alpha{};
        for (Index c = 0; c < in_.dim; c += kLanes) {
          const Vec y = load(space.y[i] + c);
          Vec upstream = load_first(out.grad_x_hat + row * in_.dim + c, in_.dim - c);
          grad_alpha += upstream * y;
          if (out.grad_error) {
            const Vec miss = y - load(space.x[i] + c), pull = splat(out.grad_error[row]) * miss;
            grad_alpha += pull * miss;
            upstream += pull + pull;
            add_to(&grad_xs[(task * in_.n_rows + row) * stride_ + c], -weight * (pull + pull));
          }
          store(dy[i] + c, where_above(y, lowest, weight * upstream));
        }
        out.grad_alpha[space.pairs[i]] = sum_lanes(grad_alpha);
      }
      space.decoder.write_gradients(chart, n, space.codes, dy, out.grad_dec_weight, out.grad_dec_bias);
      const Index n_codes = n * space.codes.stride();
      std::fill_n(space.grad_codes.data, n_codes, 0.0f);
      if (n > 0) space.decoder.add_input_gradient(chart, n, dy, space.grad_codes);
      for (Index at = 0; at < n_codes; at += kLanes)
        store(space.grad_codes.data + at,
              where_above(load(space.codes.data + at), Vec{}, load(space.grad_codes.data + at)));
      space.encoder.write_gradients(chart, n, space.x, space.grad_codes, out.grad_enc_weight,
                                    out.grad_enc_bias);
      if (!out.grad_x || n == 0) return;
      std::fill_n(grad_x.data, n * stride_, 0.0f);
      space.encoder.add_input_gradient(chart, n, space.grad_codes, grad_x);
      for (Index i = 0; i < n; ++i) {
        float* total = &grad_xs[(task * in_.n_rows + space.pairs[i] / in_.n_weights) * stride_];
        for (Index c = 0; c < in_.dim; c += kLanes) add_to(total + c, load(grad_x[i] + c));
      }
    });
    if (out.grad_x) add_up(grad_xs, stride_, in_.dim, out.grad_x);
  }

 private:
  struct Workspace {
    Affine encoder, decoder;
    Padded x, codes, y, grad_codes;  // a row for each pair
    std::vector<Index> pairs;        // the positions in alpha of the weights on the chart
    Index n_pairs() const { return pairs.size(); }
  };

  // Calls f(task, chart, space) with the chart's codes and outputs in `space`.
  template <class F>
  void each_chart(const F& f) const {
    team_.run(n_tasks_, [&](Index task) {
      [[maybe_unused]] const FlushSubnormals flush;
      const Index dim = in_.dim, chart_dim = in_.chart_dim;
      const Index most = in_.n_rows * (plan_.routed ? in_.n_weights : 1);
      float *x, *codes, *y, *grad_codes, *block;
      take_scratch({{x, most * stride_},
                    {y, most * stride_},
                    {codes, most * round_up(chart_dim, kLanes)},
                    {grad_codes, most * round_up(chart_dim, kLanes)},
                    {block, max(Affine::scratch_size(dim), Affine::scratch_size(chart_dim))}});
      Workspace space{{in_.enc_weight, in_.enc_bias, chart_dim, dim, in_.bfloat16 != 0, block},
                      {in_.dec_weight, in_.dec_bias, dim, chart_dim, in_.bfloat16 != 0, block},
                      {x, dim},
                      {codes, chart_dim},
                      {y, dim},
                      {grad_codes, chart_dim},
                      {}};
      for (Index chart = in_.n_charts * task / n_tasks_; chart < in_.n_charts * (task + 1) / n_tasks_;
           ++chart) {
        gather(chart, space);
        if (space.n_pairs() > 0) {
          space.encoder.apply(chart, space.n_pairs(), space.x, 0, space.codes);
          space.decoder.apply(chart, space.n_pairs(), space.codes, activation_floor(in_), space.y);
        }
        f(task, chart, space);
      }
    });
  }

  void gather(Index chart, Workspace& space) const {
    const Index group = plan_.routed ? chart : 0;
    space.pairs.clear();
    for (Index index = plan_.first_tile(group); index < plan_.first_tile(group + 1); ++index) {
      const Tile& tile = plan_.tile(index);
      for (Index r = 0; r < tile.rows.count; ++r) {
        for (Index c = 0; c < in_.dim; c += kLanes)
          store(space.x[space.n_pairs()] + c, load_first(in_.x + tile.rows[r] * in_.dim + c, in_.dim - c));
        space.pairs.push_back(tile.alpha_rows[r] * plan_.group_charts + chart - group);
      }
    }
  }

  // to [N, width] = the sum of parts [task][N][stride].
  void add_up(const std::vector<float>& parts, Index stride, Index width, float* to) const {
    std::fill_n(to, in_.n_rows * width, 0.0f);
    for (Index task = 0; task < n_tasks_; ++task)
      for (Index row = 0; row < in_.n_rows; ++row)
        for (Index c = 0; c < width; ++c)
          to[row * width + c] += parts[(task * in_.n_rows + row) * stride + c];
  }

  const MixInputs& in_;
  const Plan plan_;
  const Team team_;
  const Index n_tasks_;  // few enough that adding up their sums costs less than the charts do
  const Index stride_;
};

}  // namespace fastatlas
