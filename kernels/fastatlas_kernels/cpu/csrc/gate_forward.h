// The gate: logits, top-k and softmax, for a tile of rows at a time.
//
// Logits go into a panel [chart][64]. In a routed gate the panel holds one block of charts at a time, and
// only each row's k largest logits are kept. When there are too few tiles for the cores, the charts are split
// among tasks too, and the tasks' top k are merged. With many charts, screen.h finds most rows' top k first.
//
// With many rows the logits come from `product`, and a distance gate's |c|^2 from a separate pass. With few
// rows both come from `dots`, in one pass over the centres.
#pragma once

#include <functional>

#include "dots.h"
#include "rows.h"
#include "screen.h"
#include "softmax.h"
#include "threads.h"
#include "top_k.h"

namespace fastatlas {

inline Team team_for(const GateInputs& in, Index n_threads) {
  return Team(n_threads, 1.0 * round_up(in.n_rows, kLanes) * in.n_charts * (in.dim + 16));
}

class GateForwardKernel {
 public:
  // What is applied to the logits. The features use the ReLU, and have no mask.
  enum class Activation { kSoftmax, kRelu };

  GateForwardKernel(const GateForward& in, Index n_threads, Activation activation = Activation::kSoftmax)
      : in_(in),
        activation_(activation),
        n_threads_(n_threads),
        team_(team_for(in, n_threads)),
        weight_{in.weight, in.weight_type},
        n_tiles_(ceil_div(in.n_rows, kTile)),
        few_(in.n_rows <= kFewRows),
        offsets_(in.n_charts) {}

  void run() const {
    run([&](Range rows, const float* alpha) {
      const Index width = in_.top_k ? in_.top_k : in_.n_charts;
      store_transposed(alpha, block_of(in_.alpha, width, rows, {0, width}));
    });
  }

  // Calls take(rows, alpha) with each tile's weights as a panel [slot][64], in place of writing them.
  using Taker = std::function<void(Range, const float*)>;
  void run(const Taker& take) const {
    if (n_tiles_ == 0) return;
    find_offsets();
    if (!in_.top_k) return run_dense(take);
    const auto finish_tile = [&](Range rows, const TopK& best) { finish_routed(rows, best, take); };
    in_.screen.kind == ScreenKind::kNone ? score_all_charts(finish_tile) : screen_charts(finish_tile);
  }

 private:
  static constexpr Index kFewRows = 8;           // up to here, `dots` beats a tile that is mostly empty
  static constexpr Index kCharts = 48;           // in a block: their logits take 12 KiB of L1
  static constexpr Index kDepth = 384;           // of one sum: more saves few additions, and rounds worse
  static constexpr Index kTaskWork = 4096;       // m D, below which a task takes several tiles
  static constexpr Index kMostUndecided = 2048;  // rows copied at a time: more take memory, fewer idle cores

  struct Workspace {
    float* x;        // [D][64] or, with few rows, [row][D]
    float* logits;   // [chart][64]
    float* weights;  // one block of charts' weights, converted to float32
    Workspace(const GateForwardKernel& kernel, Index n_logits) {
      const GateInputs& in = kernel.in_;
      take_scratch({{x, (kernel.few_ ? kFewRows : kTile) * round_up(in.dim, kLanes)},
                    {logits, n_logits * kTile},
                    {weights, in.weight_type == Type::kFloat32 || kernel.few_ ? 0 : kCharts * in.dim}});
    }
  };

  // A logit is gain() * (row . weight) + offset, for the rows that reader() gives.
  float gain() const { return in_.temperature ? 1 / *in_.temperature : 1; }
  RowReader reader() const { return RowReader::of(in_, in_.temperature ? 2 : 1); }
  Index n_kept() const { return max(in_.top_k, in_.n_tracked); }

  // What each chart adds to its logit.
  void find_offsets() const {
    float* offsets = offsets_.data();
    std::fill_n(offsets, in_.n_charts, 0.0f);
    if (in_.bias) Array{in_.bias, in_.weight_type}.read(in_.n_charts, offsets);
    if (!in_.temperature || (few_ && in_.screen.kind == ScreenKind::kNone)) return;
    const Index dim = in_.dim;
    const auto add_norms = [&](Index first, Index end) {
      float *zeros, *norms;
      take_scratch({{zeros, dim}, {norms, end - first}});
      std::fill_n(zeros, round_up(dim, kLanes), 0.0f);
      weight_.visit([&](const auto* all) {
        dots<DistanceTerm>({{zeros, 0, 1, dim}, norms, 0, 1},
                           block_of(all, dim, {first, end - first}, {0, dim}));
      });
      add_scaled(offsets + first, 1 / *in_.temperature, norms, end - first);
    };
    const bool worth_threads = in_.n_charts * dim >= 16 * kTaskWork;
    if (worth_threads)
      team_.split(in_.n_charts, add_norms);
    else
      add_norms(0, in_.n_charts);
  }

