// Measures the machine's peak for the benchmarks: multiply-adds in registers, on the kernels' threads.
#pragma once

#include "threads.h"

namespace fastatlas {

struct MultiplyAddLoop {
  Index n_steps;
  double* flop;  // set to the number of floating-point operations done
};

inline void multiply_add_loop(const MultiplyAddLoop& in, Index n_threads) {
  constexpr int kChains = 12;  // more than latency times throughput, so no step waits for the last
  const Index n_tasks = 16 * n_threads;
  Team(n_threads, 1e18).run(n_tasks, [&](Index) {
    volatile float opaque = 0.5f;
    const Vec factor = splat(opaque);
    Vec chains[kChains];
    UNROLL for (int i = 0; i < kChains; ++i) chains[i] = splat(opaque);
    for (Index step = 0; step < in.n_steps; ++step)
      UNROLL for (int i = 0; i < kChains; ++i) chains[i] = chains[i] * factor + factor;
    UNROLL for (int i = 0; i < kChains; ++i) opaque = sum_lanes(chains[i]);
  });
  *in.flop = 2.0 * n_tasks * in.n_steps * kChains * kLanes;
}

}  // namespace fastatlas
