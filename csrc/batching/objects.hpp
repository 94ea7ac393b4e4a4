// Loops over Python objects that run once for each element, and so are too slow in Python.
#pragma once

#include <string_view>
#include <unordered_map>

#include "arrays.hpp"

namespace tb {

// A dense object array of what `convert` makes of each element of another.
template <class Convert>
py::array map_objects(const py::array& objects, Convert convert) {
  const py::array source = py::array::ensure(objects, py::array::c_style);
  if (!source || source.dtype().kind() != 'O') throw py::type_error("expected an object array");
  py::array result(source.dtype(), Shape(source.shape(), source.shape() + source.ndim()));
  auto* const* from = static_cast<PyObject* const*>(source.data());
  auto** to = static_cast<PyObject**>(result.mutable_data());
  for (py::ssize_t i = 0, size = source.size(); i < size; ++i) {
    Py_XSETREF(to[i], convert(py::handle(from[i] ? from[i] : Py_None)).release().ptr());
  }
  return result;
}

// An object array of exact `bytes`, with text as UTF-8.
inline py::array to_bytes(const py::array& objects) {
  return map_objects(objects, [](py::handle item) {
    PyObject* value = item.ptr();
    if (PyBytes_CheckExact(value)) return py::reinterpret_borrow<py::object>(item);
    if (!PyUnicode_Check(value) && !PyBytes_Check(value) && !PyByteArray_Check(value)) {
      const auto type = py::type::handle_of(item).attr("__name__").cast<std::string>();
      throw py::type_error("holds a value of type " + type + ", expected bytes or str");
    }
    PyObject* made =
        PyUnicode_Check(value) ? PyUnicode_AsUTF8String(value) : PyBytes_FromObject(value);
    if (!made) throw py::error_already_set();
    return py::reinterpret_steal<py::object>(made);
  });
}

// Triton's form of a BYTES tensor: each element behind its length. It is empty unless the value is
// a dense array that holds nothing but `bytes`.
inline py::bytes serialise(const py::handle value) {
  if (!py::isinstance<py::array>(value)) return {};
  const auto array = py::reinterpret_borrow<py::array>(value);
  if (array.dtype().kind() != 'O' || !(array.flags() & py::array::c_style)) return {};
  auto* const* items = static_cast<PyObject* const*>(array.data());
  std::string result;
  for (py::ssize_t i = 0, size = array.size(); i < size; ++i) {
    if (!items[i] || !PyBytes_CheckExact(items[i]) || PyBytes_GET_SIZE(items[i]) >> 32) return {};
    const auto length = static_cast<uint32_t>(PyBytes_GET_SIZE(items[i]));
    result.append(reinterpret_cast<const char*>(&length), sizeof length);
    result.append(PyBytes_AS_STRING(items[i]), length);
  }
  return result;
}

// Copies arrays and plain containers to any depth, and asks `copy_other` about any other object.
// What was one list or dict within the value stays one, so cycles end.
class Copier {
 public:
  explicit Copier(py::handle copy_other) : copy_other_(copy_other) {}

  py::object copy(py::handle value, bool may_recur = true) {
    PyObject* object = value.ptr();
    if (is_immutable(object)) return py::reinterpret_borrow<py::object>(value);
    if (may_recur) {
      const auto known = copies_.find(object);
      if (known != copies_.end()) return known->second;
    }
    if (Py_EnterRecursiveCall(" while copying a value")) throw py::error_already_set();
    struct Leave {
      ~Leave() { Py_LeaveRecursiveCall(); }
    } leave;
    if (PyDict_CheckExact(object)) return copy_dict(object, may_recur);
    if (PyList_CheckExact(object)) return copy_sequence(object, may_recur);
    if (PyTuple_CheckExact(object)) return py::tuple(copy_sequence(object, false));
    if (PySet_CheckExact(object)) return value.attr("copy")();
    if (!py::isinstance<py::array>(value)) return copy_other_(value);
    const auto array = py::reinterpret_borrow<py::array>(value);
    if (array.dtype().kind() != 'O') return array.attr("copy")();
    // The elements of an object array are rows, and each gets copies of its own.
    return map_objects(array, [&](py::handle row) { return Copier(copy_other_).copy(row); });
  }

