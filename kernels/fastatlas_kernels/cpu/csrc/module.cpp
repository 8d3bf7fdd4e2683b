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

// Thrown once Python has raised an exception, which stays set.
struct PythonError {};

// An integer's value, a function's or a tensor's address, or 0 for None.
Index word_of(PyObject* value) {
  if (value == Py_None) return 0;
  if (PyLong_Check(value)) return PyLong_AsLongLong(value);
  if (PyCallable_Check(value)) return reinterpret_cast<Index>(value);
  static PyObject* const data_ptr = PyUnicode_InternFromString("data_ptr");
  PyObject* address = PyObject_CallMethodObjArgs(value, data_ptr, nullptr);
  if (!address) return -1;
  const Index word = PyLong_AsLongLong(address);
  Py_DECREF(address);
  return word;
}

// The fields of a tuple, as the words of a struct. A nested tuple's fields take its place.
template <Py_ssize_t kCapacity>
struct StructWords {
  Index words[kCapacity];
  Py_ssize_t count = 0;  // of the fields seen, which may be more than were stored

  // Returns false if Python raised an exception.
  bool append(PyObject* tuple) {
    const Py_ssize_t size = PyTuple_Size(tuple);
    for (Py_ssize_t i = 0; i < size; ++i) {
      PyObject* field = PyTuple_GetItem(tuple, i);
      if (PyTuple_Check(field)) {
        if (!append(field)) return false;
        continue;
      }
      const Index word = word_of(field);
      if (word == -1 && PyErr_Occurred()) return false;
      if (count < kCapacity) words[count] = word;
      ++count;
    }
    return true;
  }
};

// The Python arguments are the thread count, and a tuple from arguments.py.
template <class Arguments, void (*kKernel)(const Arguments&, Index)>
PyObject* call(PyObject*, PyObject* given) {
  static_assert(sizeof(void*) == sizeof(Index));
  constexpr Py_ssize_t kWords = 1 + sizeof(Arguments) / sizeof(Index);
  StructWords<kWords> read;
  if (!read.append(given)) return nullptr;
  if (read.count != kWords)
    return PyErr_Format(PyExc_TypeError,
                        "the C++ kernel takes %zd values, got %zd: rebuild it with `pip install -e .`",
                        kWords, read.count);
  const Index n_threads = read.words[0];
  Arguments arguments;
  std::memcpy(&arguments, read.words + 1, sizeof arguments);
  try {
    const WithoutGil released;
    kKernel(arguments, n_threads);
  } catch (const std::out_of_range& error) {
    return PyErr_Format(PyExc_IndexError, "%s", error.what());
  } catch (const std::bad_alloc&) {
    return PyErr_NoMemory();
  } catch (const PythonError&) {
    return nullptr;
  }
  return Py_BuildValue("");
}

PyObject* use_openmp(PyObject*, PyObject* address) {
  openmp_parallel = reinterpret_cast<decltype(openmp_parallel)>(PyLong_AsVoidPtr(address));
  return PyErr_Occurred() ? nullptr : Py_BuildValue("");
}

PyObject* enable_amx(PyObject*, PyObject*) { return PyBool_FromLong(amx::enable()); }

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
    {"enable_amx", enable_amx, METH_NOARGS, nullptr},
    {"use_openmp", use_openmp, METH_O, nullptr},
    {},
};

}  // namespace

// Only the thread that entered the kernel may call this.
void call_python(void* function, Index argument) {
  const PyGILState_STATE state = PyGILState_Ensure();
  PyObject* result = PyObject_CallFunction(static_cast<PyObject*>(function), "n", Py_ssize_t(argument));
  const bool raised = !result;
  Py_XDECREF(result);
  PyGILState_Release(state);
  if (raised) throw PythonError{};
}

}  // namespace fastatlas

#define DEFINE_MODULE(name)                                                                  \
  PyMODINIT_FUNC PyInit_##name() {                                                           \
    static PyModuleDef module{PyModuleDef_HEAD_INIT, #name, nullptr, 0, fastatlas::methods}; \
    return PyModule_Create(&module);                                                         \
  }
#define DEFINE_EXPANDED(name) DEFINE_MODULE(name)
DEFINE_EXPANDED(MODULE)
