#include "ops/direct.h"

#include <variant>

#include "ops/host.h"
#include "ops/operators.h"

namespace zogx::ops {
namespace {

namespace py = pybind11;

// What `connect` got from zogx/_utils/torch_private.py. It is never freed, as modules are not.
struct Torch {
  py::tuple plain_classes;
  py::tuple probes;  // functions that return true while the dispatcher has a part to play
  py::object increment_version, out_of_memory;
  size_t keys_at;     // where a TensorImpl has its dispatch keys
  uint64_t negative;  // the key of a view whose values the dispatcher would negate
  PyObject* (*wrap)(AtenTensorHandle);
  py::dict distributions;
};
const Torch* torch_ = nullptr;
constexpr size_t kLargestImpl = 256;  // bytes

// A Python tensor holds its C++ tensor right after the object's header. `connect` checks that.
AtenTensorHandle handle_of(PyObject* tensor) {
  return reinterpret_cast<AtenTensorHandle>(tensor + 1);
}

const char* impl_of(PyObject* tensor) { return load_unaligned<const char*>(handle_of(tensor)); }

py::object checked(PyObject* result) {
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

bool is_dispatcher_idle() {
  if (!torch_) return false;
  for (const py::handle probe : torch_->probes) {
    if (PyObject_IsTrue(checked(PyObject_CallNoArgs(probe.ptr())).ptr())) return false;
  }
  return true;
}

bool is_sequence(PyObject* x) { return PyList_CheckExact(x) || PyTuple_CheckExact(x); }

// Converts arguments. Each `read` returns false for a value that it does not take as it is.
class Reader {
 public:
  static bool read(PyObject* x, int64_t& to) {
    int overflow = 1;
    if (PyLong_CheckExact(x)) to = PyLong_AsLongLongAndOverflow(x, &overflow);
    return !overflow;
  }
  static bool read(PyObject* x, double& to) {
    if (PyFloat_CheckExact(x)) to = PyFloat_AS_DOUBLE(x);
    return PyFloat_CheckExact(x);
  }
  static bool read(PyObject* x, bool& to) {
    to = x == Py_True;
    return PyBool_Check(x);
  }
  static bool read(PyObject* x, Ref& to) {
    PyObject *type = reinterpret_cast<PyObject*>(Py_TYPE(x)), *plain = torch_->plain_classes.ptr();
    if (type != PyTuple_GET_ITEM(plain, 0) && type != PyTuple_GET_ITEM(plain, 1)) return false;
    to = handle_of(x);
    return !(load_unaligned<uint64_t>(impl_of(x) + torch_->keys_at) & torch_->negative);
  }
  static bool read(PyObject* x, MaybeTensor& to) { return x == Py_None || read(x, to.emplace()); }

  template <class T>
  bool read(PyObject* x, std::vector<T>& to) {
    if (!is_sequence(x)) return false;
    // Another thread may change the list while the operator runs.
    if (std::is_same_v<T, Ref> && PyList_CheckExact(x) && PyList_GET_SIZE(x)) {
      x = kept_.emplace_back(checked(PyList_AsTuple(x))).ptr();
    }
    to.resize(PySequence_Fast_GET_SIZE(x));
    for (size_t i = 0; i < to.size(); ++i) {
      if (!read(PySequence_Fast_GET_ITEM(x, i), to[i])) return false;
    }
    return true;
  }

 private:
  std::vector<py::object> kept_;
};

py::object written(std::monostate) { return py::none(); }
py::object written(double number) { return py::float_(number); }
py::object written(const Tensor& tensor) { return checked(torch_->wrap(tensor.get())); }
py::object written(const std::vector<Tensor>& tensors) {
  py::list list(tensors.size());
  for (size_t i = 0; i < tensors.size(); ++i) list[i] = written(tensors[i]);
  return list;
}
template <class... Parts>
py::object written(const std::tuple<Parts...>& parts) {
  return std::apply([](const auto&... part) { return py::make_tuple(written(part)...); }, parts);
}

// Runs work() without the GIL. Returns its result, or null if it refused its arguments.
template <class Work>
py::object unless_refused(const Work& work) {
  const auto released = [&] {
    const py::gil_scoped_release release;
    if constexpr (std::is_void_v<decltype(work())>) {
      work();
      return std::monostate{};
    } else {
      return work();
    }
  };
  try {
    return written(released());
  } catch (const Refusal&) {
    return {};
  }
}

// A refusal takes three microseconds, so the usual reasons for one are looked for first.
template <class T>
bool suits_host(const T& value) {
  if constexpr (std::is_same_v<T, Ref>) {
    int32_t device;
    bool is_contiguous;
    return !aoti_torch_get_device_type(value.handle, &device) &&
           device == aoti_torch_device_type_cpu() &&
           !aoti_torch_is_contiguous(value.handle, &is_contiguous) && is_contiguous;
  }
  return true;
}

template <bool kForHost, class Result, class... Parameters>
py::object call(Result (*function)(Parameters...), PyObject* const* args, Py_ssize_t count) {
  if (count != sizeof...(Parameters) || !is_dispatcher_idle()) return {};
  Reader reader;
  std::tuple<std::decay_t<Parameters>...> values;
  const auto read_all = [&](auto&... value) { return (reader.read(*args++, value) && ...); };
  if (!std::apply(read_all, values)) return {};
  const auto all_suit = [](const auto&... value) { return (suits_host(value) && ...); };
  if (kForHost && !std::apply(all_suit, values)) return {};
  return unless_refused([&] { return std::apply(function, values); });
}

using Body = py::object (*)(PyObject* const* args, Py_ssize_t count);

// Python's entry to a body. If that returns null, it calls the fallback or else returns None.
template <Body kBody>
PyObject* enter(PyObject* fallback, PyObject* const* args, Py_ssize_t count) {
  try {
    if (py::object result = kBody(args, count)) return result.release().ptr();
  } catch (py::error_already_set& error) {
    error.restore();
    return nullptr;
  } catch (const OutOfMemory& error) {
    PyErr_SetString(torch_->out_of_memory.ptr(), error.what());
    return nullptr;
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
    return nullptr;
  }
  return fallback ? PyObject_Vectorcall(fallback, args, count, nullptr) : Py_NewRef(Py_None);
}

template <Body kBody>
PyMethodDef method(const char* name) {
  return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(&enter<kBody>)),
          METH_FASTCALL, nullptr};
}

template <auto kFunction, bool kForHost>
py::object converting(PyObject* const* args, Py_ssize_t count) {
  return call<kForHost>(kFunction, args, count);
}

// The public functions' usual calls, whole: on a tensor, or a list or a tuple of them, with plain
// numbers. Each returns null for any other call, which Python then checks and makes.
class PublicCall {
 public:
  // Reads the first arguments of all three: the tensors, the seed, the sample and the distribution.
  bool read(PyObject* const* args) {
    if (!is_dispatcher_idle() || !read_tree(tree_ = args[0], tensors) || tensors.empty())
      return false;
    if (!PyLong_CheckExact(args[1]) || !PyUnicode_CheckExact(args[3])) return false;
    seed = int64_t(PyLong_AsUnsignedLongLong(args[1]));
    PyObject* number =
        PyErr_Occurred() ? nullptr : PyDict_GetItem(torch_->distributions.ptr(), args[3]);
    PyErr_Clear();
    return number && reader.read(number, distribution) && reader.read(args[2], sample);
  }

