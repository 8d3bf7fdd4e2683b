// The sums over rows that make a dense decoder's gradients: dWd += dy codes^T and dbd += dy.
//
// dy comes with its lanes over rows, but a sum over rows needs them elsewhere. There are two layouts.
//
//                 a vector holds               the codes are            dWd is
//   wide codes    several codes of one row     [row][d]                 [column][d]
//   narrow codes  four rows of several codes   [row / 4][d][row % 4]    [column / 4][d][column % 4]
//
// The second fills the lanes at any d, but each block must then add up its four rows' partial sums.
#pragma once

#include "tiles.h"

namespace fastatlas {

class DecoderSums {
 public:
  DecoderSums(Index dim, Index chart_dim)
      : dim_(dim),
        chart_dim_(chart_dim),
        wide_(chart_dim >= 2 * kLanes && 5 * round_up(chart_dim, kLanes) <= 6 * chart_dim),
        lanes_(round_up(wide_ ? chart_dim : 4 * chart_dim, kLanes)),
        four_columns_(wide_ ? 4 * lanes_ : lanes_),
        bias_offset_(ceil_div(dim, 4) * four_columns_) {}

  // The floats in one chart's arranged codes, and in its sums. Those end with a vector of dbd's parts for
  // each four columns. Padding in dy and in the codes may hold anything: it reaches only sums that `write`
  // leaves out.
  Index codes_size() const { return kTile / 4 * four_columns_; }
  Index sums_size() const { return bias_offset_ + ceil_div(dim_, 4) * kLanes; }

  // Lays out a chart's `codes` [d][64] for `add`, times each row's `weight` unless that is null.
  void arrange(const float* codes, const float* weight, Index n_rows, float* to) const {
    if (wide_) {
      store_transposed(codes, Block{to, lanes_, n_rows, chart_dim_});
      for (Index row = 0; row < n_rows; ++row) {
        float* own = to + row * lanes_;
        std::fill(own + chart_dim_, own + lanes_, 0.0f);
        if (weight)
          for (Index k = 0; k < lanes_; k += kLanes) store(own + k, load(own + k) * weight[row]);
      }
      return;
    }
    for (Index k = 0; k < chart_dim_; ++k)
      for (Index row = 0; row < n_rows; row += 4) {
        Quad quad = *reinterpret_cast<const Quad*>(codes + k * kTile + row);
        if (weight) quad *= *reinterpret_cast<const Quad*>(weight + row);
        *reinterpret_cast<Quad*>(to + row / 4 * lanes_ + 4 * k) = quad;
      }
  }

  // Adds the terms of `dy` [columns][64], whose first column is a multiple of 4. `weight` is as in `arrange`.
  void add(const float* dy, const float* arranged, const float* weight, Range columns, Index n_rows,
           float* sums) const {
    float* weight_sums = sums + columns.first / 4 * four_columns_;
    if (wide_)
      product({dy, kTile, 1, arranged, columns.count, n_rows, lanes_, lanes_}, from_zero,
              Accumulate{weight_sums, false, lanes_});
    else
      product<QuadMultiplyAdd>(
          {dy, kTile, 4, arranged, columns.count, ceil_div(n_rows, 4), lanes_, lanes_}, from_zero,
          [weight_sums, stride = lanes_](Index out, Index lane, const Vec(&parts)[4])
              INLINE_LAMBDA { add_to(weight_sums + (out >> 2) * stride + lane, sum_quads(parts)); });

    for (Index column = 0; column < columns.count; column += 4) {
      Vec parts[4] = {};
      for (Index lane = 0; lane < n_rows; lane += kLanes) UNROLL for (int j = 0; j < 4; ++j) {
          const Vec term = load(dy + (column + j) * kTile + lane);
          parts[j] += weight ? load(weight + lane) * term : term;
        }
      add_to(sums + bias_offset_ + (columns.first + column) / 4 * kLanes, sum_quads(parts));
    }
  }

  // One chart's sums, in the parameters' own layout.
  void write(const float* __restrict sums, float* __restrict dec_weight, float* __restrict dec_bias) const {
    const Index column_stride = wide_ ? lanes_ : 1, code_stride = wide_ ? 1 : 4;
    for (Index column = 0; column < dim_; ++column) {
      const float* weight = sums + column / 4 * four_columns_ + column % 4 * column_stride;
      for (Index k = 0; k < chart_dim_; ++k) dec_weight[column * chart_dim_ + k] = weight[k * code_stride];
      const float* parts = sums + bias_offset_ + column / 4 * kLanes + column % 4;
      float bias = 0;
      UNROLL for (int part = 0; part < kLanes; part += 4) bias += parts[part];
      dec_bias[column] = bias;
    }
  }

 private:
  // The scalars are four rows of one column of dy, and the four partial sums meet in `finish`.
  struct QuadMultiplyAdd : MultiplyAdd {
    static constexpr int kOuts = 4;
    static constexpr bool kWholeBlocks = true;
    static INLINE Vec read(const float* scalar) { return splat_quad(scalar); }
  };

  const Index dim_, chart_dim_;
  const bool wide_;  // the codes fill two vectors or more, and padding adds at most a fifth
  const Index lanes_, four_columns_, bias_offset_;
};

}  // namespace fastatlas
