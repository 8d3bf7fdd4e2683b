// x_hat and the chart error where a chart has too few rows to fill a tile: routed calls, and a few dense
// rows. Lanes run along D, only the chosen charts' weights are read, and their origins are subtracted from
// the rows and the codes as those are gathered.
//
//   encode   a chart's rows, gathered  ->  dots with We  ->  codes [place][d]; or the given codes, gathered
//   mix      for a block of x_hat and each chart: 64 columns of Wd, transposed  ->  += alpha * relu(y)
#pragma once

#include "dots.h"
#include "output_blocks.h"

namespace fastatlas {

class GroupedForwardKernel {
 public:
  GroupedForwardKernel(const MixForward& in, Index n_threads)
      : in_(in),
        team_(team_for(in, n_threads)),
        weights_(arrays_of(in.weights, in.weight_type)),
        x_(RowReader::of(in)),
        groups_(in, in.n_charts, in.n_weights, in.charts),
        centred_(groups_.size() * in.chart_dim),
        alpha_(groups_.size()) {}

  void run() const {
    team_.split(groups_.size(), [&](Index first, Index end) {
      in_.given_codes ? gather_given_codes(first, end) : encode(first, end);
    });
    const OutputBlocks blocks(in_, groups_, in_.error);
    const Index n_rows = in_.n_rows;
    const Buffer errors(in_.error ? blocks.n_strips() * n_rows : 0);
    blocks.each(team_,
                [&](const OutputBlock& block) { mix(blocks, block, errors.data() + block.strip * n_rows); });
    if (!in_.error) return;
    for (Index row = 0; row < n_rows; ++row) {
      double total = 0;
      for (Index strip = 0; strip < blocks.n_strips(); ++strip) total += errors.data()[strip * n_rows + row];
      in_.error[row] = total * error_unit(in_);
    }
  }

 private:
  // The pairs at places `first` to `end`.
  void gather_given_codes(Index first, Index end) const {
    const Index d = in_.chart_dim;
    const Array given{in_.given_codes, in_.out_type};
    for (Index place = first; place < end; ++place) {
      const Index pair = groups_.pairs[place];
      (given + pair * d).read(d, centred_.data() + place * d);
      alpha_.data()[place] = in_.alpha[pair];
    }
  }

  // The pairs at places `first` to `end`.
  void encode(Index first, Index end) const {
    const Index dim = in_.dim, d = in_.chart_dim, stride = round_up(dim, kLanes);
    const Index step = max(4, 2048 / stride / 4 * 4);  // rows that stay in L1 while We passes by
    float *rows, *spare;
    take_scratch({{rows, step * stride}, {spare, d}});
    const Group* last = groups_.holding(end - 1);
    for (const Group* group = groups_.holding(first); group <= last; ++group) {
      const Index chart = group->chart, stop = min(end, group->places.end());
      const float* row_origin = in_.row_origin ? in_.row_origin + chart * dim : nullptr;
      const float* bias = (weights_.enc_bias + chart * d).floats(d, spare);
      Prefetches prefetch;
      if (group < last) prefetch.weights = {weights_.enc_weight + group[1].chart * d * dim, d * dim};
      for (Index place = max(first, group->places.first); place < stop; place += step) {
        const Index count = min(step, stop - place);
        for (Index i = 0; i < count; ++i) {
          x_.read(groups_.rows[place + i], {0, dim}, rows + i * stride, row_origin);
          alpha_.data()[place + i] = in_.alpha[groups_.pairs[place + i]];
        }
        prefetch.rows = {x_.array, dim, groups_.rows.data() + place + count, min(step, end - place - count)};
        float* centred = centred_.data() + place * d;
        weights_.enc_weight.visit([&](const auto* all) {
          dots({{rows, stride, count, dim}, centred, d, 1}, Block{all + chart * d * dim, dim, d, dim},
               std::move(prefetch));
        });
        for (Index i = 0; i < count; ++i)
          each_vector(d, [&](Index k, Index n) INLINE_LAMBDA {
            float* at = centred + i * d + k;
            const Vec code = larger(Vec{}, load_first(at, n) + load_first(bias + k, n));
            if (in_.codes) store_first(in_.codes + (place + i) * d + k, code, n);
            store_first(at, in_.code_origin ? code - load_first(in_.code_origin + chart * d + k, n) : code,
                        n);
          });
      }
    }
  }

  struct Workspace {
    float *mixed, *spare, *x;  // of the block
    float* squares;            // [pair][lanes], of one chart
    float *decoder, *bias;     // [d][64], and a row of the block
    float* y;                  // a row of the block
  };

