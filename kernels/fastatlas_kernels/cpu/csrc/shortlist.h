// Finds one row's best k charts from bounds on their logits, and the exact logits of a few.
// A chart is out if its upper bound is below what k other charts are known to reach.
#pragma once

#include <limits>
#include <vector>

#include "top_k.h"

namespace fastatlas {

struct Bounds {
  Vec lower, upper;  // NaN bounds nothing
};

// Of whole vectors of values, with no NaN. It compares all pairs, which for so few values is several times as
// quick as std::nth_element, whose branches cannot be predicted.
inline float kth_largest(const float* values, Index size, Index k) {
  const Vec lowest = splat(-std::numeric_limits<float>::infinity());
  Vec found = lowest;
  for (Index first = 0; first < size; first += kLanes) {
    const Vec own = load(values + first);
    Bits n_not_below{};
    for (Index i = 0; i < size; ++i) n_not_below -= splat(values[i]) >= own;  // true is -1
    found = larger(found, n_not_below >= int(k) ? own : lowest);
  }
  float largest = found[0];
  for (int lane = 1; lane < kLanes; ++lane) largest = std::max(largest, found[lane]);
  return largest;
}

class Shortlist {
 public:
  Shortlist(Index n_charts, Index k)
      : n_charts_(n_charts), k_(k), uppers_(round_up(n_charts, kLanes)), maxima_(round_up(4 * k, kLanes)) {}

  // Lists the charts that may be among the best k. bounds_of(chart, count) gives those of a vector of charts.
  // Returns false if there are more than `most`.
  template <class BoundsOf>
  bool collect(const BoundsOf& bounds_of, Index most) {
    const Vec bar = splat(find_bar(bounds_of));
    candidates_.clear();
    for (Index first = 0; first < n_charts_; first += kLanes) {
      for (unsigned lanes = lanes_not_below(load(uppers_.data() + first), bar); lanes; lanes &= lanes - 1) {
        const Index chart = first + __builtin_ctz(lanes);
        if (chart < n_charts_) candidates_.push_back({uppers_.data()[chart], chart});
      }
      if (Index(candidates_.size()) > most) return false;
    }
    return true;
  }

  // Scores the listed charts by logit_of(chart, next_chart), most promising first, until the rest are out.
  // Writes the best k into column `lane` of `best`.
  template <class LogitOf>
  void rank(const LogitOf& logit_of, const TopK& best, Index lane) {
    std::sort(candidates_.begin(), candidates_.end());
    const Index count = candidates_.size();
    // The list's first entries become the scored ones, and stay sorted by insertion.
    for (Index i = 0; i < count && (i < k_ || candidates_[i] < candidates_[k_ - 1]); ++i) {
      const Index chart = candidates_[i].chart();
      const Entry scored(logit_of(chart, candidates_[min(i + 1, count - 1)].chart()), chart);
      Index slot = min(i, k_);
      for (; slot > 0 && scored < candidates_[slot - 1]; --slot) candidates_[slot] = candidates_[slot - 1];
      candidates_[slot] = scored;
    }
    for (Index slot = 0; slot < k_; ++slot) {
      best.logits[slot * kTile + lane] = candidates_[slot].logit();
      best.charts[slot * kTile + lane] = candidates_[slot].chart();
    }
  }

 private:
  static constexpr float kInfinity = std::numeric_limits<float>::infinity();

  // A chart, and its logit or a bound on it. They sort as in TopK: the largest logit first, NaN as infinity,
  // and the lower chart first in a tie.
  class Entry {
   public:
    Entry(float logit, Index chart) : logit_(logit == logit ? logit : kInfinity), chart_(chart) {}
    float logit() const { return logit_; }
    Index chart() const { return chart_; }
    bool operator<(Entry other) const {
      return (logit_ > other.logit_) | ((logit_ == other.logit_) & (chart_ < other.chart_));
    }

   private:
    float logit_;
    int chart_;
  };

  // Keeps the upper bounds, and returns a value that k charts reach. The charts are dealt into 4k groups, and
  // that value is the k-th largest of the groups' best lower bounds. Few groups hold two of the best k
  // charts, so this is nearly the k-th largest lower bound of all, for far less work.
  template <class BoundsOf>
  float find_bar(const BoundsOf& bounds_of) {
    float *const uppers = uppers_.data(), *const maxima = maxima_.data();
    const Index n_groups = maxima_.size();
    std::fill_n(maxima, n_groups, -kInfinity);
    Index group = 0;
    each_vector(n_charts_, [&](Index chart, Index count) INLINE_LAMBDA {
      const Bounds bounds = bounds_of(chart, count);
      store(uppers + chart, bounds.upper);
      store_first(maxima + group, larger(bounds.lower, load(maxima + group)), count);
      group = group + kLanes < n_groups ? group + kLanes : 0;
    });
    return kth_largest(maxima, n_groups, k_);
  }

  const Index n_charts_, k_;
  const Buffer uppers_, maxima_;
  std::vector<Entry> candidates_;
};

}  // namespace fastatlas
