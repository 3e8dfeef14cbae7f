// Read and change Python's objects, and tell one stack of frames from another.

#pragma once

#include <Python.h>
#include <frameobject.h>
#include <structmember.h>

#include <cstdint>
#include <vector>

namespace {

// An attribute. One that is in `__slots__` is reached by its offset, as a call needs some forty of them.
class Field {
 public:
  PyObject* name = nullptr;  // set by `connect`

  // Null if it is not a slot.
  PyObject** slot_in(PyObject* object) {
    if (Py_TYPE(object) != owner_) look_up(Py_TYPE(object));
    return offset_ ? reinterpret_cast<PyObject**>(reinterpret_cast<char*>(object) + offset_) : nullptr;
  }

 private:
  [[gnu::cold, gnu::noinline]] void look_up(PyTypeObject* type) {
    PyObject* found = PyObject_GetAttr(reinterpret_cast<PyObject*>(type), name);
    if (!found) PyErr_Clear();
    const bool is_member = found && Py_TYPE(found) == &PyMemberDescr_Type;
    const PyMemberDef* member = is_member ? reinterpret_cast<PyMemberDescrObject*>(found)->d_member : nullptr;
    offset_ = member && member->type == T_OBJECT_EX ? member->offset : 0;
    Py_INCREF(type);  // so that no other class gets its address
    owner_ = type;
    Py_XDECREF(found);
  }

  PyTypeObject* owner_ = nullptr;
  Py_ssize_t offset_ = 0;
};

// All that the C++ uses of Python's objects, by class. `fields()` gives the list, and a test checks it.
#define FIELDS(X)                                                                                       \
  X(ProcessState, recorder) X(ProcessState, intercept) X(ProcessState, paths)                           \
  X(ProcessState, responder_fds) X(ProcessState, callbacks)                                             \
  X(Recorder, writer) X(Recorder, local) X(Recorder, started) X(Recorder, capture)                      \
  X(Recorder, restate_at) X(Recorder, note) X(Recorder, rejected)                                       \
  X(Recorder, waiting) X(Recorder, waited) X(Recorder, sites)                                           \
  X(Sites, at)                                                                                          \
  X(PerThread, state)                                                                                   \
  X(ThreadState, number) X(ThreadState, last) X(ThreadState, options) X(ThreadState, label)             \
  X(ThreadState, origin) X(ThreadState, blocking) X(ThreadState, serves_main) X(ThreadState, batch)     \
  X(ThreadState, simulates)                                                                             \
  X(QueuedCall, op) X(QueuedCall, is_sync) X(QueuedCall, batch) X(QueuedCall, has_blocking_wait)        \
  X(GroupState, next_sequence) X(GroupState, connected)                                                 \
  X(Writer, _ring) X(Writer, _written) X(Writer, _reserved)                                             \
  X(PathRecorder, _recorder) X(PathRecorder, _file) X(PathRecorder, _thread) X(PathRecorder, _recent)   \
  X(PathRecorder, _last_pass) X(PathRecorder, _last_frame) X(PathRecorder, _last_code)                  \
  X(PathWriter, count) X(PathWriter, _last) X(PathWriter, _ring) X(PathWriter, _offset)

#define DECLARE(owner, name) namespace owner { Field name; }
FIELDS(DECLARE)

struct Failed {};  // with a Python error set

// Owns a reference, so it may live only while the GIL is held.
class Ref {
 public:
  explicit Ref(PyObject* owned) : object_(owned) {
    if (!owned) throw Failed{};
  }
  static Ref to(PyObject* borrowed) {
    Py_XINCREF(borrowed);
    return Ref(borrowed);
  }
  Ref(const Ref& other) : object_(other.object_) { Py_INCREF(object_); }
  Ref& operator=(const Ref&) = delete;
  ~Ref() { Py_DECREF(object_); }
  operator PyObject*() const { return object_; }
  PyObject* get() const { return object_; }
  [[gnu::always_inline]] Ref operator[](Field& field) const {
    PyObject** slot = field.slot_in(object_);
    return slot && *slot ? to(*slot) : Ref(PyObject_GetAttr(object_, field.name));
  }
  void set(Field& field, PyObject* value) const {
    if (PyObject** slot = field.slot_in(object_)) {
      Py_INCREF(value);
      Py_XSETREF(*slot, value);
    } else if (PyObject_SetAttr(object_, field.name, value)) {
      throw Failed{};
    }
  }
  int64_t number() const { return PyLong_AsLongLong(object_); }
  bool is_none() const { return object_ == Py_None; }
  bool is_true() const { return object_ == Py_True; }

 private:
  PyObject* object_;
};

Ref integer(int64_t value) { return Ref(PyLong_FromLongLong(value)); }

struct Gil {
  PyGILState_STATE state = PyGILState_Ensure();
  ~Gil() { PyGILState_Release(state); }
};

Ref referent(PyObject* weak) { return Ref(PyObject_CallNoArgs(weak)); }

bool is_handling_an_exception() {
  PyObject *type, *value, *traceback;
  PyErr_GetExcInfo(&type, &value, &traceback);
  const bool found = value && value != Py_None;
  Py_XDECREF(type), Py_XDECREF(value), Py_XDECREF(traceback);
  return found;
}

PyObject* release(const Ref& result) {
  Py_INCREF(result.get());
  return result;
}

// Numbers and addresses that identify a call. They are compared in full, and the hash only has to be quick.
using Key = std::vector<uint64_t>;

struct KeyHash {
  size_t operator()(const Key& key) const {
    uint64_t hash = 0;
    for (const uint64_t word : key) hash = hash * 1000003 + word;
    return hash;
  }
};

template <typename T>
void append(Key& key, T value) {
  key.push_back((uint64_t)value);
}

int instruction_of(PyFrameObject* frame) {
#if PY_VERSION_HEX >= 0x030B0000
  return PyFrame_GetLasti(frame);
#else
  return frame->f_lasti;
#endif
}

// Python keeps the code objects of every site alive, so their addresses are not reused.
void append_stack(Key& key, PyFrameObject* frame) {
  for (Py_XINCREF(frame); frame;) {
    PyCodeObject* code = PyFrame_GetCode(frame);
    append(key, code);
    Py_DECREF(code);
    append(key, instruction_of(frame));
    PyFrameObject* back = PyFrame_GetBack(frame);
    Py_DECREF(frame);
    frame = back;
  }
}

}  // namespace