  void mix(const OutputBlocks& blocks, const OutputBlock& block, float* errors) const {
    const Range rows = block.rows, columns = block.columns;
    Workspace space;
    take_scratch({{space.mixed, block.size()},
                  {space.spare, blocks.spare_size(block)},
                  {space.x, in_.error ? block.size() : 0},
                  {space.squares, in_.error ? groups_.largest * kLanes : 0},
                  {space.decoder, in_.chart_dim * kTile},
                  {space.bias, block.stride},
                  {space.y, block.stride}});
    if (in_.error) {
      x_.read(rows, columns, space.x, block.stride);
      std::fill_n(space.squares, groups_.largest * kLanes, 0.0f);
    }
    blocks.sum(block, space.mixed, space.spare, [&](const Group& group, Index next, float* sums) {
      in_.error ? add_chart<true>(group, next, block, sums, space)
                : add_chart<false>(group, next, block, sums, space);
      if (!in_.error) return;
      for (Index i = 0, place = group.places.first; i < group.places.count; ++i, ++place) {
        float* squares = space.squares + i * kLanes;
        add_to(sums + (groups_.rows[place] - rows.first + 1) * block.stride - kLanes,
               alpha_.data()[place] * load(squares));
        store(squares, Vec{});
      }
    });
    const RowWriter x_hat = x_hat_writer(in_);
    for (Index r = 0; r < rows.count; ++r) {
      const Index row = rows.first + r;
      float* mixed = space.mixed + r * block.stride;
      x_hat.write(row, columns, mixed);
      if (in_.error) errors[row] = sum_lanes(load(mixed + block.stride - kLanes));
      if (!in_.residual) continue;
      double alpha_sum = 0;
      for (Index slot = 0; slot < in_.n_weights; ++slot) alpha_sum += in_.alpha[row * in_.n_weights + slot];
      add_scaled(mixed, -alpha_sum, space.x + r * block.stride, columns.count);
      std::copy_n(mixed, columns.count, in_.residual + row * in_.dim + columns.first);
    }
  }

  template <bool kWithError>
  void add_chart(const Group& group, Index next, const OutputBlock& block, float* mixed,
                 const Workspace& space) const {
    const Index dim = in_.dim, d = in_.chart_dim, width = block.columns.count;
    const Index at = group.chart * dim + block.columns.first, next_at = next * dim + block.columns.first;
    const Index first = group.places.first, n_pairs = group.places.count;
    const float* codes = centred_.data() + first * d;
    weights_.dec_bias.visit(
        [&](const auto* all) { load_straight(Block{all + at, 0, 1, width}, space.bias); });
    Prefetcher(weights_.dec_bias + next_at, width).fetch_all();
    Prefetcher prefetch(weights_.dec_weight + next_at * d, width * d);

    // For the block's columns from the c-th on.
    const auto finish_from = [&](Index c) INLINE_LAMBDA {
      return [floor = activation_floor(in_), rows = groups_.rows.data() + first,
              alpha = alpha_.data() + first, top = block.rows.first, stride = block.stride, mixed = mixed + c,
              x = space.x + c, bias = space.bias + c,
              squares = space.squares](Index out, Index lane, const auto& sums) INLINE_LAMBDA {
        const Vec offset = load(bias + lane), lowest = splat(floor);
        each_out(sums, [&](int o, Vec sum) INLINE_LAMBDA {
          const Index r = rows[out + o] - top;
          const Vec y = larger(lowest, sum + offset), weight = splat(alpha[out + o]);
          add_to(mixed + r * stride + lane, weight * y);
          if constexpr (kWithError) {
            const Vec difference = y - load(x + r * stride + lane);
            add_to(squares + (out + o) * kLanes, difference * difference);
          }
        });
      };
    };
    if (n_pairs == 1) {  // one row does not repay transposing the decoder
      weights_.dec_weight.visit([&](const auto* all) {
        dots({{codes, d, 1, d}, space.y, 0, 1}, Block{all + at * d, d, width, d}, {prefetch, {}});
      });
      const auto finish = finish_from(0);
      each_vector(width, [&](Index lane, Index count) INLINE_LAMBDA {
        const Vec sums[] = {load_first(space.y + lane, count)};
        finish(0, lane, sums);
      });
      return;
    }
    for (Index c = 0; c < width; c += kTile) {
      const Index n_columns = min(kTile, width - c);
      prefetch.fetch(ceil_div(n_columns * d * weights_.dec_weight.item_bytes(), 64));
      weights_.dec_weight.visit([&](const auto* all) {
        load_transposed(Block{all + (at + c) * d, d, n_columns, d}, space.decoder);
      });
      product<MultiplyAdd, 2, 4, 8, 16>({codes, d, 1, space.decoder, n_pairs, d, n_columns}, from_zero,
                                        finish_from(c));
    }
  }

  const MixForward& in_;
  const Team team_;
  const Charts<Array> weights_;
  const RowReader x_;
  const Groups groups_;
  const Buffer centred_;  // [place][d]: the codes less their origin
  const Buffer alpha_;    // [place]
};

}  // namespace fastatlas
