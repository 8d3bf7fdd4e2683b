// The Python module. It links against neither libtorch nor OpenMP, and uses Python's stable ABI, so one
// build serves every version of both. setup.py compiles it once for each instruction set, named by MODULE.
#define Py_LIMITED_API 0x030B0000
#include <Python.h>

#include "features.h"
#include "gate_backward.h"
#include "layer.h"
#include "overlap.h"
#include "peak.h"

namespace fastatlas {
namespace {

template <class Kernel, class Arguments>
void run(const Arguments& in, Index n_threads) {
  Kernel(in, n_threads).run();
}

struct WithoutGil {
  PyThreadState* state = PyEval_SaveThread();
  ~WithoutGil() { PyEval_RestoreThread(state); }
};

// An integer's value, a tensor's address, or 0 for None.
Index word_of(PyObject* value) {
  if (value == Py_None) return 0;
  if (PyLong_Check(value)) return PyLong_AsLongLong(value);
  static PyObject* const data_ptr = PyUnicode_InternFromString("data_ptr");
  PyObject* address = PyObject_CallMethodObjArgs(value, data_ptr, nullptr);
  if (!address) return -1;
  const Index word = PyLong_AsLongLong(address);
  Py_DECREF(address);
  return word;
}

// The Python arguments are the thread count, then the fields of Arguments.
template <class Arguments, void (*kKernel)(const Arguments&, Index)>
PyObject* call(PyObject*, PyObject* given) {
  static_assert(sizeof(void*) == sizeof(Index));
  constexpr Py_ssize_t kWords = 1 + sizeof(Arguments) / sizeof(Index);
  if (PyTuple_Size(given) != kWords)
    return PyErr_Format(PyExc_TypeError, "expected %zd arguments, got %zd", kWords, PyTuple_Size(given));
  Index words[kWords];
  for (Py_ssize_t i = 0; i < kWords; ++i)
    if ((words[i] = word_of(PyTuple_GetItem(given, i))) == -1 && PyErr_Occurred()) return nullptr;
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
    {"gate_forward", call<GateForward, run<GateForwardKernel>>, METH_VARARGS, nullptr},
    {"gate_backward", call<GateBackward, run<GateBackwardKernel>>, METH_VARARGS, nullptr},
    {"mix_forward", call<MixForward, mix_forward>, METH_VARARGS, nullptr},
    {"mix_backward", call<MixBackward, mix_backward>, METH_VARARGS, nullptr},
    {"features_forward", call<FeaturesForward, features_forward>, METH_VARARGS, nullptr},
    {"features_backward", call<FeaturesBackward, run<FeaturesBackwardKernel>>, METH_VARARGS, nullptr},
    {"layer_forward", call<LayerForward, layer_forward>, METH_VARARGS, nullptr},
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
