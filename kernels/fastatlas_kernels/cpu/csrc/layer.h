// The mix by whichever kernel was chosen, and the gate and the mix in one call.
#pragma once

#include "decoder_backward.h"
#include "dense_forward.h"
#include "gate_forward.h"
#include "grouped_backward.h"
#include "grouped_forward.h"
#include "identity_forward.h"
#include "linear_backward.h"
#include "small_dim.h"

namespace fastatlas {

// Inference holds alpha and the codes for one chunk of rows at a time.
inline Index chunk_rows(Index floats_per_row) {
  constexpr Index kChunkFloats = 8 << 20;  // more takes memory; fewer reads the weights more often
  return round_up(ceil_div(kChunkFloats, floats_per_row), kTile);
}

inline void restrict_to_rows(FramedRows& in, Range rows) {
  in.n_rows = rows.count;
  if (in.x) in.x = (Array{in.x, in.row_type} + rows.first * in.dim).data;
  if (in.mask) in.mask += rows.first;
}

inline MixForward chunk_of(MixForward in, Range rows) {
  restrict_to_rows(in, rows);
  in.x_hat = (Array{in.x_hat, in.out_type} + rows.first * in.dim).data;
  if (in.alpha) in.alpha += rows.first * in.n_weights;
  if (in.charts) in.charts += rows.first * in.n_weights;
  if (in.error) in.error += rows.first;
  if (in.residual) in.residual += rows.first * in.dim;
  if (in.given_codes)
    in.given_codes = (Array{in.given_codes, in.out_type} + rows.first * in.n_weights * in.chart_dim).data;
  return in;
}

inline void run_mix_kernel(const MixForward& in, Index n_threads) {
  if (in.kernel == MixKernel::kDense) return DenseForwardKernel(in, n_threads).run();
  if (in.kernel == MixKernel::kGrouped) return GroupedForwardKernel(in, n_threads).run();
#if defined(FASTATLAS_AMX)
  if (in.kernel == MixKernel::kIdentityOnAmx) return IdentityForwardKernel(in, n_threads).run();
#endif
  with_small_dim_kernel(in, [&](auto kernel) { kernel.forward(in, n_threads); });
}

inline void mix_forward(const MixForward& in, Index n_threads) {
  const Index n_codes = in.n_weights * in.chart_dim;
  const bool holds_codes =
      in.kernel == MixKernel::kGrouped || n_codes > DenseForwardKernel::kMostCodesInScratch;
  if (in.codes || !holds_codes) return run_mix_kernel(in, n_threads);
  const Index step = chunk_rows(n_codes);
  for (Index i = 0; i * step < in.n_rows; ++i)
    run_mix_kernel(chunk_of(in, nth_range(i, step, in.n_rows)), n_threads);
}

inline void dense_backward(const MixBackward& in, Index n_threads) {
  const Team team = team_for(in, n_threads);
  const Index n_codes = in.n_charts * in.chart_dim;
  const FoldedWeights weights(in, team);
  const FoldedGradients grads(in);
  const Buffer grad_codes(round_up(in.n_rows, kTile) * n_codes);
  DecoderBackwardKernel(in, weights, grads, grad_codes.data()).run(team);
  const auto add_error_term = [&](Index row, Range columns, float* grad_x) {
    add_error_gradient(in, row, columns, grad_x);
  };
  const Array encoders{weights.enc_weight, Type::kFloat32};
  const LinearBackward encoder_backward{/*n_rows=*/in.n_rows,
                                        /*dim=*/in.dim,
                                        /*n_outs=*/n_codes,
                                        /*grads=*/grad_codes.data(),
                                        /*x=*/RowReader::of(in),
                                        /*weight=*/encoders,
                                        /*grad_weight=*/grads.enc_weight,
                                        /*grad_x=*/grad_x_writer(in),
                                        /*adjust_grad_x=*/add_error_term};
  encoder_backward.run(team);
  grads.unfold(team);
}

inline void dense_backward_to_given_codes(const MixBackward& in, Index n_threads) {
  const Team team = team_for(in, n_threads);
  const FoldedWeights weights(in, team);
  const FoldedGradients grads(in);
  DecoderBackwardKernel(in, weights, grads, /*grad_codes=*/nullptr).run(team);
  grads.unfold(team);
}

inline void mix_backward(const MixBackward& in, Index n_threads) {
  if (in.kernel == MixKernel::kDense)
    return in.given_codes ? dense_backward_to_given_codes(in, n_threads) : dense_backward(in, n_threads);
  if (in.kernel == MixKernel::kGrouped) return GroupedBackwardKernel(in, n_threads).run();
  with_small_dim_kernel(in, [&](auto kernel) { kernel.backward(in, n_threads); });
}

// At small D, writing alpha and reading it again would be half the work, so there it stays in L1.
inline void layer_forward(const LayerForward& given, Index n_threads) {
  const GateForward& gate = given.gate;
  const MixForward& mix = given.mix;
  if (mix.kernel == MixKernel::kSmallDim) {
    const FoldedWeights weights(mix, Team(1, 0));
    return with_small_dim_kernel(mix, [&](auto kernel) {
      GateForwardKernel(gate, n_threads).run([&](Range rows, const float* alpha) {
        kernel.forward_tile(mix, weights, rows, alpha);
      });
    });
  }
  const Index step = min(chunk_rows(mix.n_weights), mix.n_rows);
  const Buffer alpha(step * mix.n_weights);
  std::vector<Index> charts(step * gate.top_k);
  for (Index i = 0; i * step < mix.n_rows; ++i) {
    const Range rows = nth_range(i, step, mix.n_rows);
    GateForward gate_chunk = gate;
    restrict_to_rows(gate_chunk, rows);
    MixForward mix_chunk = chunk_of(mix, rows);
    gate_chunk.alpha = alpha.data();
    gate_chunk.charts = gate.top_k ? charts.data() : nullptr;
    mix_chunk.alpha = gate_chunk.alpha;
    mix_chunk.charts = gate_chunk.charts;
    GateForwardKernel(gate_chunk, n_threads).run();
    mix_forward(mix_chunk, n_threads);
  }
}

}  // namespace fastatlas
