#include "ops/stand_ins.h"

namespace zogx::ops {
namespace {

namespace py = pybind11;

// Raises a RecursionError for a list that holds itself.
struct Deeper {
  Deeper() {
    if (Py_EnterRecursiveCall(" in the arguments of a torch function"))
      throw py::error_already_set();
  }
  ~Deeper() { Py_LeaveRecursiveCall(); }
};

template <class Replace>
struct Walk {
  py::handle cls;
  const Replace& replace;

  py::object value(py::handle x) const {
    if (PyObject_TypeCheck(x.ptr(), reinterpret_cast<PyTypeObject*>(cls.ptr()))) return replace(x);
    if (PyTuple_Check(x.ptr()) || PyList_Check(x.ptr())) {
      const Deeper deeper;
      const py::tuple items = sequence(x);  // a subclass is only searched, since it may not rebuild
      if (PyTuple_CheckExact(x.ptr())) return items;
      if (PyList_CheckExact(x.ptr())) return py::list(items);
    }
    return py::reinterpret_borrow<py::object>(x);
  }

  py::tuple sequence(py::handle values) const {
    const py::tuple given(py::reinterpret_borrow<py::object>(values));
    py::tuple items(given.size());
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(given.ptr()); ++i) {
      PyTuple_SET_ITEM(items.ptr(), i, value(PyTuple_GET_ITEM(given.ptr(), i)).release().ptr());
    }
    return items;
  }
};

template <class Replace>
std::pair<py::tuple, py::dict> walked(py::handle cls, const Replace& replace, py::handle args,
                                      py::handle keywords) {
  const Walk<Replace> walk{cls, replace};
  std::pair<py::tuple, py::dict> result{walk.sequence(args), py::dict()};
  if (keywords.is_none()) return result;
  for (const auto [name, x] : keywords.cast<py::dict>()) result.second[name] = walk.value(x);
  return result;
}

}  // namespace

py::tuple replaced(py::type cls, py::handle replace, py::handle args, py::handle keywords) {
  const auto [new_args, new_keywords] = walked(cls, replace, args, keywords);
  return py::make_tuple(new_args, new_keywords);
}

py::tuple with_weights(py::type stand_in_class, py::handle args, py::handle keywords) {
  static const py::handle weight_name = PyUnicode_InternFromString("zogx_weight");
  static const py::handle reader_name = PyUnicode_InternFromString("reader");
  py::object first;
  const auto weight_of = [&](py::handle stand_in) {
    const py::object weight = py::getattr(stand_in, weight_name),
                     reader = py::getattr(weight, reader_name);
    if (!first) first = reader;
    return reader.is(first) ? weight : py::reinterpret_borrow<py::object>(stand_in);
  };
  const auto [new_args, new_keywords] = walked(stand_in_class, weight_of, args, keywords);
  if (!first) throw py::type_error("no argument stands in for a parameter");
  return py::make_tuple(first, new_args, new_keywords);
}

}  // namespace zogx::ops
