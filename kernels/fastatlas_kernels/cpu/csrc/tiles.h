// Moves up to 64 rows of a row-major matrix into a panel and back, transposed or as they are.
#pragma once

#include "product.h"

namespace fastatlas {

// Some of a matrix's rows: those in `listed`, or `count` in a run from `first` when that is null.
struct Rows {
  Index count, first;
  const Index* listed = nullptr;
  INLINE Index operator[](Index i) const { return listed ? listed[i] : first + i; }
};

// A range of a matrix's columns.
template <class Float>
struct Columns {
  Float* first;
  Index row_stride, count;
  INLINE Float* row(Index i) const { return first + i * row_stride; }
};
using Source = Columns<const float>;
using Target = Columns<float>;

// The hardware follows a run of rows by itself, but cannot foresee listed ones.
template <class Float>
INLINE void prefetch(const Columns<Float> from, const Rows rows) {
  if (rows.listed)
    for (Index r = 0; r < rows.count; ++r)
      for (Index c = 0; c < from.count; c += 16) __builtin_prefetch(from.row(rows[r]) + c, 0, 2);
}

// panel[column][row] = from[row][column]. Lanes past the last row are zero to the end of their vector.
inline void load_transposed(const Source from, const Rows rows, float* panel) {
  for (Index r = 0; r < rows.count; r += kLanes) {
    const float* starts[kLanes];
    const Index n_rows = min(kLanes, rows.count - r);
    for (Index i = 0; i < n_rows; ++i) starts[i] = from.row(rows[r + i]);
    for (Index c = 0; c < from.count; c += kLanes) {
      Vec square[kLanes];
      UNROLL for (int i = 0; i < kLanes; ++i) square[i] =
          i < n_rows ? load_first(starts[i] + c, from.count - c) : Vec{};
      transpose(square);
      UNROLL for (int i = 0; i < kLanes; ++i) if (c + i < from.count)
          store(panel + (c + i) * kTile + r, square[i]);
    }
  }
}

// to[row][column] = panel[column][row], or += with `add`. A row may be listed twice.
inline void store_transposed(const float* panel, const Rows rows, const Target to, bool add) {
  for (Index r = 0; r < rows.count; r += kLanes)
    for (Index c = 0; c < to.count; c += kLanes) {
      const Index width = to.count - c;
      Vec square[kLanes];
      UNROLL for (int i = 0; i < kLanes; ++i) square[i] =
          i < width ? load(panel + (c + i) * kTile + r) : Vec{};
      transpose(square);
      UNROLL for (int i = 0; i < kLanes; ++i) if (r + i < rows.count) {
        float* at = to.row(rows[r + i]) + c;
        store_first(at, add ? square[i] + load_first(at, width) : square[i], width);
      }
    }
}

// panel[row][column] = from[row][column], for up to kTile columns.
inline void load_straight(const Source from, const Rows rows, float* panel) {
  for (Index r = 0; r < rows.count; ++r)
    for (Index c = 0; c < from.count; c += kLanes)
      store(panel + r * kTile + c, load_first(from.row(rows[r]) + c, from.count - c));
}

inline void store_straight(const float* panel, const Rows rows, const Target to) {
  for (Index r = 0; r < rows.count; ++r)
    for (Index c = 0; c < to.count; c += kLanes)
      store_first(to.row(rows[r]) + c, load(panel + r * kTile + c), to.count - c);
}

// Moves a partial sum into its total. Rounding grows with a sum's length, so long ones are taken in stages.
INLINE void carry(float* partial, float* total, Index count) {
  for (Index i = 0; i < count; i += kLanes) {
    add_to(total + i, load(partial + i));
    store(partial + i, Vec{});
  }
}

inline void fill_zero(const Target to, Index n_rows) {
  for (Index r = 0; r < n_rows; ++r) std::fill_n(to.row(r), to.count, 0.0f);
}

}  // namespace fastatlas
