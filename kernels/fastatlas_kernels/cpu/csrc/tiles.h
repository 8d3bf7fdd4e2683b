// Moves up to 64 rows of a row-major matrix into a panel and back, transposed or as they are.
#pragma once

#include "product.h"
#include "storage.h"

namespace fastatlas {

struct Range {
  Index first, count;
  Index end() const { return first + count; }
};

// The `index`-th of the ranges of `step` that cover [0, size).
inline Range nth_range(Index index, Index step, Index size) {
  return {index * step, min(step, size - index * step)};
}

// The length of the fewest ranges, of at most `most` and a multiple of `unit`, that cover `size` evenly.
inline Index even_step(Index size, Index most, Index unit) {
  return round_up(ceil_div(size, ceil_div(size, max(unit, most / unit * unit))), unit);
}

// A part of a row-major matrix.
template <class Item>
struct Block {
  Item* first;
  Index stride, n_rows, n_columns;
  INLINE Item* row(Index i) const { return first + i * stride; }
};
template <class Item>
Block(Item*, Index, Index, Index) -> Block<Item>;

template <class Item>
INLINE Block<Item> block_of(Item* matrix, Index width, Range rows, Range columns) {
  return {matrix + rows.first * width + columns.first, width, rows.count, columns.count};
}

// Calls f(r, c, n_rows, n_columns) for each square of kLanes. A whole one's sizes are constants.
template <class Item, class F>
INLINE void each_square(const Block<Item> block, Index first_row, const F& f) {
  for (Index r = first_row; r < block.n_rows; r += kLanes)
    for (Index c = 0; c < block.n_columns; c += kLanes) {
      const Index n_rows = block.n_rows - r, n_columns = block.n_columns - c;
      if (n_rows < kLanes)
        f(r, c, n_rows, n_columns);
      else
        n_columns < kLanes ? f(r, c, kLanes, n_columns) : f(r, c, kLanes, kLanes);
    }
}

// kLanes rows of kWidth items, which lie one after another in kWidth vectors, and those rows' columns.
template <int kWidth>
struct Interleaved {
  // Lane i of the result is item kItem[i] of the vectors.
  template <int... kItem>
  static INLINE Vec pick(const Vec (&from)[kWidth]) {
    const Vec low = shuffle<kItem % (2 * kLanes)...>(from[0], from[min(1, kWidth - 1)]);
    if constexpr (kWidth <= 2) return low;
    const Vec high = shuffle<kItem % (2 * kLanes)...>(from[min(2, kWidth - 1)], from[kWidth - 1]);
    return Bits{kItem...} < 2 * kLanes ? low : high;
  }

