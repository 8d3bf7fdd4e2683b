// Top-k features. The gate's kernel chooses them, and everything after it touches the chosen pairs alone:
//
//   y = sum_j v_j Wd_j      dv_j = dy . Wd_j where v_j > 0      dx = sum_j dv_j We_j
//   dWd_j = sum over rows of v_j dy      dWe_j = sum over rows of dv_j x      dbe_j = sum over rows of dv_j
#pragma once

#include "gate_forward.h"
#include "groups.h"

namespace fastatlas {

// A weighted sum of some rows of a matrix that is `dim` wide.
template <class Item>
struct Terms {
  const Item* matrix;
  Index dim;
  const Index* rows;
  const float* factors;
  Index count;

  // Calls take(column, sum, n_columns) for each vector of their sum.
  template <class Take>
  INLINE void sum(const Take& take) const {
    constexpr int kWide = 8;  // vectors: enough independent sums to hide a multiply-add's latency
    Index column = 0;
    for (; column + kWide * kLanes <= dim; column += kWide * kLanes) block<kWide>(column, kLanes, take);
    for (; column < dim; column += kLanes) block<1>(column, dim - column, take);
  }

  // `to` is padded to whole vectors.
  void add_into(float* to) const {
    sum([=](Index column, Vec part, Index) INLINE_LAMBDA { add_to(to + column, part); });
  }

 private:
  template <int kVectors, class Take>
  INLINE void block(Index column, Index n_columns, const Take& take) const {
    Vec sums[kVectors] = {};
    for (Index i = 0; i < count; ++i) {
      const Item* from = matrix + rows[i] * dim + column;
      UNROLL for (int v = 0; v < kVectors; ++v) sums[v] +=
          factors[i] * load_first(from + v * kLanes, n_columns);
    }
    UNROLL for (int v = 0; v < kVectors; ++v) take(column + v * kLanes, sums[v], n_columns);
  }
};

inline Team team_for_pairs(const GateInputs& in, Index n_threads) {
  return Team(n_threads, 4.0 * in.n_rows * in.top_k * in.dim);
}

// to[row] = sum_j factors[row][j] weight[chosen[row][j]], over the features whose values are not zero.
inline void combine_features(const GateInputs& in, void* weight, const float* factors, Range rows,
                             float* to) {
  Array{weight, in.weight_type}.visit([&](auto* matrix) {
    for (Index row = rows.first; row < rows.end(); ++row) {
      const Index at = row * in.top_k;
      Index used = in.top_k;
      while (used > 0 && in.alpha[at + used - 1] == 0) --used;  // the values are sorted, largest first
      Terms<std::remove_pointer_t<decltype(matrix)>>{matrix, in.dim, in.charts + at, factors + at, used}.sum(
          [out = to + row * in.dim](Index column, Vec sum, Index count)
              INLINE_LAMBDA { store_first(out + column, sum, count); });
    }
  });
}

inline void features_forward(const FeaturesForward& in, Index n_threads) {
  GateForwardKernel(in, n_threads, GateForwardKernel::Activation::kRelu).run();
  // A separate pass, since the encoders streaming through the first would evict the decoders from the cache.
  team_for_pairs(in, n_threads).split(in.n_rows, [&](Index first, Index end) {
    combine_features(in, in.dec_weight, in.alpha, {first, end - first}, in.y);
  });
}

class FeaturesBackwardKernel {
 public:
  FeaturesBackwardKernel(const FeaturesBackward& in, Index n_threads)
      : in_(in),
        team_(team_for_pairs(in, n_threads)),
        groups_(in, in.n_charts, in.top_k, in.charts),
        grad_values_(in.n_rows * in.top_k) {}

  void run() const {
    team_.split(in_.n_charts, [&](Index first, Index end) {
      groups_.each_unused(first, end, [&](Index feature, Index count) {
        (typed(in_.grad_enc_weight) + feature * in_.dim).zero(count * in_.dim);
        (typed(in_.grad_dec_weight) + feature * in_.dim).zero(count * in_.dim);
        (typed(in_.grad_enc_bias) + feature).zero(count);
      });
    });
    team_.run(groups_.used.size(), [&](Index index) { run_feature(groups_.used[index]); });
    if (in_.grad_x)
      team_.split(in_.n_rows, [&](Index first, Index end) {
        combine_features(in_, in_.weight, grad_values_.data(), {first, end - first}, in_.grad_x);
      });
  }

 private:
  static constexpr Index kRows = 8;  // at a time: their dy stay in L1 between the dots and the sum

  Array typed(void* data) const { return {data, in_.weight_type}; }

  void run_feature(const Group& group) const {
    const Index dim = in_.dim, stride = round_up(dim, kLanes), at = group.chart * dim;
    const bool staged = group.places.count > kTile;
    float *spare, *part, *total;  // the last two are dWd and then dWe
    take_scratch({{spare, stride}, {part, 2 * stride}, {total, 2 * stride}});
    std::fill_n(part, 2 * stride, 0.0f);
    if (staged) std::fill_n(total, 2 * stride, 0.0f);
    const float* decoder = (typed(in_.dec_weight) + at).floats(dim, spare);
    double bias = 0;
    for (Index done = 0; done < group.places.count; done += kRows) {
      Index rows[kRows], count = 0;
      float values[kRows], grads[kRows];
      for (Index i = done; i < min(done + kRows, group.places.count); ++i) {
        const Index row = groups_.rows[group.places.first + i], pair = groups_.pairs[group.places.first + i];
        if (in_.alpha[pair] == 0) continue;
        const float grad =
            dot(in_.grad_y + row * dim, decoder, dim) + (in_.grad_values ? in_.grad_values[pair] : 0);
        grad_values_.data()[pair] = grad;
        bias += grad;
        grads[count] = grad;
        values[count] = in_.alpha[pair];
        rows[count++] = row;
      }
      Terms<float>{in_.grad_y, dim, rows, values, count}.add_into(part);
      Terms<float>{static_cast<float*>(in_.x), dim, rows, grads, count}.add_into(part + stride);
      if (staged && ((done + kRows) % kTile == 0 || done + kRows >= group.places.count))
        flush_partial(part, total, 2 * stride);
    }
    const float* sums = staged ? total : part;
    const float narrow_bias = bias;
    (typed(in_.grad_dec_weight) + at).write(dim, sums);
    (typed(in_.grad_enc_weight) + at).write(dim, sums + stride);
    (typed(in_.grad_enc_bias) + group.chart).write(1, &narrow_bias);
  }

  const FeaturesBackward& in_;
  const Team team_;
  const Groups groups_;
  const Buffer grad_values_;  // dv [N, k], where the value is not zero
};

}  // namespace fastatlas
