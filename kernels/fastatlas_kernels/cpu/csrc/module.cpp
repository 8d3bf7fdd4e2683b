// The Python module. It links against neither libtorch nor OpenMP, and uses Python's stable ABI, so one
// build serves every version of both. setup.py compiles it once for each instruction set, named by MODULE.
#define Py_LIMITED_API 0x030B0000
#include <Python.h>

#include "decoder_backward.h"
#include "encoder_backward.h"
#include "few_rows.h"
#include "mix_forward.h"
#include "overlap.h"
#include "peak.h"
#include "small_dim.h"

namespace fastatlas {
namespace {

void tiled_forward(const MixForward& in, Index n_threads) { MixForwardKernel(in, n_threads).run(); }

void tiled_backward(const MixBackward& in, Index n_threads) {
  const Plan plan(in);
  const Team team = team_for(in, n_threads);
  const Buffer grad_codes(plan.codes_offset(plan.n_tiles()));
  DecoderBackwardKernel(in, plan, grad_codes.data()).run(team);
  EncoderBackwardKernel(in, plan, grad_codes.data()).run(team);
}

void few_rows_forward(const MixForward& in, Index n_threads) { FewRowsKernel(in, n_threads).forward(in); }
void few_rows_backward(const MixBackward& in, Index n_threads) { FewRowsKernel(in, n_threads).backward(in); }

void small_dim_forward(const MixForward& in, Index n_threads) {
  with_small_dim_kernel(in, [&](auto kernel) { kernel.forward(in, n_threads); });
}
void small_dim_backward(const MixBackward& in, Index n_threads) {
  with_small_dim_kernel(in, [&](auto kernel) { kernel.backward(in, n_threads); });
}

struct WithoutGil {
  PyThreadState* state = PyEval_SaveThread();
  ~WithoutGil() { PyEval_RestoreThread(state); }
};

// The Python arguments are the thread count, then the fields of Arguments.
template <class Arguments, void (*kKernel)(const Arguments&, Index)>
PyObject* call(PyObject*, PyObject* given) {
  static_assert(sizeof(void*) == sizeof(Index));
  constexpr Py_ssize_t kWords = 1 + sizeof(Arguments) / sizeof(Index);
  if (PyTuple_Size(given) != kWords)
    return PyErr_Format(PyExc_TypeError, "expected %zd integers, got %zd", kWords, PyTuple_Size(given));
  Index words[kWords];
  for (Py_ssize_t i = 0; i < kWords; ++i) words[i] = PyLong_AsLongLong(PyTuple_GetItem(given, i));
  if (PyErr_Occurred()) return nullptr;
  Arguments arguments;
  std::memcpy(&arguments, words + 1, sizeof arguments);
  try {
    const WithoutGil released;
    kKernel(arguments, words[0]);
  } catch (const std::out_of_range& error) {
    return PyErr_Format(PyExc_IndexError, "%s", error.what());
  } catch (const std::bad_alloc&) {
    return PyErr_NoMemory();
  }
  return Py_BuildValue("");
}

PyObject* use_openmp(PyObject*, PyObject* address) {
  openmp_parallel = reinterpret_cast<decltype(openmp_parallel)>(PyLong_AsVoidPtr(address));
  return PyErr_Occurred() ? nullptr : Py_BuildValue("");
}

PyMethodDef methods[] = {
    {"tiled_forward", call<MixForward, tiled_forward>, METH_VARARGS, nullptr},
    {"tiled_backward", call<MixBackward, tiled_backward>, METH_VARARGS, nullptr},
    {"few_rows_forward", call<MixForward, few_rows_forward>, METH_VARARGS, nullptr},
    {"few_rows_backward", call<MixBackward, few_rows_backward>, METH_VARARGS, nullptr},
    {"small_dim_forward", call<MixForward, small_dim_forward>, METH_VARARGS, nullptr},
    {"small_dim_backward", call<MixBackward, small_dim_backward>, METH_VARARGS, nullptr},
    {"overlap_forward", call<OverlapForward, overlap_forward>, METH_VARARGS, nullptr},
    {"overlap_backward", call<OverlapBackward, overlap_backward>, METH_VARARGS, nullptr},
    {"multiply_add_loop", call<MultiplyAddLoop, multiply_add_loop>, METH_VARARGS, nullptr},
    {"use_openmp", use_openmp, METH_O, nullptr},
    {},
};

}  // namespace
}  // namespace fastatlas

#define DEFINE_MODULE(name)                                                                  \
  PyMODINIT_FUNC PyInit_##name() {                                                           \
    static PyModuleDef module{PyModuleDef_HEAD_INIT, #name, nullptr, 0, fastatlas::methods}; \
    return PyModule_Create(&module);                                                         \
  }
#define DEFINE_EXPANDED(name) DEFINE_MODULE(name)
DEFINE_EXPANDED(MODULE)
