// One vector type over AVX-512, AVX2 and the baseline (SSE2 or NEON). Compiler flags choose among them.
#pragma once

#include <algorithm>
#include <cstring>
#include <type_traits>
#include <utility>

#if defined(__x86_64__)
#pragma GCC diagnostic push  // GCC 12 warns about its own header, thousands of times
#pragma GCC diagnostic ignored "-Wuninitialized"
#if !defined(__clang__)
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif

#include "arguments.h"

#define INLINE inline __attribute__((always_inline))
#define INLINE_LAMBDA __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 64")

namespace fastatlas {

// A block of 6 x kBlockVectors accumulators, with its operands, fills the register file.
#if defined(__AVX512F__)
constexpr int kLanes = 16, kBlockVectors = 4;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kBlockVectors = 2;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kBlockVectors = 4;
#else
constexpr int kLanes = 4, kBlockVectors = 2;
#endif

using Vec = float __attribute__((vector_size(4 * kLanes)));
// Typedefs, since Clang ignores the alignment of a `using` alias.
typedef float Unaligned __attribute__((vector_size(4 * kLanes), aligned(4)));
typedef float Quad __attribute__((vector_size(16), aligned(4)));
static_assert(alignof(Unaligned) == 4 && alignof(Quad) == 4);
using Bits = int __attribute__((vector_size(4 * kLanes)));
using LaneSequence = std::make_integer_sequence<int, kLanes>;

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }
constexpr Index min(Index a, Index b) { return a < b ? a : b; }
constexpr Index max(Index a, Index b) { return a > b ? a : b; }

INLINE Vec load(const float* from) { return *reinterpret_cast<const Unaligned*>(from); }
INLINE void store(float* to, Vec value) { *reinterpret_cast<Unaligned*>(to) = value; }
INLINE void add_to(float* to, Vec value) { store(to, load(to) + value); }
INLINE Vec splat(float value) { return value - Vec{}; }

// The *_first functions touch min(count, kLanes) floats, and read the other lanes as zero.
// splat_quad repeats four floats. larger and smaller return b when either operand is NaN.
// where_above is `value` unless a <= b, and zero there. The add_where_* functions add such a value to a sum.
#if defined(__AVX512F__)
INLINE __mmask16 first_lanes(Index count) { return count >= kLanes ? 0xffff : (1u << count) - 1; }
INLINE Vec load_first(const float* from, Index count) {
  return _mm512_maskz_loadu_ps(first_lanes(count), from);
}
INLINE void store_first(float* to, Vec value, Index count) {
  _mm512_mask_storeu_ps(to, first_lanes(count), value);
}
INLINE Vec splat_quad(const float* from) { return _mm512_broadcast_f32x4(_mm_loadu_ps(from)); }
INLINE Vec larger(Vec a, Vec b) { return _mm512_max_ps(a, b); }
INLINE Vec smaller(Vec a, Vec b) { return _mm512_min_ps(a, b); }
template <int kPredicate>
INLINE Vec add_if(Vec sum, Vec a, Vec b, Vec value) {
  return _mm512_mask_add_ps(sum, _mm512_cmp_ps_mask(a, b, kPredicate), sum, value);
}
INLINE Vec where_above(Vec a, Vec b, Vec value) {
  return _mm512_maskz_mov_ps(_mm512_cmp_ps_mask(a, b, _CMP_NLE_UQ), value);
}
INLINE Vec add_where_above(Vec sum, Vec a, Vec b, Vec value) { return add_if<_CMP_NLE_UQ>(sum, a, b, value); }
INLINE Vec add_where_not_below(Vec sum, Vec a, Vec b, Vec value) {
  return add_if<_CMP_NLT_UQ>(sum, a, b, value);
}
#else
INLINE Vec load_first(const float* from, Index count) {
  if (count >= kLanes) return load(from);
#if defined(__AVX2__)
  return _mm256_maskload_ps(from, __m256i(Bits{0, 1, 2, 3, 4, 5, 6, 7} < int(count)));
#else
  Vec value{};
  UNROLL for (int lane = 0; lane < kLanes - 1; ++lane) if (lane < count) value[lane] = from[lane];
  return value;
#endif
}
// AVX2 has a masked store too, but AMD processors take some twenty cycles over it.
INLINE void store_first(float* to, Vec value, Index count) {
  if (count >= kLanes) return store(to, value);
  UNROLL for (int lane = 0; lane < kLanes - 1; ++lane) if (lane < count) to[lane] = value[lane];
}
#if defined(__AVX2__)
INLINE Vec splat_quad(const float* from) {
  return _mm256_broadcast_ps(reinterpret_cast<const __m128*>(from));
}
INLINE Vec larger(Vec a, Vec b) { return _mm256_max_ps(a, b); }
INLINE Vec smaller(Vec a, Vec b) { return _mm256_min_ps(a, b); }
#else
INLINE Vec splat_quad(const float* from) { return load(from); }
INLINE Vec larger(Vec a, Vec b) { return a > b ? a : b; }
INLINE Vec smaller(Vec a, Vec b) { return a < b ? a : b; }
#endif
INLINE Vec where_above(Vec a, Vec b, Vec value) { return Vec(Bits(value) & ~(a <= b)); }
INLINE Vec add_where_above(Vec sum, Vec a, Vec b, Vec value) { return sum + where_above(a, b, value); }
INLINE Vec add_where_not_below(Vec sum, Vec a, Vec b, Vec value) { return sum + Vec(Bits(value) & ~(a < b)); }
#endif

