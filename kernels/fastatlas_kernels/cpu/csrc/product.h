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
  static constexpr Index kStepsBetween = 16;

  INLINE void add(const float* from, Index count) {
    std::size_t end = end_;
    for (Index i = 0; i < count; i += kPiece) pieces_[end++ % kCapacity] = from + i;
    end_ = end;
  }
  // Eight lines at most, which stays under a core's ten line-fill buffers.
  INLINE void fetch_some() {
    UNROLL for (int twice = 0; twice < 2; ++twice) {
      if (next_ == end_) return;
      const float* piece = pieces_[next_++ % kCapacity];
      UNROLL for (int i = 0; i < kPiece; i += 16) __builtin_prefetch(piece + i, 0, 2);
    }
  }

 private:
  static constexpr int kPiece = 64;  // floats
  static constexpr std::size_t kCapacity = 1024;
  std::size_t next_ = 0, end_ = 0;
  const float* pieces_[kCapacity];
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

// One block of sums. It is a function of its own so that the compiler cannot hoist the constants of `finish`,
// or a caller's, into registers that the inner loop needs.
template <class Rule, int kOuts, int kVectors, class Start, class Finish>
__attribute__((noinline)) void product_block(const Operands& in, Index out, Index lane, Lookahead& ahead,
                                             const Start& start, const Finish& finish) {
  Vec sums[kVectors][kOuts];
  UNROLL for (int o = 0; o < kOuts; ++o) {
    const Vec first = start(out + o);
    UNROLL for (int v = 0; v < kVectors; ++v) sums[v][o] = first;
  }
  const Index out_stride = in.out_stride, depth_stride = in.depth_stride, panel_stride = in.panel_stride;
  const float* scalars = in.scalars + out * out_stride;
  const float* panel = in.panel + lane;
  const float* const end = panel + in.depth * panel_stride;
  do {
    ahead.fetch_some();
    const float* const stop = std::min(end, panel + Lookahead::kStepsBetween * panel_stride);
    do {
      Vec lanes[kVectors];
      UNROLL for (int v = 0; v < kVectors; ++v) lanes[v] = load(panel + v * kLanes);
      UNROLL for (int o = 0; o < kOuts; ++o) {
        const Vec scalar = Rule::read(scalars + o * out_stride);
        UNROLL for (int v = 0; v < kVectors; ++v) sums[v][o] = Rule::step(sums[v][o], scalar, lanes[v]);
      }
      scalars += depth_stride;
      panel += panel_stride;
    } while (panel != stop);
  } while (panel != end);
  const Finish* opaque = &finish;
  asm volatile("" : "+r"(opaque));
  const Finish local = *opaque;  // a copy, which its own stores cannot alias
  UNROLL for (int v = 0; v < kVectors; ++v) local(out, lane + v * kLanes, sums[v]);
}

// finish(out, lane, sums) gets an array: one vector, at `lane`, for each of a run of outputs from `out` on.
// The depth is at least 1.
template <class Rule = MultiplyAdd, class Start, class Finish>
INLINE void product(const Operands& in, Lookahead& ahead, const Start& start, const Finish& finish) {
  const Index whole = Rule::kWholeBlocks ? in.n_outs : in.n_outs - in.n_outs % Rule::kOuts;
  for (Index lane = 0; lane < in.n_lanes; lane += kBlockVectors * kLanes)
    with_constant<kBlockVectors>(ceil_div(in.n_lanes - lane, kLanes), [&](auto vectors) INLINE_LAMBDA {
      constexpr int kVectors = decltype(vectors)::value;
      for (Index out = 0; out < whole; out += Rule::kOuts)
        product_block<Rule, Rule::kOuts, kVectors>(in, out, lane, ahead, start, finish);
      if constexpr (!Rule::kWholeBlocks)
        if (whole < in.n_outs)
          with_constant<Rule::kOuts - 1>(in.n_outs - whole, [&](auto outs) INLINE_LAMBDA {
            product_block<Rule, decltype(outs)::value, kVectors>(in, whole, lane, ahead, start, finish);
          });
    });
}

// Calls f(i, sums[i]) for each of a block's outputs.
template <int kOuts, class F>
INLINE void each_out(const Vec (&sums)[kOuts], const F& f) {
  UNROLL for (int o = 0; o < kOuts; ++o) f(o, sums[o]);
}

// A `finish` that adds into a panel [out][kTile] or, on the first of several passes, overwrites it.
struct Accumulate {
  float* panel;
  bool first;
  template <int kOuts>
  INLINE void operator()(Index out, Index lane, const Vec (&sums)[kOuts]) const {
    float* to = panel + out * kTile + lane;
    UNROLL for (int o = 0; o < kOuts; ++o)
        store(to + o * kTile, first ? sums[o] : sums[o] + load(to + o * kTile));
  }
};

}  // namespace fastatlas
