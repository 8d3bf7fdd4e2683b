// The register-blocked micro-kernel under the matrix products of many rows:
//
//   sum[out][lane] = start(out) + sum over k of scalars[out][k] * panel[k][lane]
//
// The scalars are broadcast, so they are read in place whatever their strides. `finish` receives the sums
// while they are still in registers, which is where each ReLU, weighting and error term happens.
//
// A "lane" is one float of a SIMD vector. A "panel" is a packed array whose last dimension runs over lanes.
#pragma once

#include "vector.h"

namespace fastatlas {

constexpr Index kTile = 64;        // the lanes of a panel: rows of x, or columns
constexpr Index kLineFloats = 16;  // in a cache line

struct Operands {
  const float* scalars;
  Index out_stride, depth_stride;
  const float* panel;  // [depth][panel_stride]
  Index n_outs, depth, n_lanes;
  Index panel_stride = kTile;
  // Those of the next product, to prefetch, or null. Only an unrolled depth does so: see `prefetch_next`.
  const float *next_scalars = nullptr, *next_panel = nullptr;
};

struct MultiplyAdd {
  static constexpr int kOuts = 6;
  static constexpr bool kWholeBlocks = false;  // true: n_outs may be rounded up to a multiple of kOuts
  static INLINE Vec read(const float* scalar) { return splat(*scalar); }
  static INLINE Vec step(Vec sum, Vec scalar, Vec panel, int /*out*/) { return sum + scalar * panel; }
};

inline constexpr auto from_zero = [](Index) INLINE_LAMBDA { return Vec{}; };

// Calls f with std::integral_constant<int, min(n, kMost)>.
template <int kMost, class F>
INLINE void with_constant(Index n, const F& f) {
  if constexpr (kMost > 1)
    if (n < kMost) return with_constant<kMost - 1>(n, f);
  f(std::integral_constant<int, kMost>{});
}

// A shallow product is over before the hardware prefetcher has found its operands. So each block fetches its
// own part of the next product's scalars, and as much of its panel. Below a depth of 8 they are a few lines.
template <int kOuts, int kDepth>
INLINE void prefetch_next(const Operands& in, Index out) {
  if (kDepth < 8 || !in.next_scalars) return;
  UNROLL for (int i = 0; i < kOuts * kDepth; i += kLineFloats) {
    __builtin_prefetch(in.next_scalars + out * kDepth + i);
    __builtin_prefetch(in.next_panel + out * kDepth + i);
  }
}

// Blocks of sums, for outputs `out` to `end_out`. This is a function of its own so that the compiler cannot
// hoist the constants of `finish`, or a caller's, into registers that the inner loop needs.
template <class Rule, int kOuts, int kVectors, int kDepth, class Start, class Finish>
__attribute__((noinline)) void product_blocks(const Operands& in, Index out, Index end_out, Index lane,
                                              const Start& start, const Finish& finish) {
  const Index out_stride = kDepth ? kDepth : in.out_stride, depth_stride = kDepth ? 1 : in.depth_stride;
  const Index panel_stride = kDepth ? kTile : in.panel_stride;
  for (; out < end_out; out += kOuts) {
    if (lane == 0) prefetch_next<kOuts, kDepth>(in, out);
    Vec sums[kVectors][kOuts];
    UNROLL for (int o = 0; o < kOuts; ++o) {
      const Vec first = start(out + o);
      UNROLL for (int v = 0; v < kVectors; ++v) sums[v][o] = first;
    }
    const float* scalars = in.scalars + out * out_stride;
    const float* panel = in.panel + lane;
    const auto step = [&]() INLINE_LAMBDA {
      Vec lanes[kVectors];
      UNROLL for (int v = 0; v < kVectors; ++v) lanes[v] = load(panel + v * kLanes);
      UNROLL for (int o = 0; o < kOuts; ++o) {
        const Vec scalar = Rule::read(scalars + o * out_stride);
        UNROLL for (int v = 0; v < kVectors; ++v) sums[v][o] = Rule::step(sums[v][o], scalar, lanes[v], o);
      }
      scalars += depth_stride;
      panel += panel_stride;
    };
    if constexpr (kDepth > 0) {
      UNROLL for (int k = 0; k < kDepth; ++k) step();
    } else {
      const float* const end = panel + in.depth * panel_stride;
      do step();
      while (panel != end);
    }
    const Finish* opaque = &finish;
    asm volatile("" : "+r"(opaque));
    const Finish local = *opaque;  // a copy, which its own stores cannot alias
    UNROLL for (int v = 0; v < kVectors; ++v) local(out, lane + v * kLanes, sums[v]);
  }
}

// finish(out, lane, sums) gets an array: one vector, at `lane`, for each of a run of outputs from `out` on.
// The depth is at least 1. At each of kDepths the loop over it is unrolled, which needs contiguous scalars
// [out][depth] and a panel_stride of kTile.
template <class Rule = MultiplyAdd, int... kDepths, class Start, class Finish>
INLINE void product(const Operands& in, const Start& start, const Finish& finish) {
  constexpr int kOuts = Rule::kOuts;
  const Index whole = Rule::kWholeBlocks ? in.n_outs : in.n_outs - in.n_outs % kOuts;
  for (Index lane = 0; lane < in.n_lanes; lane += kBlockVectors * kLanes)
    with_constant<kBlockVectors>(ceil_div(in.n_lanes - lane, kLanes), [&](auto vectors) INLINE_LAMBDA {
      constexpr int kVectors = decltype(vectors)::value;
      auto blocks = product_blocks<Rule, kOuts, kVectors, 0, Start, Finish>;
      if constexpr (kVectors == kBlockVectors)
        ((blocks =
              in.depth == kDepths ? product_blocks<Rule, kOuts, kVectors, kDepths, Start, Finish> : blocks),
         ...);
      blocks(in, 0, whole, lane, start, finish);
      if constexpr (!Rule::kWholeBlocks)
        if (whole < in.n_outs)
          with_constant<kOuts - 1>(in.n_outs - whole, [&](auto outs) INLINE_LAMBDA {
            product_blocks<Rule, decltype(outs)::value, kVectors, 0>(in, whole, in.n_outs, lane, start,
                                                                     finish);
          });
    });
}

// Calls f(i, sums[i]) for each of a block's outputs.
template <int kOuts, class F>
INLINE void each_out(const Vec (&sums)[kOuts], const F& f) {
  UNROLL for (int o = 0; o < kOuts; ++o) f(o, sums[o]);
}

// A `finish` that adds into a panel [out][stride] or, on the first of several passes, overwrites it.
struct Accumulate {
  float* panel;
  bool first;
  Index stride = kTile;
  template <int kOuts>
  INLINE void operator()(Index out, Index lane, const Vec (&sums)[kOuts]) const {
    float* to = panel + out * stride + lane;
    UNROLL for (int o = 0; o < kOuts; ++o)
        store(to + o * stride, first ? sums[o] : sums[o] + load(to + o * stride));
  }
};

}  // namespace fastatlas
