// Inside a deferring block, a signal's Python handler is wrapped in one that checks a flag. Python
// runs no handler in the middle of this code, so entering and leaving a block cannot be cut short.
#include "ops/signals.h"

#include <signal.h>

#include <array>
#include <optional>
#include <utility>

namespace zogx::ops {
namespace {

namespace py = pybind11;

// Ctrl-C is wrapped first, and is unwrapped and handled last, so that its exception prevails.
constexpr std::array kSignals{SIGINT, SIGTERM, SIGALRM};

// Python runs handlers on the main thread, so that thread's values are the ones that count.
thread_local bool defers = false;
// For each deferred signal, a tuple of its handler and the handler's arguments.
thread_local std::array<PyObject*, kSignals.size()> pending{};

py::handle get_handler, set_handler;  // of the module _signal, which makes no enums as signal does

PyObject* on_signal(PyObject* original, PyObject* arguments) {
  const bool is_call =
      PyTuple_GET_SIZE(arguments) == 2 && PyLong_Check(PyTuple_GET_ITEM(arguments, 0));
  for (size_t i = 0; defers && is_call && i < kSignals.size(); ++i) {
    if (PyLong_AsLong(PyTuple_GET_ITEM(arguments, 0)) != kSignals[i]) continue;
    Py_XSETREF(pending[i], PyTuple_Pack(2, original, arguments));
    return pending[i] ? Py_NewRef(Py_None) : nullptr;
  }
  return PyObject_CallObject(original, arguments);
}
PyMethodDef wrapper_method{"deferring_handler", on_signal, METH_VARARGS, nullptr};

// Takes the error that Python has set, with any earlier one as its context.
void note(std::optional<py::error_already_set>& error) {
  py::error_already_set newer;
  if (error && !error->value().is(newer.value()))
    PyException_SetContext(newer.value().ptr(), error->value().inc_ref().ptr());
  error = std::move(newer);
}

// Runs all deferred handlers, and then raises the last error.
void handle_pending_signals(std::optional<py::error_already_set> error = {}) {
  for (size_t i = kSignals.size(); i-- > 0;) {
    if (!pending[i]) continue;
    const auto call = py::reinterpret_steal<py::tuple>(std::exchange(pending[i], nullptr));
    if (!py::reinterpret_steal<py::object>(PyObject_CallObject(call[0].ptr(), call[1].ptr())))
      note(error);
  }
  if (error) throw *error;
}

// Sets the function that Python calls for a signal, and keeps what the system calls. Python alone
// would overwrite both. That would drop a handler that was installed in C, as faulthandler's is,
// and the flags that signal.siginterrupt and asyncio set. It returns false with an error set.
bool set_python_handler(int number, PyObject* handler) {
  struct sigaction action;
  sigaction(number, nullptr, &action);
  PyObject* old = PyObject_CallFunction(set_handler.ptr(), "iO", number, handler);
  sigaction(number, &action, nullptr);
  Py_XDECREF(old);
  return old != nullptr;
}

bool is_main_thread() {
  static const py::handle main_thread =
      py::module_::import("threading").attr("main_thread").cast<py::object>().release();
  return main_thread().attr("ident").cast<unsigned long>() == PyThread_get_thread_ident();
}

class Deferred {
 public:
  void enter() {
    before_ = std::exchange(defers, true);
    try {
      for (size_t i = 0; i < kSignals.size() && wrap(i); ++i) continue;
    } catch (...) {
      exit();
      throw;
    }
  }

  void exit() {
    std::optional<py::error_already_set> error;
    for (size_t i = kSignals.size(); i-- > 0;) {
      const py::object wrapper = std::move(wrappers_[i]);
      // The user may have set another handler since. Setting one runs those that are due, which may
      // raise, so it gets a second try.
      for (int tries = 0; wrapper && tries < 2 && get_handler(kSignals[i]).is(wrapper); ++tries) {
        if (set_python_handler(kSignals[i], PyCFunction_GET_SELF(wrapper.ptr()))) break;
        note(error);
      }
    }
    defers = before_;
    if (!defers) return handle_pending_signals(error);
    if (error) throw *error;
  }

 private:
  // Returns false off the main thread, which alone gets signals and may set their handlers.
  bool wrap(size_t i) {
    const py::object handler = get_handler(kSignals[i]);
    PyObject* original = handler.ptr();
    const bool is_wrapped =
        PyCFunction_Check(original) && PyCFunction_GET_FUNCTION(original) == on_signal;
    if (is_wrapped || !PyCallable_Check(original)) return true;
    wrappers_[i] = py::reinterpret_steal<py::object>(PyCFunction_New(&wrapper_method, original));
    if (wrappers_[i] && set_python_handler(kSignals[i], wrappers_[i].ptr())) return true;
    py::error_already_set error;
    if (error.matches(PyExc_ValueError) && !is_main_thread()) return false;
    throw error;
  }

  bool before_ = false;
  std::array<py::object, kSignals.size()> wrappers_;
};

class Allowed {
 public:
  void enter() {
    handle_pending_signals();
    before_ = std::exchange(defers, false);
  }
  void exit() { defers = before_; }

 private:
  bool before_ = false;
};

template <class Block>
void define_block(py::module_& module, const char* name) {
  py::class_<Block>(module, name)
      .def(py::init())
      .def("__enter__", &Block::enter)
      .def("__exit__", [](Block& block, py::handle, py::handle, py::handle) { block.exit(); });
}

}  // namespace

void define_signal_blocks(py::module_& module) {
  const py::module_ signals = py::module_::import("_signal");
  get_handler = py::object(signals.attr("getsignal")).release();
  set_handler = py::object(signals.attr("signal")).release();
  define_block<Deferred>(module, "signals_deferred");
  define_block<Allowed>(module, "signals_allowed");
  module.def("handle_pending_signals", [] { handle_pending_signals(); });
}

}  // namespace zogx::ops
