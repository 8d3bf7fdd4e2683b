// Runs independent tasks on torch's OpenMP threads, and gives each thread working memory.
#pragma once

#include <unistd.h>

#include <atomic>
#include <memory>
#include <new>

#include "vector.h"

namespace fastatlas {

// GOMP_parallel of the runtime that torch loaded. The GNU, LLVM and Intel runtimes all export it.
inline void (*openmp_parallel)(void (*)(void*), void*, unsigned, unsigned) = nullptr;

// How many tasks a job should have. It follows the machine and not the thread count, so that sums are
// added in the same order, and give the same bits, whatever torch.set_num_threads says.
inline Index wanted_tasks() {
  static const Index wanted = 4 * max(2, sysconf(_SC_NPROCESSORS_CONF));
  return wanted;
}

// The bytes of one core's second-level cache, by which the kernels size their blocks.
inline Index l2_bytes() {
#if defined(_SC_LEVEL2_CACHE_SIZE)
  static const Index reported = sysconf(_SC_LEVEL2_CACHE_SIZE);
  if (reported > 0) return std::clamp<Index>(reported, 256 << 10, 4 << 20);
#endif
  return 1 << 20;
}

// How many of something that takes `floats` fit in one of `parts` equal parts of that cache. At least 1.
inline Index fit_in_l2(Index floats, Index parts) { return max(1, l2_bytes() / (4 * floats * parts)); }

// A sharp gate makes subnormal weights, and an x86 multiplies those a hundred times slower.
enum class Subnormals { kFlush, kKeep };

class FloatingPointMode {
 public:
#if defined(__x86_64__)
  explicit FloatingPointMode(Subnormals subnormals) {
    if (subnormals == Subnormals::kFlush) _mm_setcsr(saved_ | _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON);
  }
  ~FloatingPointMode() { _mm_setcsr(saved_); }

 private:
  const unsigned saved_ = _mm_getcsr();
#else
  explicit FloatingPointMode(Subnormals) {}
#endif
};

// Uninitialised floats, aligned to a cache line.
class Buffer {
 public:
  explicit Buffer(Index size = 0) : size_(size), storage_(size ? new float[size + 16] : nullptr) {}
  Index size() const { return size_; }
  float* data() const {
    return reinterpret_cast<float*>((reinterpret_cast<std::uintptr_t>(storage_.get()) + 63) &
                                    ~std::uintptr_t{63});
  }

 private:
  Index size_;
  std::unique_ptr<float[]> storage_;
};

// Points each of `parts` at its share of this thread's memory, which outlives the call so that the next
// one takes no page faults. A task calls this once.
struct Part {
  float*& pointer;
  Index size;
};
inline void take_scratch(std::initializer_list<Part> parts) {
  thread_local Buffer memory;
  Index total = 0;
  for (const Part& part : parts) total += round_up(part.size, 16);
  if (memory.size() < total) memory = Buffer(total);
  float* next = memory.data();
  for (const Part& part : parts) part.pointer = std::exchange(next, next + round_up(part.size, 16));
}

// The threads that run one kernel. Small jobs stay on the calling thread.
class Team {
 public:
  constexpr Team(Index n_threads, double multiply_adds, Subnormals subnormals = Subnormals::kFlush)
      : n_threads_(multiply_adds < kWorthWaking ? 1 : n_threads), subnormals_(subnormals) {}

  // Calls task(0) to task(n_tasks - 1), each on whichever thread is free.
  template <class Task>
  void run(Index n_tasks, const Task& task) const {
    std::atomic<Index> next{0};
    std::atomic<bool> out_of_memory{false};
    auto work = [&] {
      [[maybe_unused]] const FloatingPointMode mode(subnormals_);
      try {
        for (Index i; (i = next.fetch_add(1, std::memory_order_relaxed)) < n_tasks;) task(i);
      } catch (const std::bad_alloc&) {
        out_of_memory = true;
      }
    };
    // The team is always whole: libgomp would end the spare threads, and start them again for torch.
    if (openmp_parallel && n_threads_ > 1 && n_tasks > 1)
      openmp_parallel([](void* f) { (*static_cast<decltype(work)*>(f))(); }, &work, n_threads_, 0);
    else
      work();
    if (out_of_memory) throw std::bad_alloc();
  }

  // Calls task(first, end) on consecutive ranges that cover [0, size).
  template <class Task>
  void split(Index size, const Task& task) const {
    const Index n_tasks = min(size, wanted_tasks());
    run(n_tasks, [&](Index i) { task(size * i / n_tasks, size * (i + 1) / n_tasks); });
  }

 private:
  static constexpr double kWorthWaking = 5e5;  // about ten microseconds of one core
  Index n_threads_;
  Subnormals subnormals_;
};

}  // namespace fastatlas