// Calls f(i, count) for each vector of `size` floats. A whole vector's count is a constant.
template <class F>
INLINE void each_vector(Index size, const F& f) {
  Index i = 0;
  for (; i + kLanes <= size; i += kLanes) f(i, kLanes);
  if (i < size) f(i, size - i);
}

// Keeps the compiler from loading a value again for each of its uses.
INLINE Vec in_register(Vec value) {
#if defined(__x86_64__)
  asm("" : "+v"(value));
#endif
  return value;
}

template <int... kFrom>
INLINE Vec shuffle(Vec a, Vec b) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, kFrom...);
#else
  return __builtin_shuffle(a, b, Bits{kFrom...});
#endif
}

// Transposes each 2 x 2 matrix of kRun-lane runs that a and b form.
template <int kRun, int... kLane>
INLINE void exchange(Vec& a, Vec& b, std::integer_sequence<int, kLane...>) {
  const Vec first = shuffle<(kLane & kRun ? kLanes + kLane - kRun : kLane)...>(a, b);
  b = shuffle<(kLane & kRun ? kLanes + kLane : kLane + kRun)...>(a, b);
  a = first;
}

template <int kRun = kLanes / 2>
INLINE void transpose(Vec (&square)[kLanes]) {
  UNROLL for (int i = 0; i < kLanes; ++i) if (!(i & kRun))
      exchange<kRun>(square[i], square[i + kRun], LaneSequence{});
  if constexpr (kRun > 1) transpose<kRun / 2>(square);
}

// Lane 4q + i of the result is the sum of lanes 4q to 4q + 3 of parts[i].
INLINE Vec sum_quads(const Vec (&parts)[4]) {
  Vec a = parts[0], b = parts[1], c = parts[2], d = parts[3];
  exchange<2>(a, c, LaneSequence{});
  exchange<2>(b, d, LaneSequence{});
  a += c;
  b += d;
  exchange<1>(a, b, LaneSequence{});
  return a + b;
}

// Lane i of the result is the sum of the lanes of parts[i].
template <int kRun = kLanes / 2>
INLINE Vec sum_each(Vec (&parts)[kLanes]) {
  UNROLL for (int i = 0; i < kRun; ++i) {
    exchange<kRun>(parts[i], parts[i + kRun], LaneSequence{});
    parts[i] += parts[i + kRun];
  }
  if constexpr (kRun > 1) return sum_each<kRun / 2>(parts);
  return parts[0];
}

// A bit for each lane in which a <= b fails, or in which a < b fails. Both fail for NaN.
#if defined(__AVX512F__)
INLINE unsigned lanes_above(Vec a, Vec b) { return _mm512_cmp_ps_mask(a, b, _CMP_NLE_UQ); }
INLINE unsigned lanes_not_below(Vec a, Vec b) { return _mm512_cmp_ps_mask(a, b, _CMP_NLT_UQ); }
#elif defined(__AVX2__)
INLINE unsigned lanes_above(Vec a, Vec b) { return _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_NLE_UQ)); }
INLINE unsigned lanes_not_below(Vec a, Vec b) { return _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_NLT_UQ)); }
#else
INLINE unsigned lanes_of(Bits holds) {
  holds &= Bits{1, 2, 4, 8};
  return holds[0] | holds[1] | holds[2] | holds[3];
}
INLINE unsigned lanes_above(Vec a, Vec b) { return lanes_of(~(a <= b)); }
INLINE unsigned lanes_not_below(Vec a, Vec b) { return lanes_of(~(a < b)); }
#endif

template <int kRun = kLanes / 2>
INLINE float sum_lanes(Vec value) {
  Vec other = value;
  exchange<kRun>(value, other, LaneSequence{});
  if constexpr (kRun > 1) return sum_lanes<kRun / 2>(value + other);
  return value[0] + other[0];
}

}  // namespace fastatlas
