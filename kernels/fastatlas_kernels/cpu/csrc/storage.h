// Arrays of float32, float16 or bfloat16, read and written as vectors of float32.
#pragma once

#include "vector.h"

namespace fastatlas {

struct Float16 {
  std::uint16_t bits;
};
struct BFloat16 {
  std::uint16_t bits;
};
using Words = std::uint32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = std::uint16_t __attribute__((vector_size(2 * kLanes)));

INLINE Shorts load_shorts(const void* from, Index count) {
#if defined(__AVX512BW__)
  return Shorts(_mm256_maskz_loadu_epi16(first_lanes(count), from));
#else
  Shorts value{};
  count >= kLanes ? std::memcpy(&value, from, sizeof value) : std::memcpy(&value, from, 2 * count);
  return value;
#endif
}

INLINE void store_shorts(void* to, Shorts value, Index count) {
#if defined(__AVX512BW__)
  _mm256_mask_storeu_epi16(to, first_lanes(count), __m256i(value));
#else
  count >= kLanes ? std::memcpy(to, &value, sizeof value) : std::memcpy(to, &value, 2 * count);
#endif
}

INLINE Words widen(Shorts value) {
#if defined(__AVX512F__)
  return Words(_mm512_cvtepu16_epi32(__m256i(value)));
#elif defined(__AVX2__)
  return Words(_mm256_cvtepu16_epi32(__m128i(value)));
#else
  return __builtin_convertvector(value, Words);
#endif
}

// A bfloat16 is the upper half of a float.
INLINE Vec load_first(const BFloat16* from, Index count) {
  return Vec(widen(load_shorts(from, count)) << 16);
}

INLINE void store_first(BFloat16* to, Vec value, Index count) {
  const Words bits = Words(value), nearest_even = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  store_shorts(to, __builtin_convertvector(value == value ? nearest_even : Words{} + 0x7fc0, Shorts), count);
}

// Without hardware for it, a float16 moves its exponent's bias from 15 to 127. Subnormal ones go by way of
// a sum, which never meets a subnormal float.
INLINE Vec load_first(const Float16* from, Index count) {
  const Shorts half = load_shorts(from, count);
#if defined(__AVX512F__)
  return _mm512_cvtph_ps(__m256i(half));
#elif defined(__F16C__)
  return _mm256_cvtph_ps(__m128i(half));
#else
  const Words bits = widen(half), exponent = bits & 0x7c00, normal = ((bits & 0x7fff) << 13) + (112 << 23);
  const Words subnormal = Words(Vec(normal + (1 << 23)) - 0x1p-14f);
  const Words size = exponent == 0 ? subnormal : exponent == 0x7c00 ? normal + (112 << 23) : normal;
  return Vec(size | (bits & 0x8000) << 16);
#endif
}

INLINE void store_first(Float16* to, Vec value, Index count) {
#if defined(__AVX512F__)
  const Shorts half = Shorts(_mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__F16C__)
  const Shorts half = Shorts(_mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
#else
  const Words size = Words(value) & 0x7fffffff;
  const Words normal = (size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  const Words subnormal = Words(Vec(size) + 0.5f) - Words(splat(0.5f));
  const Words huge = size > 0x7f800000 ? Words{} + 0x7e00 : Words{} + 0x7c00;
  const Words bits = size < (113 << 23) ? subnormal : size < (143 << 23) ? normal : huge;
  const Shorts half = __builtin_convertvector(bits | (Words(value) >> 16 & 0x8000), Shorts);
#endif
  store_shorts(to, half, count);
}

struct Array {
  void* data;
  Type type;

  Index item_bytes() const { return type == Type::kFloat32 ? 4 : 2; }
  Array operator+(Index items) const { return {static_cast<char*>(data) + items * item_bytes(), type}; }

  // Calls f with a pointer of the right type.
  template <class F>
  INLINE void visit(const F& f) const {
    if (type == Type::kFloat32) return f(static_cast<float*>(data));
    if (type == Type::kFloat16) return f(static_cast<Float16*>(data));
    f(static_cast<BFloat16*>(data));
  }

  void read(Index count, float* to) const {
    visit([&](const auto* from) {
      for (Index i = 0; i < count; i += kLanes)
        store_first(to + i, load_first(from + i, count - i), count - i);
    });
  }

  void write(Index count, const float* from) const {
    visit([&](auto* to) {
      for (Index i = 0; i < count; i += kLanes)
        store_first(to + i, load_first(from + i, count - i), count - i);
    });
  }

  void zero(Index count) const { std::memset(data, 0, count * item_bytes()); }

  // The first `count` items as floats: in place if they are float32, or else converted into `spare`.
  const float* floats(Index count, float* spare) const {
    if (type == Type::kFloat32) return static_cast<float*>(data);
    read(count, spare);
    return spare;
  }
};

// Prefetches memory that will soon be read, a few cache lines in each turn of a busy loop. Prefetching all of
// it at once would stall the loop, just as the reads themselves would.
class Prefetcher {
 public:
  Prefetcher() = default;
  Prefetcher(Array first, Index count)
      : next_(static_cast<char*>(first.data)), end_(next_ + count * first.item_bytes()) {}

  // Some rows of a matrix that is `width` wide.
  Prefetcher(Array matrix, Index width, const Index* rows, Index n_rows)
      : matrix_(static_cast<char*>(matrix.data)),
        row_bytes_(width * matrix.item_bytes()),
        rows_(rows),
        rows_end_(rows + n_rows) {}

  INLINE void fetch(Index n_lines) {
    if (next_ >= end_) {
      if (rows_ == rows_end_) return;
      next_ = matrix_ + *rows_++ * row_bytes_;
      end_ = next_ + row_bytes_;
    }
    for (; n_lines > 0; --n_lines, next_ += 64) __builtin_prefetch(next_, 0, 2);
  }
  INLINE void fetch_all() { fetch(ceil_div(end_ - next_, 64)); }

 private:
  const char *next_ = nullptr, *end_ = nullptr, *matrix_ = nullptr;
  Index row_bytes_ = 0;
  const Index *rows_ = nullptr, *rows_end_ = nullptr;
};

}  // namespace fastatlas
