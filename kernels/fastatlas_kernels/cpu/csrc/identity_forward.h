// x_hat in bfloat16 for many dense rows with identity decoders, as two matmuls on AMX. It serves inference.
//
//   weighted = [ alpha_i (relu(We_i x + be_i) - code_origin_i) for each chart i,  alpha ]     [N, m d + m]
//   x_hat    = weighted [ Wd_1 ... Wd_m,  bd_1 ... bd_m ]^T
//
// With no ReLU after the decoders, the second matmul also sums over the charts. Only the matmuls' operands
// are rounded to bfloat16. A task takes some rows through both, so their weighted codes never leave L2.
#pragma once

#include "amx.h"
#include "mix.h"

#if defined(FASTATLAS_AMX)

namespace fastatlas {

class IdentityForwardKernel {
 public:
  IdentityForwardKernel(const MixForward& in, Index n_threads)
      : in_(in),
        team_(team_for(in, n_threads)),
        weights_(arrays_of(in.weights, in.weight_type)),
        n_codes_(in.n_charts * in.chart_dim),
        padded_codes_(round_up(n_codes_, kSide)),
        encoders_(n_codes_, in.dim),
        decoders_(in.dim, padded_codes_ + in.n_charts),
        enc_bias_(padded_codes_) {}

  void run() const {
    if (in_.n_rows == 0) return;
    const Index code_strips = padded_codes_ / kSide;
    team_.run(code_strips + ceil_div(in_.dim, kSide), [&](Index strip) {
      if (strip < code_strips)
        pack_encoders(nth_range(strip, kSide, n_codes_));
      else
        pack_decoders(nth_range(strip - code_strips, kSide, in_.dim));
    });
    const Index in_cache = fit_in_l2((in_.dim + padded_codes_ + in_.n_charts) / 2, 4);
    const Index step = even_step(in_.n_rows, min(in_cache, ceil_div(in_.n_rows, wanted_tasks())), kSide);
    team_.run(ceil_div(in_.n_rows, step), [&](Index task) { run_rows(nth_range(task, step, in_.n_rows)); });
  }

 private:
  static constexpr Index kSide = amx::kSide;
  static constexpr Index kRowsAhead = 2;  // of x, that are prefetched

  // Fills a block with the items of `from`, row by row.
  static void copy_rounded(Array from, const Block<BFloat16> to) {
    from.visit([=](const auto* items) INLINE_LAMBDA {
      for (Index r = 0; r < to.n_rows; ++r, items += to.n_columns)
        each_vector(to.n_columns, [=](Index i, Index n) INLINE_LAMBDA {
          if constexpr (std::is_same_v<decltype(items), const BFloat16*>)
            store_shorts(to.row(r) + i, load_shorts(items + i, n), n);
          else
            store_first(to.row(r) + i, load_first(items + i, n), n);
        });
    });
  }

  // Also folds the rows' origins into the biases, with the weights as they were rounded.
  void pack_encoders(Range codes) const {
    const Index dim = in_.dim;
    float* bias = enc_bias_.data() + codes.first;
    std::fill_n(bias, kSide, 0.0f);
    (weights_.enc_bias + codes.first).read(codes.count, bias);
    encoders_.pack(codes.first, [&](const Block<BFloat16> strip) {
      for (Index i = 0; i < codes.count; ++i) {
        copy_rounded(weights_.enc_weight + (codes.first + i) * dim, {strip.row(i), dim, 1, dim});
        if (!in_.row_origin) continue;
        const float* origin = in_.row_origin + (codes.first + i) / in_.chart_dim * dim;
        Vec offset{};
        each_vector(dim, [&](Index k, Index n) INLINE_LAMBDA {
          offset += load_first(strip.row(i) + k, n) * load_first(origin + k, n);
        });
        bias[i] -= sum_lanes(offset);
      }
    });
  }

  void pack_decoders(Range columns) const {
    const Index chart_dim = in_.chart_dim;
    decoders_.pack(columns.first, [&](const Block<BFloat16> strip) {
      const Range outs{0, columns.count};
      for (Index chart = 0; chart < in_.n_charts; ++chart) {
        const Index first = chart * in_.dim + columns.first;
        copy_rounded(weights_.dec_weight + first * chart_dim,
                     block_of(strip.first, strip.stride, outs, {chart * chart_dim, chart_dim}));
        copy_rounded(weights_.dec_bias + first,
                     block_of(strip.first, strip.stride, outs, {padded_codes_ + chart, 1}));
      }
    });
  }

