// Reads and writes [N, D] arrays, applying their dtype, the frame and the mask.
#pragma once

#include "tiles.h"

namespace fastatlas {

inline float scale_of(const FramedRows& in) { return in.scale ? *in.scale : 1; }

// For each of a tile's lanes: 1 if it is a row that counts, and otherwise 0.
struct RowFlags {
  alignas(64) float counts[kTile];
  RowFlags(const bool* mask, Range rows) {
    for (int r = 0; r < kTile; ++r) counts[r] = r < int(rows.count);
    if (mask)
      for (Index r = 0; r < rows.count; ++r) counts[r] = mask[rows.first + r];
  }
};

// Reads (row - origin) * factor, and zeros in place of a masked row.
struct RowReader {
  Array array;
  Index dim;
  const bool* mask;
  const float* origin;  // or null
  float factor;

  static RowReader of(const FramedRows& in, float gain = 1) {
    return {{in.x, in.row_type}, in.dim, in.mask, in.origin, gain / scale_of(in)};
  }

  // Some columns of one row, minus those of `minus` [D] if given. The last vector is padded with zeros.
  INLINE void read(Index row, Range columns, float* to, const float* minus = nullptr) const {
    if (mask && !mask[row]) return void(std::fill_n(to, round_up(columns.count, kLanes), 0.0f));
    array.visit([=, self = *this](const auto* rows) INLINE_LAMBDA {
      each_vector(columns.count, [&](Index i, Index count) INLINE_LAMBDA {
        const Index column = columns.first + i;
        Vec value = load_first(rows + row * self.dim + column, count);
        if (self.origin) value -= load_first(self.origin + column, count);
        value *= self.factor;
        store(to + i, minus ? value - load_first(minus + column, count) : value);
      });
    });
  }

  void read(Range rows, Range columns, float* to, Index stride) const {
    for (Index r = 0; r < rows.count; ++r) read(rows.first + r, columns, to + r * stride);
  }

  // panel[column][row], as `load_transposed` leaves it.
  void read_transposed(Range rows, Range columns, float* panel) const {
    array.visit([&](const auto* all) { load_transposed(block_of(all, dim, rows, columns), panel); });
    if (!mask && !origin && factor == 1) return;
    const RowFlags flags(mask, rows);
    for (Index c = 0; c < columns.count; ++c) {
      const Vec centre = splat(origin ? origin[columns.first + c] : 0), times = splat(factor);
      for (Index r = 0; r < rows.count; r += kLanes) {
        float* at = panel + c * kTile + r;
        store(at, where_above(load(flags.counts + r), Vec{}, (load(at) - centre) * times));
      }
    }
  }

  Prefetcher prefetcher(Index row, Range columns) const {
    return {array + (row * dim + columns.first), columns.count};
  }
};

// Writes value * factor + origin. A masked row is copied from `passed`, or is zeros if that has no data.
struct RowWriter {
  Array array;
  Index dim;
  const bool* mask;
  const float* origin;  // or null
  float factor;
  Array passed;

  // Some columns of one row. `from` is padded to whole vectors.
  INLINE void write(Index row, Range columns, const float* from) const {
    if (mask && !mask[row]) return pass(row, columns);
    array.visit([=, self = *this](auto* rows) INLINE_LAMBDA {
      each_vector(columns.count, [&](Index i, Index count) INLINE_LAMBDA {
        const Index column = columns.first + i;
        const Vec offset = self.origin ? load_first(self.origin + column, count) : Vec{};
        store_first(rows + row * self.dim + column, load(from + i) * self.factor + offset, count);
      });
    });
  }

  // From panel[column][row], which it overwrites.
  void write_transposed(Range rows, Range columns, float* panel) const {
    if (origin || factor != 1)
      for (Index c = 0; c < columns.count; ++c) {
        const Vec offset = splat(origin ? origin[columns.first + c] : 0), times = splat(factor);
        for (Index r = 0; r < rows.count; r += kLanes)
          store(panel + c * kTile + r, load(panel + c * kTile + r) * times + offset);
      }
    array.visit([&](auto* all) { store_transposed(panel, block_of(all, dim, rows, columns)); });
    pass_masked(rows, columns);
  }

  // Writes only the masked ones among `rows`.
  void pass_masked(Range rows, Range columns) const {
    if (!mask) return;
    for (Index row = rows.first; row < rows.end(); ++row)
      if (!mask[row]) pass(row, columns);
  }

 private:
  __attribute__((noinline)) void pass(Index row, Range columns) const {
    const Index at = row * dim + columns.first;
    if (!passed.data) return (array + at).zero(columns.count);
    passed.visit([&](const auto* from) {
      array.visit([&](auto* to) {
        for (Index i = 0; i < columns.count; i += kLanes)
          store_first(to + at + i, load_first(from + at + i, columns.count - i), columns.count - i);
      });
    });
  }
};

}  // namespace fastatlas
