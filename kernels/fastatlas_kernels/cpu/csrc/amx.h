// Products of bfloat16 matrices on Intel's AMX units, with sums in float32:
//
//   sums[row][out] = sum over k of left[row][k] * weights[out][k]
//
// AMX has eight registers of 16 rows by 64 bytes. Four hold a block of 32 x 32 sums, two hold a step of
// `left`, and two a step of the weights. The instructions are written in assembly, because GCC's intrinsics
// don't tell the compiler that they read memory.
#pragma once

// setup.py defines WITHOUT_AMX if the assembler refuses the instructions.
#if defined(__AVX512F__) && defined(__linux__) && (__GNUC__ >= 11 || __clang_major__ >= 12) && \
    !defined(WITHOUT_AMX)
#define FASTATLAS_AMX

#include <cpuid.h>
#include <sys/syscall.h>

#include "threads.h"
#include "tiles.h"

namespace fastatlas::amx {

constexpr Index kSide = 32;  // the rows and the outs of a block, and the depth of a step
constexpr Index kHalf = 16;  // the rows or the outs of one register

// Whether the processor has the units, and Linux lets this process use them. Call it before anything below.
inline bool enable() {
  constexpr unsigned kHasAmxBFloat16 = 1 << 22;
  constexpr long kRequestPermission = 0x1023, kAmxRegisters = 18;
  unsigned eax, ebx, ecx, edx;
  if (!__get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) || !(edx & kHasAmxBFloat16)) return false;
  return syscall(SYS_arch_prctl, kRequestPermission, kAmxRegisters) == 0;
}

// Gives this thread's registers their shape while it lives. It then puts back the shape that it found, on
// which torch's own matmul may count.
class Registers {
 public:
  Registers() {
    asm volatile("sttilecfg %0" : "=m"(found_));
    Shape shape{};
    shape.palette = 1;
    std::fill_n(shape.row_bytes, 8, 64);
    std::fill_n(shape.n_rows, 8, 16);
    asm volatile("ldtilecfg %0" : : "m"(shape));
  }
  ~Registers() { asm volatile("ldtilecfg %0" : : "m"(found_)); }

 private:
  struct alignas(64) Shape {
    std::uint8_t palette, reserved[15];
    std::uint16_t row_bytes[16];
    std::uint8_t n_rows[16];
  } found_;
};

// 32 floats: a step of one row, or one row's sums.
struct Step {
  Vec first, second;
};

// The first min(count, kSide) floats, and then zeros.
INLINE Step load_step(const float* from, Index count) {
  return {load_first(from, count), load_first(from + kHalf, max(0, count - kHalf))};
}

// Stores the first min(count, kSide) floats, rounded to bfloat16.
INLINE void store_rounded(BFloat16* to, Step step, Index count = kSide) {
  __m512i rounded;
  asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(rounded) : "v"(step.first), "v"(step.second));
  _mm512_mask_storeu_epi16(to, count >= kSide ? ~0u : (1u << count) - 1, rounded);
}

// The left matrix as the units read it: [block of 32 rows][step][row][k % 32], in a thread's scratch memory.
struct PackedRows {
  Index depth;
  float* memory = nullptr;  // for `take_scratch` to set

  explicit PackedRows(Index items) : depth(round_up(items, kSide)) {}
  Index floats(Index n_rows) const { return round_up(n_rows, kSide) * depth / 2; }

  // Where the step of a row begins that starts at depth k.
  BFloat16* at(Index row, Index k) const {
    const Index in_block = row & (kSide - 1);
    return reinterpret_cast<BFloat16*>(memory) + (row - in_block) * depth + (k + in_block) * kSide;
  }

  // Rounds `count` floats into a row, from the step at `first` on. Zeros fill the last step.
  INLINE void write(Index row, Index first, const float* from, Index count) const {
    BFloat16* to = at(row, first);
    Index i = 0;
    for (; i + kSide <= count; i += kSide) store_rounded(to + i * kSide, load_step(from + i, kSide));
    if (i < count) store_rounded(to + i * kSide, load_step(from + i, count - i));
  }
};

// The weights [out][depth] as the units read them: [16 outs][k / 2][out][k % 2]. A "strip" is 32 outs.
class PackedWeights {
 public:
  PackedWeights(Index n_outs, Index items)
      : depth_(round_up(items, kSide)), memory_(round_up(n_outs, kSide) * depth_ / 2) {}