  void run_rows(Range rows) const {
    amx::PackedRows x(in_.dim), weighted(padded_codes_ + in_.n_charts);
    float* row;
    take_scratch(
        {{x.memory, x.floats(rows.count)}, {weighted.memory, weighted.floats(rows.count)}, {row, in_.dim}});
    // A block's rows past the last may hold anything, since their sums are not used.
    const RowReader reader = RowReader::of(in_);
    const float* alpha = in_.alpha + rows.first * in_.n_charts;
    for (Index r = 0; r < rows.count; ++r) {
      if (r + kRowsAhead < rows.count)
        reader.prefetcher(rows.first + r + kRowsAhead, {0, in_.dim}).fetch_all();
      reader.read(rows.first + r, {0, in_.dim}, row);
      x.write(r, 0, row, in_.dim);
      weighted.write(r, padded_codes_, alpha + r * in_.n_charts, in_.n_charts);
    }

    const amx::Registers registers;
    for (Index code = 0; code < n_codes_; code += kSide) encode(x, alpha, rows.count, code, weighted);
    for (Index column = 0; column < in_.dim; column += kSide) decode(weighted, rows, column);
    x_hat_writer(in_).pass_masked(rows, {0, in_.dim});
  }

  // Turns the encoders' sums into weighted codes, for the 16 codes from `first` on.
  class Weighting {
   public:
    Weighting(const MixInputs& in, const float* enc_bias, Index first)
        : first_chart_(first / in.chart_dim),
          codes_(first_lanes(max(0, in.n_charts * in.chart_dim - first))),
          charts_(first_lanes(max(0, in.n_charts - first_chart_))),
          bias_(load(enc_bias + first)),
          origin_(in.code_origin ? _mm512_maskz_loadu_ps(codes_, in.code_origin + first) : Vec{}) {
      const Vec lanes{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
      chart_of_lane_ = _mm512_cvttps_epi32((lanes + float(first % in.chart_dim)) / float(in.chart_dim));
    }

    // `alpha` is the row's. Lanes past the last code are zero.
    INLINE Vec operator()(Vec sums, const float* alpha) const {
      const Vec nearby = _mm512_maskz_loadu_ps(charts_, alpha + first_chart_);
      const Vec weights = _mm512_permutexvar_ps(chart_of_lane_, nearby);
      return _mm512_maskz_mul_ps(codes_, weights, larger(Vec{}, sums + bias_) - origin_);
    }

   private:
    Index first_chart_;
    __mmask16 codes_,
        charts_;  // the lanes that have a code, and those that have a chart from first_chart_ on
    Vec bias_, origin_;
    __m512i chart_of_lane_;  // counted from first_chart_
  };

  // The 32 weighted codes from `code` on.
  void encode(const amx::PackedRows x, const float* alpha, Index n_rows, Index code,
              const amx::PackedRows weighted) const {
    const Weighting first(in_, enc_bias_.data(), code), second(in_, enc_bias_.data(), code + amx::kHalf);
    const Index n_charts = in_.n_charts;
    amx::multiply(x, n_rows, encoders_, code, [=](Index row, amx::Step sums) INLINE_LAMBDA {
      const float* own = alpha + row * n_charts;
      amx::store_rounded(weighted.at(row, code), {first(sums.first, own), second(sums.second, own)});
    });
  }

  // The 32 columns of x_hat from `column` on.
  void decode(const amx::PackedRows weighted, Range rows, Index column) const {
    const Index dim = in_.dim, count = dim - column;
    const amx::Step origin = in_.origin ? amx::load_step(in_.origin + column, count) : amx::Step{};
    const Vec scale = splat(scale_of(in_));
    BFloat16* x_hat = static_cast<BFloat16*>(in_.x_hat) + rows.first * dim + column;
    amx::multiply(weighted, rows.count, decoders_, column, [=](Index row, amx::Step sums) INLINE_LAMBDA {
      const amx::Step values{sums.first * scale + origin.first, sums.second * scale + origin.second};
      amx::store_rounded(x_hat + row * dim, values, count);
      __builtin_prefetch(x_hat + row * dim + 2 * kSide, /*for writing*/ 1, /*into L2*/ 2);
    });
  }

  const MixForward& in_;
  const Team team_;
  const Charts<Array> weights_;
  const Index n_codes_, padded_codes_;
  const amx::PackedWeights encoders_, decoders_;
  const Buffer enc_bias_;  // float32, with the origins folded in
};

}  // namespace fastatlas

#endif
