// The (row, chart) pairs of a call, sorted by chart and then by row.
//
// A pair is named by its index in alpha, row * width + slot. Its position in the sorted list is its "place".
#pragma once

#include <stdexcept>
#include <string>
#include <vector>

#include "tiles.h"

namespace fastatlas {

// One chart, and where some of its pairs are in the sorted list.
struct Group {
  Index chart;
  Range places;
};

struct Groups {
  std::vector<Index> rows, pairs;  // by place
  std::vector<Group> used;         // the charts that have pairs
  Index largest = 0;               // the most pairs in one of them

  // With no `charts`, every row has every chart. Masked rows have none.
  Groups(const FramedRows& in, Index n_charts, Index width, const Index* charts) {
    const auto each_pair = [&](const auto& f) {
      for (Index row = 0; row < in.n_rows; ++row)
        if (!in.mask || in.mask[row])
          for (Index slot = 0; slot < width; ++slot)
            f(row, row * width + slot, charts ? charts[row * width + slot] : slot);
    };
    std::vector<Index> next(n_charts);
    each_pair([&](Index row, Index, Index chart) {
      if (chart < 0 || chart >= n_charts)
        throw std::out_of_range("charts must be in [0, " + std::to_string(n_charts) + "), got " +
                                std::to_string(chart) + " in row " + std::to_string(row));
      ++next[chart];
    });
    Index n_pairs = 0;
    for (Index chart = 0; chart < n_charts; ++chart)
      if (const Index count = next[chart]) {
        used.push_back({chart, {n_pairs, count}});
        largest = max(largest, count);
        next[chart] = std::exchange(n_pairs, n_pairs + count);
      }
    rows.resize(n_pairs);
    pairs.resize(n_pairs);
    each_pair([&](Index row, Index pair, Index chart) {
      rows[next[chart]] = row;
      pairs[next[chart]++] = pair;
    });
  }

  Index size() const { return rows.size(); }

  // The first used chart that has a place from `place` on.
  const Group* holding(Index place) const {
    return std::partition_point(used.data(), used.data() + used.size(),
                                [&](const Group& group) { return group.places.end() <= place; });
  }

  // The group's pairs that lie in `wanted` rows.
  Group within(const Group& group, Range wanted) const {
    const Index *first = rows.data() + group.places.first, *end = first + group.places.count;
    if (*first < wanted.first) first = std::lower_bound(first, end, wanted.first);
    if (end[-1] >= wanted.end()) end = std::lower_bound(first, end, wanted.end());
    return {group.chart, {first - rows.data(), end - first}};
  }

  // Calls f(first, count) for each run of charts that have no pairs, among `first` to `end`.
  template <class F>
  void each_unused(Index first, Index end, const F& f) const {
    auto group =
        std::partition_point(used.begin(), used.end(), [&](const Group& g) { return g.chart < first; });
    for (; first < end; ++group) {
      const Index stop = group == used.end() ? end : min(end, group->chart);
      if (stop > first) f(first, stop - first);
      if (group == used.end()) break;
      first = stop + 1;
    }
  }
};

}  // namespace fastatlas
