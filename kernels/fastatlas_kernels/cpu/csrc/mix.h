// What the three kernels of the mix share. Each works in the frame, on rows (x - origin) / scale.
//
// Backward multiplies x_hat's gradient by the scale, and the chart error's by its square, as it reads them.
// That makes every gradient right but x's, which is divided by the scale as it is written.
#pragma once

#include <limits>

#include "rows.h"
#include "threads.h"

namespace fastatlas {

inline Team team_for(const MixInputs& in, Index n_threads) {
  return Team(n_threads, 2.0 * round_up(in.n_rows, kLanes) * in.n_weights * in.dim * in.chart_dim);
}

// The decoder's activation is max(floor, y), so that one kernel serves both.
inline float activation_floor(const MixInputs& in) {
  return in.relu ? 0 : -std::numeric_limits<float>::infinity();
}

inline Charts<Array> arrays_of(const Charts<void*>& given, Type type) {
  return {{given.enc_weight, type}, {given.enc_bias, type}, {given.dec_weight, type}, {given.dec_bias, type}};
}

// The chart error's factor from the frame to the data's units.
inline float error_unit(const MixInputs& in) { return scale_of(in) * scale_of(in); }

inline RowWriter x_hat_writer(const MixForward& in) {
  return {{in.x_hat, in.out_type}, in.dim, in.mask, in.origin, scale_of(in), {in.x, in.row_type}};
}

inline RowReader grad_x_hat_reader(const MixBackward& in) {
  return {{in.grad_x_hat, in.out_type}, in.dim, in.mask, nullptr, scale_of(in)};
}

inline RowReader grad_error_reader(const MixBackward& in) {
  return {{const_cast<float*>(in.grad_error), Type::kFloat32}, 1, in.mask, nullptr, error_unit(in)};
}

inline RowWriter grad_x_writer(const MixBackward& in) {
  return {{in.grad_x, in.row_type}, in.dim, in.mask, nullptr, 1 / scale_of(in), {in.grad_x_hat, in.out_type}};
}

// Dense given codes, and their gradient, as rows that are m d wide.
inline RowReader given_codes_reader(const MixInputs& in) {
  return {{in.given_codes, in.out_type}, in.n_charts * in.chart_dim, in.mask, nullptr, 1};
}

inline RowWriter grad_given_codes_writer(const MixBackward& in) {
  return {{in.grad_given_codes, in.out_type}, in.n_charts * in.chart_dim, in.mask, nullptr, 1, {}};
}

// The chart error depends on x directly too, through |y - x|^2. Adds that term to part of a row's gradient.
inline void add_error_gradient(const MixBackward& in, Index row, Range columns, float* grad_x) {
  if (!in.grad_error) return;
  const float factor = -2 * in.grad_error[row] * error_unit(in);
  add_scaled(grad_x, factor, in.residual + row * in.dim + columns.first, columns.count);
}

}  // namespace fastatlas
