// Record when a rank starts and stops waiting for a call, as waits.py does.

#pragma once

#include "ledger.h"

#include <algorithm>

namespace {

PyObject *count_python_threads, *has_rpc_agent, *queue_callback;
PyObject* c10d_globals;  // only compared, to tell whether torch.distributed itself is the caller

// As `count` in other_threads.py.
uint32_t count_other_threads() {
  const Ref state = Ref::to(process_state);
  const int64_t in_python = Ref(PyObject_CallNoArgs(count_python_threads)).number();
  const bool has_a_responder = PyObject_Size(state[ProcessState::responder_fds]) > 0;
  return std::max<int64_t>(in_python - has_a_responder, 0) + PyObject_Size(state[ProcessState::callbacks]) +
         Ref(PyObject_CallNoArgs(has_rpc_agent)).is_true();
}

// False if it has to be left to Python.
bool write_waiting(const Ledger& ledger, const Ref& thread, const Ref& pending, uint32_t site) {
  const int64_t timeout_ms = PyLong_AsLongLong(PyTuple_GET_ITEM(pending.get(), 1));
  return ledger.write(WAITING, thread, site, count_other_threads(), number_of(pending), timeout_ms);
}

// The next three are `at_end_of_backward` in waits.py.
template <void (*action)(Ledger&, const Ref&)>
void at_end_of_backward(const Ref& pending) {
  static PyMethodDef callback{"callback", [](PyObject* pending, PyObject*) -> PyObject* {
    try {
      if (Ledger* ledger = active()) action(*ledger, Ref::to(pending));
    } catch (const Failed&) {
      return nullptr;
    }
    Py_RETURN_NONE;
  }, METH_NOARGS, nullptr};
  Ref(PyObject_CallOneArg(queue_callback, Ref(PyCFunction_New(&callback, pending))));
}

void after_ddps_wait(Ledger& ledger, const Ref& pending) {
  ledger.note(RETURNED, ledger.thread_state(), number_of(pending));
}

void before_ddps_wait(Ledger& ledger, const Ref& pending) {
  if (!write_waiting(ledger, ledger.thread_state(), pending, 0))
    Ref(PyObject_CallOneArg(ledger.recorder[Recorder::waiting], pending));
  at_end_of_backward<after_ddps_wait>(pending);
}

// Runs `tidy` with the error of a failed call set aside, and then gives the error back.
template <typename Action>
Ref checked(PyObject* result, const Action& tidy) {
  if (!result) {
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    tidy();
    PyErr_Restore(type, value, traceback);
  }
  return Ref(result);
}

// A method that is wrapped here: torch's own, its wrapper in waits.py, and `wrap_method`'s `if_dropped`.
struct Method {
  explicit Method(PyObject* parts)
      : original(PyTuple_GET_ITEM(parts, 0)),
        in_python(PyTuple_GET_ITEM(parts, 1)),
        if_dropped(PyTuple_GET_ITEM(parts, 2)) {}
  PyObject *original, *in_python, *if_dropped;
};

bool is_queued(const Ref& pending) { return !PyTuple_CheckExact(pending.get()); }

// As `start` in waits.py.
PyObject* start(PyObject* parts, PyObject* const* args, Py_ssize_t size, PyObject* keywords) try {
  const Method method(parts);
  const auto original = [&] { return PyObject_Vectorcall(method.original, args, size, keywords); };
  Ledger* ledger = active();
  if (!ledger || !size) return original();
  const Ref thread = ledger->thread_state();
  thread.set(ThreadState::last, Py_None);
  thread.set(ThreadState::options, args[size - 1]);
  const auto forget_options = [&] { thread.set(ThreadState::options, Py_None); };
  const Ref work = checked(original(), forget_options);
  forget_options();
  const Ref pending = thread[ThreadState::last];
  if (!work.is_none() && !pending.is_none()) {
    const Ref id(PyLong_FromVoidPtr(work));
    const Ref callback = method.if_dropped == Py_None || is_queued(pending)
                             ? Ref::to(Py_None)
                             : Ref(PyObject_CallFunctionObjArgs(method.if_dropped, id.get(), pending.get(), nullptr));
    const Ref entry(PyTuple_Pack(2, Ref(PyWeakref_NewRef(work, callback)).get(), pending.get()));
    if (PyDict_SetItem(ledger->recorder[Recorder::started], id, entry)) throw Failed{};
  }
  return release(work);
} catch (const Failed&) {
  return nullptr;
}

// Whether a wait for this queued call only makes the stream wait. Then `note_stream_wait` has all that there is to do.
bool only_orders_streams(const Ref& queued) {
  return !queued[QueuedCall::has_blocking_wait].is_true() &&
         PyUnicode_CompareWithASCIIString(queued[QueuedCall::op], "barrier") != 0;
}

void note_stream_wait(const Ledger& ledger, const Ref& thread, const Ref& queued) {
  const Ref batch = queued[QueuedCall::batch];
  if (!PyTuple_GET_SIZE(batch.get())) ledger.note(HELD, thread, number_of(queued));
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(batch.get()); i++)
    ledger.note(HELD, thread, PyLong_AsLongLong(PyTuple_GET_ITEM(batch.get(), i)));
}

// As `wait` in waits.py, for a wait without a timeout.
PyObject* wait_for(PyObject* parts, PyObject* const* args, Py_ssize_t size, PyObject* keywords) try {
  const Method method(parts);
  const auto in_python = [&] { return PyObject_Vectorcall(method.in_python, args, size, keywords); };
  Ledger* ledger = active();
  PyFrameObject* frame = PyEval_GetFrame();
  if (!ledger || !frame || size != 1 || keywords) return in_python();
  PyObject* work = args[0];
  const Ref started = ledger->recorder[Recorder::started], id(PyLong_FromVoidPtr(work));
  PyObject* entry = PyDict_GetItem(started, id);
  if (!entry) return in_python();
  const Ref pending = Ref::to(PyTuple_GET_ITEM(entry, 1)), weak = Ref::to(PyTuple_GET_ITEM(entry, 0));
  if (referent(weak).get() != work) return in_python();
  const Ref thread = ledger->thread_state();
  const auto forget_work = [&] {
    if (PyDict_DelItem(started, id)) PyErr_Clear();
  };

  if (is_queued(pending)) {
    if (!only_orders_streams(pending)) return in_python();
    if (!pending[QueuedCall::is_sync].is_true()) note_stream_wait(*ledger, thread, pending);
    forget_work();
    return PyObject_CallOneArg(method.original, work);
  }

  // torch's synchronous functions wait where they called, so the stack is already known.
  const bool is_torch = PyEval_GetGlobals() == c10d_globals;
  const uint32_t site = is_torch ? 0 : ledger->site_at(frame);
  if (!is_torch && !site) return in_python();
  if (!write_waiting(*ledger, thread, pending, site)) return in_python();
  const Ref result = checked(PyObject_CallOneArg(method.original, work), [&] {
    Ref(PyObject_CallFunction(ledger->recorder[Recorder::waited], "OO", pending.get(), Py_True));
  });
  forget_work();
  ledger->note(RETURNED, thread, number_of(pending));
  return release(result);
} catch (const Failed&) {
  return nullptr;
}

}  // namespace
