// The one register-blocked micro-kernel under every matrix product here:
//
//   sum[out][lane] = start(out) + sum over k of scalars[out][k] * panel[k][lane]
//
// The scalars are broadcast, so they are read in place whatever their strides. `finish` receives the sums
// while they are still in registers, which is where each ReLU, weighting and error term happens.
#pragma once

#include "vector.h"

namespace fastatlas {

constexpr Index kTile = 64;  // the lanes of a panel: rows of x, or columns

// Cache lines that a later product will read. Products fetch them a few at a time, behind their arithmetic:
// the hardware does not foresee strided weights, and one burst of prefetches stalls as long as the misses.
class Lookahead {
 public:
  void add(const float* from, Index count) {
    for (Index i = 0; i < count; i += 16) lines_[end_++ % kCapacity] = from + i;
  }
  INLINE void fetch_some() {
    for (const Index stop = min(end_, next_ + kBurst); next_ < stop; ++next_)
      __builtin_prefetch(lines_[next_ % kCapacity], 0, 2);
  }
  static constexpr Index kStepsBetween = 16;

 private:
  static constexpr std::size_t kCapacity = 1024;
  static constexpr Index kBurst = 8;  // stays under the core's ten line-fill buffers
  const float* lines_[kCapacity];
  Index next_ = 0, end_ = 0;
};

struct Operands {
  const float* scalars;
  Index out_stride, depth_stride;
  const float* panel;  // [depth][panel_stride]
  Index n_outs, depth, n_lanes;
  Index panel_stride = kTile;
};

struct MultiplyAdd {
  static constexpr int kOuts = 6;
  static constexpr bool kWholeBlocks = false;  // true: n_outs may be rounded up to a multiple of kOuts
  static INLINE Vec read(const float* scalar) { return splat(*scalar); }
  static INLINE Vec step(Vec sum, Vec scalar, Vec panel) { return sum + scalar * panel; }
};

inline constexpr auto from_zero = [](Index) INLINE_LAMBDA { return Vec{}; };

// Calls f with std::integral_constant<int, min(n, kMost)>.
template <int kMost, class F>
INLINE void with_constant(Index n, const F& f) {
  if constexpr (kMost > 1)
    if (n < kMost) return with_constant<kMost - 1>(n, f);
  f(std::integral_constant<int, kMost>{});
}

template <class Rule, int kOuts, int kVectors, class Start, class Finish>
__attribute__((noinline)) void product_blocks(const Operands& operands, Index out, Index out_end, Index lane,
                                              Lookahead& ahead, const Start& start, const Finish finish) {
  const Operands in = operands;
  for (; out < out_end; out += kOuts) {
    Vec sums[kVectors][kOuts];
    UNROLL for (int o = 0; o < kOuts; ++o) {
      const Vec first = start(out + o);
      UNROLL for (int v = 0; v < kVectors; ++v) sums[v][o] = first;
    }
    const float* scalars = in.scalars + out * in.out_stride;
    const float* panel = in.panel + lane;
    Index left = in.depth;
    do {
      ahead.fetch_some();
      Index steps = min(left, Lookahead::kStepsBetween);
      left -= steps;
      do {
        Vec lanes[kVectors];
        UNROLL for (int v = 0; v < kVectors; ++v) lanes[v] = load(panel + v * kLanes);
        UNROLL for (int o = 0; o < kOuts; ++o) {
          const Vec scalar = Rule::read(scalars + o * in.out_stride);
          UNROLL for (int v = 0; v < kVectors; ++v) sums[v][o] = Rule::step(sums[v][o], scalar, lanes[v]);
        }
        scalars += in.depth_stride;
        panel += in.panel_stride;
      } while (--steps);
    } while (left);
    UNROLL for (int v = 0; v < kVectors; ++v) finish(out, lane + v * kLanes, sums[v]);
  }
}

// finish(out, lane, sums) gets an array: one vector, at `lane`, for each of a run of outputs from `out` on.
// The depth is at least 1.
template <class Rule = MultiplyAdd, class Start, class Finish>
INLINE void product(const Operands& in, Lookahead& ahead, const Start& start, const Finish& finish) {
  const Index whole = Rule::kWholeBlocks ? in.n_outs : in.n_outs - in.n_outs % Rule::kOuts;
  for (Index lane = 0; lane < in.n_lanes; lane += kBlockVectors * kLanes)
    with_constant<kBlockVectors>(ceil_div(in.n_lanes - lane, kLanes), [&](auto vectors) INLINE_LAMBDA {
      constexpr int kVectors = decltype(vectors)::value;
      if (whole) product_blocks<Rule, Rule::kOuts, kVectors>(in, 0, whole, lane, ahead, start, finish);
      if constexpr (!Rule::kWholeBlocks)
        if (whole < in.n_outs)
          with_constant<Rule::kOuts - 1>(in.n_outs - whole, [&](auto outs) INLINE_LAMBDA {
            product_blocks<Rule, decltype(outs)::value, kVectors>(in, whole, in.n_outs, lane, ahead, start, finish);
          });
    });
}

// Calls f(out + i, sums[i]) for each of a block's outputs.
template <int kOuts, class F>
INLINE void each_out(Index out, const Vec (&sums)[kOuts], const F& f) {
  UNROLL for (int o = 0; o < kOuts; ++o) f(out + o, sums[o]);
}

// A `finish` that adds into a panel [out][kTile] or, on the first of several passes, overwrites it.
struct Accumulate {
  float* panel;
  bool first;
  template <int kOuts>
  INLINE void operator()(Index out, Index lane, const Vec (&sums)[kOuts]) const {
    float* to = panel + out * kTile + lane;
    UNROLL for (int o = 0; o < kOuts; ++o) store(to + o * kTile, first ? sums[o] : sums[o] + load(to + o * kTile));
  }
};

}  // namespace fastatlas
