// What Python passes to each kernel: one 64-bit word a field, in order. Arrays are contiguous.
#pragma once

#include <cstdint>

namespace fastatlas {

using Index = std::int64_t;

enum class Type : Index { kFloat32, kFloat16, kBFloat16 };

// The parameters of all m charts, or their gradients.
template <class Pointer>
struct Charts {
  Pointer enc_weight;  // [m, d, D]
  Pointer enc_bias;    // [m, d]
  Pointer dec_weight;  // [m, D, d]
  Pointer dec_bias;    // [m, D]
};

// A kernel sees (x - origin) / scale, and zeros in a masked row. Each of the three may be null.
struct FramedRows {
  Index n_rows, dim;
  Type row_type;        // of x and its gradient
  void* x;              // [N, D]
  const bool* mask;     // [N]
  const float* origin;  // [D]
  const float* scale;
};

enum class MixKernel : Index { kDense, kGrouped, kSmallDim };

struct MixInputs : FramedRows {
  MixKernel kernel;
  Index n_charts, chart_dim;
  Index n_weights;  // of a row: m, or k when routed
  Index relu;
  Type weight_type, out_type;  // the second of x_hat and its gradient
  const float* alpha;          // [N, n_weights], zero in a masked row
  const Index* charts;         // [N, k], or null when dense
  Charts<void*> weights;
  const float* row_origin;   // [m, D], or null
  const float* code_origin;  // [m, d], null with row_origin
};

struct MixForward : MixInputs {
  void* x_hat;      // [N, D]
  float* error;     // [N], or null
  float* codes;     // in the kernel's own layout, or null when no backward follows
  float* residual;  // [N, D]: sum_i alpha_i (y_i - x) in the frame, or null
};

struct MixBackward : MixInputs {
  const float *codes, *residual;
  void* grad_x_hat;         // [N, D]
  const float* grad_error;  // [N], or null
  void* grad_x;             // [N, D], or null
  float* grad_alpha;
  Charts<void*> grads;
};

// The logits are weight . row + bias or, with a temperature T, (2 weight . row - |weight|^2) / T + bias.
struct GateInputs : FramedRows {
  Index n_charts;
  Index top_k;  // 0 when dense
  Type weight_type;
  void* weight;  // [m, D]
  void* bias;    // [m], or null
  const float* temperature;
  float* alpha;   // [N, m] or [N, k]; forward writes these two
  Index* charts;  // [N, k], or null when dense
};

struct GateForward : GateInputs {
  float* entropy;  // [N], or null
  void* kept_x;    // a copy of x, or null
};

struct GateBackward : GateInputs {
  const float* grad_alpha;
  const float* grad_entropy;  // [N], or null
  void* grad_x;               // [N, D], or null
  void *grad_weight, *grad_bias;
};

// The encoder is a routed gate on float32 rows, whose alpha and charts are the values and their indices.
struct FeaturesForward : GateForward {
  void* dec_weight;  // [F, D]
  float* y;          // [N, D]
};

struct FeaturesBackward : GateInputs {
  void* dec_weight;
  const float* grad_y;
  const float* grad_values;  // [N, k], or null
  float* grad_x;             // [N, D], or null
  void *grad_enc_weight, *grad_enc_bias, *grad_dec_weight;
};

// A whole layer in inference. Its alpha and charts are not wanted, and are given as null.
struct LayerForward {
  GateForward gate;
  MixForward mix;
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
