// What Python passes to each kernel: one 64-bit word a field, in order. Arrays are contiguous.
#pragma once

#include <cstdint>

namespace fastatlas {

using Index = std::int64_t;

struct MixInputs {
  Index n_rows, dim, n_charts, chart_dim;
  Index n_weights;  // of a row: m, or k when routed
  Index relu;
  Index bfloat16;           // the weights and their gradients are not floats; for few_rows.h alone
  const float* x;           // [N, D]
  const float* alpha;       // [N, n_weights]
  const Index* charts;      // [N, k], or null when dense
  const float* enc_weight;  // [m, d, D]
  const float* enc_bias;    // [m, d]
  const float* dec_weight;  // [m, D, d]
  const float* dec_bias;    // [m, D]
};

struct MixForward : MixInputs {
  float* x_hat;  // [N, D]
  float* error;  // [N], or null
  float* codes;  // laid out as in plan.h, or null when no backward follows
};

struct MixBackward : MixInputs {
  const float* codes;
  const float* grad_x_hat;  // [N, D]
  const float* grad_error;  // [N], or null
  float* grad_x;            // [N, D], or null; the tiled kernel leaves out the chart error's direct term
  float* grad_alpha;
  float* grad_enc_weight;
  float* grad_enc_bias;
  float* grad_dec_weight;
  float* grad_dec_bias;
};

struct OverlapForward {
  Index n_rows, n_charts;
  const float* alpha;  // [N, m]
  double* total;       // [m, m]
};

struct OverlapBackward {
  Index n_rows, n_charts;
  const float* alpha;  // [N, m]
  const float* grad;   // [m, m]
  float* grad_alpha;   // [N, m]
};

}  // namespace fastatlas
