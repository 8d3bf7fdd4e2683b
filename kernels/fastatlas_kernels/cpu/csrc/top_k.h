// The k largest logits of each of a tile's rows, kept as the charts go by. Lanes run over rows.
#pragma once

#include <limits>

#include "threads.h"
#include "tiles.h"

namespace fastatlas {

// Charts must come in rising order, so that the earlier one wins a tie. NaN ranks as infinity.
struct TopK {
  Index k;
  float* logits;  // [k][64], largest first. NaN marks a free slot
  float* charts;  // [k][64], as floats, which hold them exactly

  static Index size(Index k) { return 2 * k * kTile; }
  TopK(Index k, float* memory) : k(k), logits(memory), charts(memory + k * kTile) {}

  void clear() const { std::fill_n(logits, k * kTile, std::numeric_limits<float>::quiet_NaN()); }

  // Takes in a panel [chart][64]. One comparison with each row's k-th largest rejects most logits.
  void add(const float* panel, Range given, Index n_rows) const {
    for (Index r = 0; r < n_rows; r += kLanes)
      for (Index i = 0; i < given.count; ++i) {
        const Vec logit = load(panel + i * kTile + r);
        if (lanes_above(logit, load(logits + (k - 1) * kTile + r))) insert(r, logit, splat(given.first + i));
      }
  }

  // Takes in the first `count` of another's, whose charts all come later.
  void merge(const TopK& later, Index count, Index n_rows) const {
    for (Index r = 0; r < n_rows; r += kLanes)
      for (Index i = 0; i < count; ++i)
        insert(r, load(later.logits + i * kTile + r), load(later.charts + i * kTile + r));
  }

  // Makes column `lane` a copy of another's column `other_lane`.
  void copy_row(Index lane, const TopK& other, Index other_lane) const {
    for (Index slot = 0; slot < k; ++slot) {
      logits[slot * kTile + lane] = other.logits[slot * kTile + other_lane];
      charts[slot * kTile + lane] = other.charts[slot * kTile + other_lane];
    }
  }

 private:
  // Insertion sort: the logit goes before the first that it beats, and the rest move down by one.
  INLINE void insert(Index r, Vec logit, Vec chart) const {
    const Vec ranked = logit == logit ? logit : splat(std::numeric_limits<float>::infinity());
    logit = ranked;
    float *held_logit = logits + r, *held_chart = charts + r;
    for (Index left = k; left > 0; --left, held_logit += kTile, held_chart += kTile) {
      const Vec old_logit = load(held_logit), old_chart = load(held_chart);
      const Bits stays = ranked <= old_logit;
      store(held_logit, stays ? old_logit : logit);
      store(held_chart, stays ? old_chart : chart);
      logit = stays ? logit : old_logit;
      chart = stays ? chart : old_chart;
    }
  }
};

// A TopK for each of `n_tiles` tiles. They start as zeros, which is what a masked row keeps.
struct AllTopK {
  Index k;
  Buffer memory;

  AllTopK(Index k, Index n_tiles) : k(k), memory(n_tiles * TopK::size(k)) {
    std::fill_n(memory.data(), memory.size(), 0.0f);
  }
  TopK tile(Index index) const { return TopK(k, memory.data() + index * TopK::size(k)); }
};

}  // namespace fastatlas