  float* at(Index first_out) const { return memory_.data() + first_out * depth_ / 2; }

  // Calls fill(block) to get a strip's weights, with a block [32][depth] that holds zeros.
  template <class Fill>
  void pack(Index first_out, const Fill& fill) const {
    const Index n_pairs = depth_ / 2;
    float* pairs;
    take_scratch({{pairs, kSide * n_pairs}});
    std::memset(pairs, 0, kSide * n_pairs * sizeof(float));
    fill(Block{reinterpret_cast<BFloat16*>(pairs), depth_, kSide, depth_});
    // Two neighbouring bfloat16 move together, so this is a transposition of floats.
    for (Index out = 0; out < kSide; out += kHalf)
      load_transposed(Block<const float>{pairs + out * n_pairs, n_pairs, kHalf, n_pairs}, at(first_out + out),
                      kHalf);
  }

 private:
  const Index depth_;
  const Buffer memory_;
};

// `kStreams` hints that the data is read once, and should push nothing else out of L1.
template <int kTo, bool kStreams>
INLINE void load_register(const void* from) {
  constexpr Index kRowBytes = 64;
  if constexpr (kStreams)
    asm volatile("tileloaddt1 (%0,%1,1), %%tmm%c2" : : "r"(from), "r"(kRowBytes), "i"(kTo) : "memory");
  else
    asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(from), "r"(kRowBytes), "i"(kTo) : "memory");
}

template <int kFrom>
INLINE void store_register(float* to) {
  constexpr Index kRowBytes = kSide * sizeof(float);
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" : : "r"(to), "r"(kRowBytes), "i"(kFrom) : "memory");
}

template <int kSums, int kLeft, int kWeights>
INLINE void multiply_add() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSums), "i"(kLeft), "i"(kWeights));
}

// One block of sums [32][32]: the rows of `left` from `first_row` on, with the outs from `first_out` on.
// The vector units are idle meanwhile, so this calls `other_work` in each step, and writes the sums last.
template <class Work>
INLINE void multiply_block(const PackedRows& left, Index first_row, const PackedWeights& weights,
                           Index first_out, float* sums, const Work& other_work) {
  const Index depth = left.depth;
  const BFloat16* rows = left.at(first_row, 0);
  const float *first_outs = weights.at(first_out), *last_outs = weights.at(first_out + kHalf);
  asm volatile("tilezero %tmm0; tilezero %tmm1; tilezero %tmm2; tilezero %tmm3");
  for (Index k = 0; k < depth; k += kSide) {
    load_register<4, true>(rows + k * kSide);
    load_register<6, false>(first_outs + k * kHalf / 2);
    multiply_add<0, 4, 6>();
    load_register<7, false>(last_outs + k * kHalf / 2);
    multiply_add<1, 4, 7>();
    load_register<5, true>(rows + (k + kHalf) * kSide);
    multiply_add<2, 5, 6>();
    multiply_add<3, 5, 7>();
    other_work();
  }
  store_register<0>(sums);
  store_register<1>(sums + kHalf);
  store_register<2>(sums + kHalf * kSide);
  store_register<3>(sums + kHalf * kSide + kHalf);
}

// Calls finish(row, sums) with each row's sums for the strip at `first_out`.
// A block's rows are finished a few at a time, while the next block is multiplied.
template <class Finish>
INLINE void multiply(const PackedRows& left, Index n_rows, const PackedWeights& weights, Index first_out,
                     const Finish& finish) {
  alignas(64) float sums[kSide * kSide];
  Index row = 0;
  const auto finish_until = [&](Index end) INLINE_LAMBDA {
    for (; row < end; ++row) finish(row, load_step(sums + (row & (kSide - 1)) * kSide, kSide));
  };
  const Index rows_in_a_step = ceil_div(kSide, left.depth / kSide);
  for (Index first_row = 0; first_row < n_rows; first_row += kSide)
    multiply_block(left, first_row, weights, first_out, sums,
                   [&]() INLINE_LAMBDA { finish_until(min(first_row, row + rows_in_a_step)); });
  finish_until(n_rows);
}

}  // namespace fastatlas::amx

#else

namespace fastatlas::amx {
inline bool enable() { return false; }
}  // namespace fastatlas::amx

#endif