  template <bool kToColumns, int kOut = 0, int... kLane>
  static INLINE void convert(const Vec (&from)[kWidth], Vec (&to)[kWidth],
                             std::integer_sequence<int, kLane...> lanes) {
    if constexpr (kToColumns)
      to[kOut] = pick<(kLane * kWidth + kOut)...>(from);
    else
      to[kOut] =
          pick<((kOut * kLanes + kLane) % kWidth * kLanes + (kOut * kLanes + kLane) / kWidth)...>(from);
    if constexpr (kOut + 1 < kWidth) convert<kToColumns, kOut + 1>(from, to, lanes);
  }
};

// Whole rows this narrow, as of a point cloud, take a few shuffles in place of a square's transposition.
// Calls f(width, r) for each whole vector of such rows, and returns how many rows that covers.
template <class Item, class F>
INLINE Index each_narrow_vector(const Block<Item> block, const F& f) {
  constexpr int kNarrow = 4;
  if (block.stride != block.n_columns || block.n_columns > kNarrow) return 0;
  const Index whole = block.n_rows / kLanes * kLanes;
  with_constant<kNarrow>(block.n_columns, [&](auto width) INLINE_LAMBDA {
    for (Index r = 0; r < whole; r += kLanes) f(width, r);
  });
  return whole;
}

// panel[column][row] = from[row][column]. Lanes past the last row are zero to the end of their vector.
template <class Item>
void load_transposed(const Block<Item> from, float* panel, Index panel_stride = kTile) {
  const Index done = each_narrow_vector(from, [=](auto width, Index r) INLINE_LAMBDA {
    constexpr int kWidth = decltype(width)::value;
    Vec items[kWidth], columns[kWidth];
    UNROLL for (int i = 0; i < kWidth; ++i) items[i] = load_first(from.row(r) + i * kLanes, kLanes);
    Interleaved<kWidth>::template convert<true>(items, columns, LaneSequence{});
    UNROLL for (int i = 0; i < kWidth; ++i) store(panel + i * panel_stride + r, columns[i]);
  });
  each_square(from, done, [=](Index r, Index c, Index n_rows, Index n_columns) INLINE_LAMBDA {
    Vec square[kLanes];
    UNROLL for (int i = 0; i < kLanes; ++i) square[i] =
        i < n_rows ? load_first(from.row(r + i) + c, n_columns) : Vec{};
    transpose(square);
    UNROLL for (int i = 0; i < kLanes; ++i) if (i < n_columns)
        store(panel + (c + i) * panel_stride + r, square[i]);
  });
}

// to[row][column] = panel[column][row].
template <class Item>
void store_transposed(const float* panel, const Block<Item> to, Index panel_stride = kTile) {
  const Index done = each_narrow_vector(to, [=](auto width, Index r) INLINE_LAMBDA {
    constexpr int kWidth = decltype(width)::value;
    Vec columns[kWidth], items[kWidth];
    UNROLL for (int i = 0; i < kWidth; ++i) columns[i] = load(panel + i * panel_stride + r);
    Interleaved<kWidth>::template convert<false>(columns, items, LaneSequence{});
    UNROLL for (int i = 0; i < kWidth; ++i) store_first(to.row(r) + i * kLanes, items[i], kLanes);
  });
  each_square(to, done, [=](Index r, Index c, Index n_rows, Index n_columns) INLINE_LAMBDA {
    Vec square[kLanes];
    UNROLL for (int i = 0; i < kLanes; ++i) square[i] =
        i < n_columns ? load(panel + (c + i) * panel_stride + r) : Vec{};
    transpose(square);
    UNROLL for (int i = 0; i < kLanes; ++i) if (i < n_rows)
        store_first(to.row(r + i) + c, square[i], n_columns);
  });
}

// panel[row][column] = from[row][column], for one row or up to kTile columns.
template <class Item>
void load_straight(const Block<Item> from, float* panel) {
  for (Index r = 0; r < from.n_rows; ++r)
    for (Index c = 0; c < from.n_columns; c += kLanes)
      store(panel + r * kTile + c, load_first(from.row(r) + c, from.n_columns - c));
}

template <class Item>
void store_straight(const float* panel, const Block<Item> to, Index panel_stride = kTile) {
  for (Index r = 0; r < to.n_rows; ++r)
    for (Index c = 0; c < to.n_columns; c += kLanes)
      store_first(to.row(r) + c, load(panel + r * panel_stride + c), to.n_columns - c);
}

// Adds a partial sum to its total, and zeroes it. Rounding error grows with a sum's length, so long sums are
// taken in stages.
INLINE void flush_partial(float* partial, float* total, Index count) {
  for (Index i = 0; i < count; i += kLanes) {
    add_to(total + i, load(partial + i));
    store(partial + i, Vec{});
  }
}

// to[i] += factor * from[i].
INLINE void add_scaled(float* __restrict to, float factor, const float* __restrict from, Index count) {
  each_vector(count, [=](Index i, Index n) INLINE_LAMBDA {
    store_first(to + i, load_first(to + i, n) + factor * load_first(from + i, n), n);
  });
}

}  // namespace fastatlas
