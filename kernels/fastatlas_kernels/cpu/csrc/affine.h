// One chart's encoder or decoder as matrix-vector products, for a few rows. Lanes run along the weights,
// which are read once, a block at a time, in float32 or bfloat16.
#pragma once

#include "vector.h"

namespace fastatlas {

// Rows of floats, each padded with zeros to whole vectors.
struct Padded {
  float* data;
  Index width;
  Index stride() const { return round_up(width, kLanes); }
  float* operator[](Index row) const { return data + row * stride(); }
};

class Affine {
 public:
  // The floats of scratch that an Affine needs.
  static Index scratch_size(Index depth) { return (block_outs(depth) + 1) * depth + kLanes; }

  // The weights are [m, n_outs, depth], and the biases [m, n_outs].
  Affine(const float* weight, const float* bias, Index n_outs, Index depth, bool bfloat16, float* scratch)
      : weight_(weight),
        bias_(bias),
        n_outs_(n_outs),
        depth_(depth),
        bfloat16_(bfloat16),
        scratch_(scratch) {}

  // outs = max(floor, W ins + b), for `n_rows` rows.
  void apply(Index chart, Index n_rows, Padded ins, float floor, Padded outs) const {
    each_block(chart, [&](Index first, Index count, Index at) {
      const float* bias = read(bias_, at, count);
      for (Index r = 0; r < n_rows; ++r)
        for (Index o = 0; o < count; o += kLanes) store(outs[r] + first + o, load_first(bias + o, count - o));
      const float* weight = read(weight_, at * depth_, count * depth_);
      for (Index r = 0; r < n_rows; ++r)
        for (Index o = 0; o < count; o += kLanes) {
          float* to = outs[r] + first + o;
          const Vec sums = count - o >= kLanes ? dots(weight + o * depth_, kLanes, ins[r])
                                               : dots(weight + o * depth_, count - o, ins[r]);
          store(to, larger(splat(floor), load(to) + sums));
        }
    });
  }

  // grad_ins += W^T grad_outs.
  void add_input_gradient(Index chart, Index n_rows, Padded grad_outs, Padded grad_ins) const {
    each_block(chart, [&](Index first, Index count, Index at) {
      const float* weight = read(weight_, at * depth_, count * depth_);
      for (Index r = 0; r < n_rows; ++r)
        for (Index i = 0; i < depth_; i += kLanes) {
          const float* grad = grad_outs[r] + first;
          const auto term = [&](Index o) INLINE_LAMBDA {
            return splat(grad[o]) * load_first(weight + o * depth_ + i, depth_ - i);
          };
          Vec sums[4] = {};  // four, so that no addition waits for the last
          Index o = 0;
          for (; o + 4 <= count; o += 4) UNROLL for (int j = 0; j < 4; ++j) sums[j] += term(o + j);
          for (; o < count; ++o) sums[0] += term(o);
          add_to(grad_ins[r] + i, (sums[0] + sums[1]) + (sums[2] + sums[3]));
        }
    });
  }

  // dW = grad_outs^T ins and db = the sum of grad_outs, which are zero with no rows.
  void write_gradients(Index chart, Index n_rows, Padded ins, Padded grad_outs, float* grad_weight,
                       float* grad_bias) const {
    float* const sums = scratch_;
    const Index depth = depth_;
    each_block(chart, [&](Index first, Index count, Index at) {
      // A row of dW that ends within a vector spills into the next one, before that is written.
      const auto products = [&](Index rows) INLINE_LAMBDA {
        for (Index o = 0; o < count; ++o)
          for (Index i = 0; i < depth; i += kLanes) {
            Vec sum{};
            for (Index r = 0; r < rows; ++r) sum += splat(grad_outs[r][first + o]) * load(ins[r] + i);
            store(sums + o * depth + i, sum);
          }
      };
      n_rows == 1 ? products(1) : products(n_rows);
      write(sums, grad_weight, at * depth, count * depth);
      for (Index o = 0; o < count; o += kLanes) {
        Vec sum{};
        for (Index r = 0; r < n_rows; ++r) sum += load(grad_outs[r] + first + o);
        store(sums + o, sum);
      }
      write(sums, grad_bias, at, count);
    });
  }

 private:
  static Index block_outs(Index depth) { return round_up(ceil_div(2048, depth), kLanes); }  // for L1

  template <class F>
  INLINE void each_block(Index chart, const F& f) const {
    const Index step = block_outs(depth_);
    for (Index first = 0; first < n_outs_; first += step)
      f(first, min(step, n_outs_ - first), chart * n_outs_ + first);
  }

  // Lane o is the product of the weights' o-th row with `in`.
  INLINE Vec dots(const float* weight, Index count, const float* in) const {
    Vec parts[kLanes] = {};
    const Index depth = depth_, whole = depth - depth % kLanes;
    for (Index i = 0; i < whole; i += kLanes)
      UNROLL for (int o = 0; o < kLanes; ++o) if (o < count) parts[o] +=
          load(weight + o * depth + i) * load(in + i);
    if (whole < depth)
      UNROLL for (int o = 0; o < kLanes; ++o) if (o < count) parts[o] +=
          load_first(weight + o * depth + whole, depth - whole) * load(in + whole);
    return sum_each(parts);
  }

  // A bfloat16 is the upper half of a float.
  const float* read(const float* array, Index at, Index count) const {
    if (!bfloat16_) return array + at;
    const auto* __restrict from = reinterpret_cast<const std::uint16_t*>(array) + at;
    float* __restrict to = scratch_;
    for (Index i = 0; i < count; ++i) to[i] = __builtin_bit_cast(float, std::uint32_t{from[i]} << 16);
    return scratch_;
  }

  void write(const float* __restrict from, float* array, Index at, Index count) const {
    if (!bfloat16_) return void(std::copy_n(from, count, array + at));
    auto* __restrict to = reinterpret_cast<std::uint16_t*>(array) + at;
    for (Index i = 0; i < count; ++i) {
      const auto bits = __builtin_bit_cast(std::uint32_t, from[i]);
      const std::uint32_t nearest_even = bits + 0x7fff + (bits >> 16 & 1);
      to[i] = (from[i] == from[i] ? nearest_even : 0x7fc00000) >> 16;
    }
  }

  const float *weight_, *bias_;
  Index n_outs_, depth_;
  bool bfloat16_;
  float* scratch_;
};

}  // namespace fastatlas