  Range read_rows(Index tile, const Workspace& space) const {
    const Range rows = nth_range(tile, kTile, in_.n_rows), columns{0, in_.dim};
    const RowReader x = reader();
    if (few_)
      x.read(rows, columns, space.x, round_up(in_.dim, kLanes));
    else
      x.read_transposed(rows, columns, space.x);
    return rows;
  }

  void find_logits(Index n_rows, Range charts, float* logits, const Workspace& space) const {
    const Index dim = in_.dim;
    const float gain = this->gain(), *offsets = offsets_.data() + charts.first;
    if (few_) {
      const Dots job{{space.x, round_up(dim, kLanes), n_rows, dim}, logits, 1, kTile};
      weight_.visit([&](const auto* all) {
        const auto block = block_of(all, dim, charts, {0, dim});
        in_.temperature ? dots<DistanceTerm>(job, block) : dots(job, block);
      });
      for (Index i = 0; i < charts.count; ++i)
        for (Index r = 0; r < n_rows; r += kLanes)
          store(logits + i * kTile + r, load_first(logits + i * kTile + r, n_rows - r) * gain + offsets[i]);
      return;
    }
    const float* weight = (weight_ + charts.first * dim).floats(charts.count * dim, space.weights);
    const Index step = even_step(dim, kDepth, 16);
    for (Index column = 0; column < dim; column += step) {
      const bool is_first = column == 0, is_last = column + step >= dim;
      product<MultiplyAdd>(
          {weight + column, dim, 1, space.x + column * kTile, charts.count, min(step, dim - column), n_rows},
          from_zero, [=](Index out, Index lane, const auto& sums) INLINE_LAMBDA {
            each_out(sums, [&](int o, Vec sum) INLINE_LAMBDA {
              float* at = logits + (out + o) * kTile + lane;
              if (!is_first) sum += load(at);
              store(at, is_last ? sum * gain + offsets[out + o] : sum);
            });
          });
    }
  }

  void run_dense(const Taker& take) const {
    const Index step = max(1, min(n_tiles_ / wanted_tasks(), kTaskWork / (in_.n_charts * in_.dim)));
    team_.run(ceil_div(n_tiles_, step), [&](Index task) {
      const Workspace space(*this, in_.n_charts);
      const Range tiles = nth_range(task, step, n_tiles_);
      for (Index tile = tiles.first; tile < tiles.end(); ++tile) {
        const Range rows = read_rows(tile, space);
        for (Index chart = 0; chart < in_.n_charts; chart += kCharts)
          find_logits(rows.count, {chart, min(kCharts, in_.n_charts - chart)}, space.logits + chart * kTile,
                      space);
        finish(rows, in_.n_charts, space.logits, take);
      }
    });
  }

  // This and screen_charts call take(rows, best) for each tile.
  using TopKTaker = std::function<void(Range, const TopK&)>;
  void score_all_charts(const TopKTaker& take) const {
    const Index k = n_kept(), n_charts = in_.n_charts;
    const Index length =
        round_up(max(8 * k, ceil_div(n_charts, ceil_div(wanted_tasks(), n_tiles_))), kCharts);
    const Index n_parts = ceil_div(n_charts, length);
    const AllTopK parts(k, n_parts > 1 ? n_tiles_ * n_parts : 0);
    team_.run(n_tiles_ * n_parts, [&](Index task) {
      const Workspace space(*this, kCharts + 2 * k);
      const Range rows = read_rows(task / n_parts, space), part = nth_range(task % n_parts, length, n_charts);
      const TopK best = n_parts > 1 ? parts.tile(task) : TopK(k, space.logits + kCharts * kTile);
      best.clear();
      for (Index chart = part.first; chart < part.end(); chart += kCharts) {
        const Range charts{chart, min(kCharts, part.end() - chart)};
        find_logits(rows.count, charts, space.logits, space);
        best.add(space.logits, charts, rows.count);
      }
      if (n_parts == 1) take(rows, best);
    });
    if (n_parts > 1)
      team_.run(n_tiles_, [&](Index tile) {
        const Range rows = nth_range(tile, kTile, in_.n_rows);
        const TopK best = parts.tile(tile * n_parts);
        for (Index part = 1; part < n_parts; ++part)
          best.merge(parts.tile(tile * n_parts + part), min(k, n_charts - part * length), rows.count);
        take(rows, best);
      });
  }

