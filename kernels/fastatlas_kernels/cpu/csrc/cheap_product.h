// The product of a block of rows with all the charts' weights, in 16 bits. There are two kinds, and both
// have:
//
//   round_strip(charts, weights, roundings)   takes a strip of charts, given all the weights
//   round_row(i, x)                           takes the block's i-th row
//   multiply(n_rows, team)                    multiplies the block's first rows with all the charts
//   products(i)                               the i-th row's results, in units of that row's step
//   kRelativeLoss                             what storing a result may lose, as a share of it
#pragma once

#include <vector>

#include "arguments.h"
#include "product.h"
#include "rounding.h"
#include "threads.h"

namespace fastatlas {

constexpr Index kStrip = kBlockVectors * kLanes;  // the charts in one block of `product`

// Calls the Python function `multiply` of ScreenInputs. module.cpp defines it.
void call_python(void* function, Index argument);

// torch multiplies these, since it knows each processor's bfloat16 units.
class BFloat16Product {
 public:
  static constexpr float kRelativeLoss = 0x1.01p-8f;  // half of a bfloat16's last place, and a margin

  explicit BFloat16Product(const GateForward& in) : in_(in) {}

  template <class Item>
  void round_strip(Range charts, const Item* weights, Rounding* roundings) {
    for (Index chart = charts.first; chart < charts.end(); ++chart) {
      BFloat16* to = static_cast<BFloat16*>(in_.screen.weights) + chart * in_.dim;
      *roundings++ = round_to_bfloat16(weights + chart * in_.dim, in_.dim, to);
    }
  }

  Rounding round_row(Index i, const float* x) {
    return round_to_bfloat16(x, in_.dim, static_cast<BFloat16*>(in_.screen.rows) + i * in_.dim);
  }

  void multiply(Index n_rows, const Team&) { call_python(in_.screen.multiply, n_rows); }

  const BFloat16* products(Index i) const {
    return static_cast<BFloat16*>(in_.screen.products) + i * in_.n_charts;
  }

 private:
  const GateForward& in_;
};

// The rule of `product` for words that each hold two 16-bit integers. Its sums are 32-bit integers.
template <bool kVnni>
struct Int16MultiplyAdd : MultiplyAdd {
  static INLINE Vec read(const float* word) {
    int bits;
    std::memcpy(&bits, word, sizeof bits);
    return Vec(Bits{} + bits);
  }

  // Assembly, since VNNI must not be enabled for the whole build, and GCC would spill the sums on AVX2.
  static INLINE Vec step(Vec sum, Vec a, Vec b, int /*out*/) {
#if defined(__AVX2__)
    Vec products;
    if constexpr (kVnni)
      asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    else
      asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+v"(sum), "=&v"(products) : "v"(a), "v"(b));
    return sum;
#elif defined(__x86_64__)
    return Vec(Bits(sum) + Bits(_mm_madd_epi16(__m128i(a), __m128i(b))));
#else
    const auto low = [](Vec words) { return Bits(Words(words) << 16) >> 16; };
    return Vec(Bits(sum) + low(a) * low(b) + (Bits(a) >> 16) * (Bits(b) >> 16));
#endif
  }
};

class Int16Product {
 public:
  static constexpr float kRelativeLoss = 0;  // the results are float32, whose rounding is in the rows' losses

  explicit Int16Product(const GateForward& in)
      : in_(in),
        depth_(int16_words(in.dim)),
        width_(round_up(in.n_charts, kStrip)),
        row_stride_(width_ + 16),  // so that the rows of a block fall into different sets of the cache
        strips_(width_ * depth_),
        rows_(in.screen.n_rows * depth_),
        products_(in.screen.n_rows * row_stride_),
        steps_(width_) {}

  template <class Item>
  void round_strip(Range charts, const Item* weights, Rounding* roundings) {
    float* words;
    take_scratch({{words, kStrip * depth_}});
    for (Index i = 0; i < charts.count; ++i) {
      roundings[i] = round_to_int16(weights + (charts.first + i) * in_.dim, in_.dim, words + i * depth_);
      steps_[charts.first + i] = roundings[i].step;
    }
    load_transposed(Block{words, depth_, charts.count, depth_}, strip(charts.first), kStrip);
  }

  Rounding round_row(Index i, const float* x) {
    return round_to_int16(x, in_.dim, rows_.data() + i * depth_);
  }

  // A task keeps its rows in L2, and takes one strip after another through L1.
  void multiply(Index n_rows, const Team& team) {
    constexpr Index kChartsInTask = 256;
    const Index step = even_step(n_rows, fit_in_l2(depth_, 2), MultiplyAdd::kOuts);
    const Index n_parts = ceil_div(in_.n_charts, kChartsInTask);
    team.run(ceil_div(n_rows, step) * n_parts, [&](Index task) {
      const Range rows = nth_range(task / n_parts, step, n_rows);
      const Range charts = nth_range(task % n_parts, kChartsInTask, in_.n_charts);
      constexpr bool kMayUseVnni = kLanes == 16;
      if (in_.screen.has_vnni) return multiply_part<Int16MultiplyAdd<kMayUseVnni>>(rows, charts);
      multiply_part<Int16MultiplyAdd<false>>(rows, charts);
    });
  }

  float* products(Index i) const { return products_.data() + i * row_stride_; }

 private:
  float* strip(Index first_chart) const { return strips_.data() + first_chart * depth_; }

  template <class Rule>
  void multiply_part(Range rows, Range charts) {
    for (Index chart = charts.first; chart < charts.end(); chart += kStrip) {
      float* to = products(rows.first) + chart;
      const float* steps = &steps_[chart];
      const auto write = [=, stride = row_stride_](Index out, Index lane, const auto& sums) INLINE_LAMBDA {
        each_out(sums, [&](int o, Vec sum) INLINE_LAMBDA {
          store(to + (out + o) * stride + lane, __builtin_convertvector(Bits(sum), Vec) * load(steps + lane));
        });
      };
      const Operands operands{/*scalars=*/rows_.data() + rows.first * depth_,
                              /*out_stride=*/depth_,
                              /*depth_stride=*/1,
                              /*panel=*/strip(chart),
                              /*n_outs=*/rows.count,
                              /*depth=*/depth_,
                              /*n_lanes=*/min(kStrip, charts.end() - chart),
                              /*panel_stride=*/kStrip};
      product<Rule>(operands, from_zero, write);
    }
  }

  const GateForward& in_;
  const Index depth_, width_, row_stride_;
  const Buffer strips_;       // [strip][depth][kStrip]
  const Buffer rows_;         // [row][depth]
  const Buffer products_;     // [row][row_stride]
  std::vector<float> steps_;  // each chart's
};

}  // namespace fastatlas