  bool read_tree(PyObject* tree, Tensors& to) {
    return is_sequence(tree) ? reader.read(tree, to) : reader.read(tree, to.emplace_back());
  }

  // Calls write(out) on new tensors, and returns them in the structure of the first argument.
  template <class Write>
  py::object into_new(const Write& write) const {
    const py::object list = unless_refused([&] {
      const std::vector<Tensor> out = empty_stacks(tensors, -1);
      write(Tensors(out.begin(), out.end()));
      return out;
    });
    if (!list || PyList_CheckExact(tree_)) return list;
    return PyTuple_CheckExact(tree_) ? py::object(py::tuple(list)) : py::object(py::list(list)[0]);
  }

  // Calls write(), raises the version counters in `out`, and returns that.
  template <class Write>
  static py::object into(PyObject* out, const Write& write) {
    if (!unless_refused(write)) return {};
    const auto tree = py::reinterpret_borrow<py::object>(out);
    torch_->increment_version(is_sequence(out) ? tree : py::object(py::make_tuple(tree)));
    return tree;
  }

  Reader reader;
  Tensors tensors;
  int64_t seed, sample, distribution;

 private:
  PyObject* tree_;
};

py::object plain_noise(PyObject* const* args, Py_ssize_t count) {
  PublicCall c;
  if (count != 4 || !c.read(args)) return {};
  return c.into_new(
      [&](const Tensors& out) { noise(out, c.seed, {}, c.sample, c.distribution, {}, {}); });
}

// Then the scale, and `out`.
py::object plain_perturb(PyObject* const* args, Py_ssize_t count) {
  PublicCall c;
  double scale;
  if (count != 6 || !c.read(args) || !c.reader.read(args[4], scale)) return {};
  const auto write = [&](const Tensors& out, const Tensors& x) {
    perturb(out, x, c.seed, {}, scale, {}, c.sample, c.distribution, {}, {});
  };
  PyObject* tree = args[5];
  if (tree == Py_None) return c.into_new([&](const Tensors& out) { write(out, c.tensors); });
  if (tree == args[0]) return c.into(tree, [&] { write(c.tensors, {}); });
  Tensors out;
  if (is_sequence(tree) != is_sequence(args[0]) || !c.read_tree(tree, out)) return {};
  return c.into(tree, [&] { write(out, c.tensors); });
}

// Then the weights.
py::object plain_accumulate(PyObject* const* args, Py_ssize_t count) {
  PublicCall c;
  Reals numbers;
  MaybeTensor tensor;
  if (count != 5 || !c.read(args)) return {};
  if (!c.reader.read(args[4], numbers) && !c.reader.read(args[4], tensor.emplace())) return {};
  return c.into(args[0], [&] {
    accumulate(c.tensors, c.seed, {}, numbers, tensor, c.sample, c.distribution, {}, {}, false);
  });
}

#define ZOGX_DIRECT(name) method<&converting<&name, false>>(#name)
#define ZOGX_HOST(name) method<&converting<&name, true>>(#name)
PyMethodDef operators[] = {
    ZOGX_DIRECT(noise),        ZOGX_DIRECT(perturb),        ZOGX_DIRECT(accumulate),
    ZOGX_DIRECT(stack),        ZOGX_DIRECT(update),         ZOGX_DIRECT(both_sums),
    ZOGX_DIRECT(row_sums),     ZOGX_DIRECT(check_writable), ZOGX_DIRECT(weigh),
    ZOGX_DIRECT(slopes),       ZOGX_DIRECT(layer),          ZOGX_DIRECT(norm),
    ZOGX_DIRECT(add_low_rank), ZOGX_HOST(largest),          ZOGX_HOST(copied),
    ZOGX_DIRECT(empty_stacks), ZOGX_HOST(fenchel_young),    ZOGX_HOST(observed),
    ZOGX_HOST(standardized),   ZOGX_HOST(rewarded),
};
PyMethodDef public_calls[] = {method<&plain_noise>("plain_noise"),
                              method<&plain_perturb>("plain_perturb"),
                              method<&plain_accumulate>("plain_accumulate")};

}  // namespace