  void screen_charts(const TopKTaker& take) const {
    const AllTopK best(n_kept(), n_tiles_);
    const LogitTerms terms{reader(), gain(), offsets_.data()};
    const std::vector<Index> undecided = in_.screen.kind == ScreenKind::kInt16
                                             ? Screen<Int16Product>(in_, team_, terms, best).run()
                                             : Screen<BFloat16Product>(in_, team_, terms, best).run();
    for (Index i = 0; i * kMostUndecided < Index(undecided.size()); ++i) {
      const Range some = nth_range(i, kMostUndecided, undecided.size());
      score_undecided(undecided.data() + some.first, some.count, best);
    }
    team_.run(n_tiles_, [&](Index tile) { take(nth_range(tile, kTile, in_.n_rows), best.tile(tile)); });
  }

  // Copies these rows next to each other, and runs a gate with no screen on them.
  void score_undecided(const Index* rows, Index n_rows, const AllTopK& best) const {
    const Array x{in_.x, in_.row_type};
    const Buffer memory(n_rows * in_.dim);
    const Array copies{memory.data(), in_.row_type};
    for (Index i = 0; i < n_rows; ++i)
      std::memcpy((copies + i * in_.dim).data, (x + rows[i] * in_.dim).data, in_.dim * x.item_bytes());
    GateForward plain = in_;
    plain.n_rows = n_rows;
    plain.x = copies.data;
    plain.mask = nullptr;
    plain.screen.kind = ScreenKind::kNone;
    const GateForwardKernel kernel(plain, n_threads_);
    kernel.find_offsets();
    kernel.score_all_charts([&](Range tile, const TopK& found) {
      for (Index lane = 0; lane < tile.count; ++lane) {
        const Index row = rows[tile.first + lane];
        best.tile(row / kTile).copy_row(row % kTile, found, lane);
      }
    });
  }

  void finish_routed(Range rows, const TopK& best, const Taker& take) const {
    write_charts(rows, best, in_.top_k, in_.charts);
    if (in_.n_tracked) write_tracked(rows, best);
    finish(rows, in_.top_k, best.logits, take);
  }

  // Each row's first `width` charts, into `to` [N, width].
  void write_charts(Range rows, const TopK& best, Index width, Index* to) const {
    for (Index r = 0, row = rows.first; r < rows.count; ++r, ++row) {
      const bool counts = !in_.mask || in_.mask[row];
      for (Index slot = 0; slot < width; ++slot)
        to[row * width + slot] = counts ? best.charts[slot * kTile + r] : slot;
    }
  }

  // The softmax over all of `best`, for a tracker. It overwrites best.charts, and leaves best.logits alone.
  void write_tracked(Range rows, const TopK& best) const {
    write_charts(rows, best, best.k, in_.tracked_charts);
    float* alpha = best.charts;
    std::copy_n(best.logits, best.k * kTile, alpha);
    const RowFlags flags(in_.mask, rows);
    for (Index r = 0; r < rows.count; r += kLanes) softmax(alpha + r, best.k, load(flags.counts + r));
    store_transposed(alpha, block_of(in_.tracked_alpha, best.k, rows, {0, best.k}));
  }

  // Turns a panel of logits into weights, in place, and hands them to `take`.
  void finish(Range rows, Index width, float* logits, const Taker& take) const {
    const RowFlags flags(in_.mask, rows);
    for (Index r = 0; r < rows.count; r += kLanes) {
      if (activation_ == Activation::kRelu) {
        for (float* at = logits + r; at < logits + width * kTile; at += kTile)
          store(at, larger(Vec{}, load(at)));
        continue;
      }
      const Vec entropy = softmax(logits + r, width, load(flags.counts + r));
      if (in_.entropy) store_first(in_.entropy + rows.first + r, entropy, rows.count - r);
    }
    take(rows, logits);
  }

  const GateForward& in_;
  const Activation activation_;
  const Index n_threads_;
  const Team team_;
  const Array weight_;
  const Index n_tiles_;
  const bool few_;
  const Buffer offsets_;
};

}  // namespace fastatlas
