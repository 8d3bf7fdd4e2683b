// The charts as the kernels for many dense rows take them: in float32, with the origins folded into the
// biases. Folding costs as much as one more row.
//
// A tile is up to 64 rows. The tiled kernel keeps its codes as [tile][chart][d][64].
#pragma once

#include "dots.h"
#include "mix.h"

namespace fastatlas {

// Columns of D that the decoders handle at a time: a multiple of a block's 6 outputs and of the lanes,
// with a panel (12 KiB) that leaves the smallest L1 room for a chart's codes and weights.
constexpr Index kDecoderColumns = 48;

// The given arrays as float32: the arrays themselves where possible, and otherwise copies.
class FloatCharts : public Charts<float*> {
 public:
  FloatCharts(const MixInputs& in, const Charts<void*>& given, bool own_biases)
      : in_(in), given_(arrays_of(given, in.weight_type)) {
    const bool narrow = in.weight_type != Type::kFloat32;
    const auto choose = [&](int i, void* array, Index size, bool own) {
      return own ? (copies_[i] = Buffer(in.n_charts * size)).data() : static_cast<float*>(array);
    };
    const bool encodes = !in.given_codes;
    enc_weight = choose(0, given.enc_weight, in.chart_dim * in.dim, encodes && narrow);
    enc_bias = choose(1, given.enc_bias, in.chart_dim, encodes && (narrow || own_biases));
    dec_weight = choose(2, given.dec_weight, in.dim * in.chart_dim, narrow);
    dec_bias = choose(3, given.dec_bias, in.dim, narrow || own_biases);
  }

 protected:
  // One chart's encoder or decoder.
  struct Affine {
    Array given_weight, given_bias;
    float *weight, *bias;
    const float* origin;  // or null
    Index n_outs, depth;
  };

  template <class F>
  void each_affine(const Team& team, const F& f) const {
    if (!in_.row_origin && in_.weight_type == Type::kFloat32) return;
    const Index dim = in_.dim, d = in_.chart_dim;
    team.split(in_.n_charts, [&](Index first, Index end) {
      for (Index i = first; i < end; ++i) {
        if (!in_.given_codes)
          f(Affine{given_.enc_weight + i * d * dim, given_.enc_bias + i * d, enc_weight + i * d * dim,
                   enc_bias + i * d, in_.row_origin ? in_.row_origin + i * dim : nullptr, d, dim});
        f(Affine{given_.dec_weight + i * d * dim, given_.dec_bias + i * dim, dec_weight + i * d * dim,
                 dec_bias + i * dim, in_.code_origin ? in_.code_origin + i * d : nullptr, dim, d});
      }
    });
  }

 private:
  const MixInputs& in_;
  const Charts<Array> given_;
  Buffer copies_[4];
};

struct FoldedWeights : FloatCharts {
  FoldedWeights(const MixInputs& in, const Team& team) : FloatCharts(in, in.weights, in.row_origin) {
    each_affine(team, [](const Affine& map) {
      const float* weight = map.given_weight.floats(map.n_outs * map.depth, map.weight);
      map.given_bias.read(map.n_outs, map.bias);
      if (!map.origin) return;
      float* offsets;
      take_scratch({{offsets, map.n_outs}});
      dots({{map.origin, 0, 1, map.depth}, offsets, 0, 1}, Block{weight, map.depth, map.n_outs, map.depth});
      add_scaled(map.bias, -1, offsets, map.n_outs);
    });
  }
};

// Where a kernel puts the gradients of the folded weights.
struct FoldedGradients : FloatCharts {
  explicit FoldedGradients(const MixBackward& in) : FloatCharts(in, in.grads, false) {}

  // Turns them into the gradients of the weights as given.
  void unfold(const Team& team) const {
    each_affine(team, [](const Affine& map) {
      if (map.origin)
        for (Index o = 0; o < map.n_outs; ++o)
          for (Index i = 0; i < map.depth; ++i) {
            float* __restrict weight = map.weight + o * map.depth;
            weight[i] -= map.bias[o] * map.origin[i];
          }
      if (map.given_weight.type == Type::kFloat32) return;
      map.given_weight.write(map.n_outs * map.depth, map.weight);
      map.given_bias.write(map.n_outs, map.bias);
    });
  }
};

// Hands `finish` one chart's pre-activations, Wd codes + bd, for some columns and a tile's rows.
template <class Finish>
INLINE void decode(const MixInputs& in, const FoldedWeights& weights, Index chart, Range columns,
                   const float* codes, Index n_rows, const Finish& finish) {
  const Index at = chart * in.dim + columns.first;
  const float* bias = weights.dec_bias + at;
  const Index chart_dim = in.chart_dim;
  const float* weight = weights.dec_weight + at * chart_dim;
  Operands operands{weight, chart_dim, 1, codes, columns.count, chart_dim, n_rows};
  if (chart + 1 < in.n_charts) {  // the next chart comes next, from L2 or further away
    operands.next_scalars = weight + in.dim * chart_dim;
    operands.next_panel = codes + chart_dim * kTile;
    for (Index i = 0; i < columns.count; i += kLineFloats) __builtin_prefetch(bias + in.dim + i);
  }
  product<MultiplyAdd, 1, 2, 3, 4, 8, 16>(
      operands, [bias](Index out) INLINE_LAMBDA { return splat(bias[out]); }, finish);
}

}  // namespace fastatlas