 private:
  static bool is_immutable(PyObject* value) {
    return PyFloat_CheckExact(value) || PyUnicode_CheckExact(value) || PyLong_CheckExact(value) ||
           PyBytes_CheckExact(value) || PyBool_Check(value) || value == Py_None;
  }

  // An item that only its container and that container's shallow copy refer to cannot come up
  // again. Most items are such, and need not be remembered.
  py::object copy_item(PyObject* item) { return copy(item, Py_REFCNT(item) > 2); }

  py::object start(PyObject* original, PyObject* shallow_copy, bool remember) {
    if (!shallow_copy) throw py::error_already_set();
    auto result = py::reinterpret_steal<py::object>(shallow_copy);
    if (remember) copies_.emplace(original, result);
    return result;
  }

  py::object copy_dict(PyObject* original, bool remember) {
    py::object result = start(original, PyDict_Copy(original), remember);
    PyObject *key, *item;
    for (Py_ssize_t at = 0; PyDict_Next(result.ptr(), &at, &key, &item);) {
      if (!is_immutable(item)) result[key] = copy_item(item);
    }
    return result;
  }

  py::object copy_sequence(PyObject* original, bool remember) {
    py::object result = start(original, PySequence_List(original), remember);
    for (Py_ssize_t at = 0; at < PyList_GET_SIZE(result.ptr()); ++at) {
      PyObject* item = PyList_GET_ITEM(result.ptr(), at);
      if (!is_immutable(item)) PyList_SetItem(result.ptr(), at, copy_item(item).release().ptr());
    }
    return result;
  }

  py::handle copy_other_;
  std::unordered_map<PyObject*, py::object> copies_;
};

// Most of a document of floats is their digits, so those are passed eight at a time.
inline bool are_eight_digits(const char* letters) {
  constexpr uint64_t kOnes = 0x0101010101010101, kHighHalves = 0xF0 * kOnes;
  uint64_t word;
  std::memcpy(&word, letters, sizeof word);
  // The digits are 0x30 to 0x39, which alone still start with 3 after adding 6.
  return (word & kHighHalves) == 0x30 * kOnes && ((word + 6 * kOnes) & kHighHalves) == 0x30 * kOnes;
}

// How deep a JSON text nests, and how many digits its longest integer has. It need not be valid.
inline std::pair<int64_t, int64_t> measure_json(std::string_view text) {
  const auto is_digit = [&](size_t at) { return at < text.size() && text[at] - '0' + 0u < 10; };
  int64_t depth = 0, deepest = 0, most_digits = 0;
  for (size_t at = 0; at < text.size(); ++at) {
    const char letter = text[at];
    if (is_digit(at)) {
      const size_t first = at;
      while (at + 8 < text.size() && are_eight_digits(&text[at + 1])) at += 8;
      while (is_digit(at + 1)) ++at;
      if (first > 0 && text[first - 1] == '.') continue;
      most_digits = std::max<int64_t>(most_digits, at + 1 - first);
    } else if (letter == '"') {
      // The string ends at the next quote that follows an even number of backslashes.
      for (bool escaped = true; escaped;) {
        at = text.find('"', at + 1);
        if (at == text.npos) return {deepest, most_digits};
        escaped = (at - 1 - text.find_last_not_of('\\', at - 1)) % 2;
      }
    } else if (letter == '[' || letter == '{') {
      deepest = std::max(deepest, ++depth);
    } else if (letter == ']' || letter == '}') {
      --depth;
    }
  }
  return {deepest, most_digits};
}

}  // namespace tb
