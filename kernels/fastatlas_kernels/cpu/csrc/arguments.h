// What Python passes to each kernel. Every field is one 64-bit word, and arrays are contiguous.
// arguments.py lists the same fields in the same order, so change the two files together.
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

// A kernel sees (x - origin) / scale, and zeros in a masked row. The mask, origin and scale may be null.
struct FramedRows {
  Index n_rows, dim;
  Type row_type;        // of x and its gradient
  void* x;              // [N, D]
  const bool* mask;     // [N]
  const float* origin;  // [D]
  const float* scale;
};

enum class MixKernel : Index { kDense, kGrouped, kSmallDim, kIdentityOnAmx };

struct MixInputs : FramedRows {
  MixKernel kernel;
  Index n_charts, chart_dim;
  Index n_weights;  // the width of alpha: m, or k when routed
  Index relu;
  Type weight_type, out_type;  // out_type is that of x_hat and its gradient
  const float* alpha;          // [N, n_weights], zero in a masked row
  const Index* charts;         // [N, k], or null when dense
  Charts<void*> weights;
  const float* row_origin;   // [m, D], or null
  const float* code_origin;  // [m, d], null with row_origin
  // [N, n_weights, d] in out_type, or null. With these nothing is encoded: the encoders, the origins and the
  // gradients of x and of the encoders are null. So is x, unless the chart error or the mask needs it.
  void* given_codes;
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
  void* grad_given_codes;  // null if no codes were given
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

enum class ScreenKind : Index { kNone, kInt16, kBFloat16 };

// The 16-bit product by which a routed gate rules out most charts. The last four fields are for bfloat16.
struct ScreenInputs {
  ScreenKind kind;
  Index n_rows;    // in a block
  Index has_vnni;  // for integers
  void* rows;      // [n_rows, D], which the kernel writes
  void* weights;   // [m, D], which it writes too, unless they are the gate's own
  void* products;  // [n_rows, m]
  void* multiply;  // a Python function of n, which fills the first n rows of `products`
};

struct GateForward : GateInputs {
  ScreenInputs screen;
  float* entropy;         // [N], or null
  Index n_tracked;        // 0, or above top_k: the number of charts in a second softmax, for a tracker
  float* tracked_alpha;   // [N, n_tracked]
  Index* tracked_charts;  // [N, n_tracked]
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

// A whole layer in inference. The pointers to alpha and the charts are null, since nobody reads those.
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
  const float* alpha;       // [N, m]
  const float* grad_total;  // [m, m]
  float* grad_alpha;        // [N, m]
};

}  // namespace fastatlas