void define_direct_calls(py::module_& module) {
  // Turns direct calls on, and returns true, if this torch's objects are laid out as expected.
  // `sample` is a tensor whose TensorImpl is at `address` and has the `keys`, `negative` among
  // them. `wrap` is the address of THPVariable_Wrap, or 0.
  const py::handle distributions = py::object(module.attr("DISTRIBUTIONS"));
  module.def("connect", [=](py::handle sample, uintptr_t address, uint64_t keys, uint64_t negative,
                            uintptr_t wrap, py::type tensor, py::type parameter, py::tuple probes,
                            py::object increment_version) {
    torch_ = nullptr;
    const char* impl = impl_of(sample.ptr());
    if (!wrap || reinterpret_cast<uintptr_t>(impl) != address) return false;
    size_t at = 0;
    while (at < kLargestImpl && load_unaligned<uint64_t>(impl + at) != keys) at += sizeof keys;
    if (at == kLargestImpl) return false;
    torch_ = new Torch{py::make_tuple(tensor, parameter),
                       probes,
                       increment_version,
                       py::module_::import("torch").attr("OutOfMemoryError"),
                       at,
                       negative,
                       reinterpret_cast<decltype(Torch::wrap)>(wrap),
                       py::reinterpret_borrow<py::dict>(distributions)};
    return true;
  });

  // Returns the function of this name, which calls `fallback` where it cannot be direct.
  module.def("direct", [](const std::string& name, py::function fallback) {
    for (PyMethodDef& method : operators) {
      if (name == method.ml_name) return checked(PyCFunction_New(&method, fallback.ptr()));
    }
    throw py::key_error(name);
  });

  for (PyMethodDef& method : public_calls) {
    module.attr(method.ml_name) = checked(PyCFunction_New(&method, nullptr));
  }
}

}  // namespace zogx::ops
