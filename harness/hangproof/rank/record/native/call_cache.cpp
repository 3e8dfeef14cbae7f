// Records a call that repeats an earlier one, without running any Python. Every decision stays in Python: a
// call that is new or unusual in any way goes to the Python kernel, which may then cache it here. The state
// that both use is Python's, so the ledger is the same whichever wrote it.

#include <ATen/core/dispatch/Dispatcher.h>
#include <Python.h>
#include <frameobject.h>

#include <chrono>
#include <cstring>
#include <memory>
#include <string>
#include <torch/csrc/distributed/c10d/Types.hpp>
#include <unordered_map>
#include <utility>

namespace {

// As in ledger/records.py. Python checks that they agree.
enum Kind : uint8_t { CALLED = 1, ACCEPTED = 2, WAITING = 4, RETURNED = 5, HELD = 23 };
constexpr int64_t CAPACITY = 1 << 17, UNKNOWN = -1;
struct __attribute__((packed)) Record {
  uint64_t number;
  uint8_t kind, padding;
  uint16_t thread;
  uint32_t site, detail;
  int64_t index, count;
  double time;
  uint32_t again;
};

// All that this file uses of Python's objects, by class. `fields()` gives the list, and a test checks it.
#define FIELDS(X)                                                                                       \
  X(ProcessState, recorder) X(ProcessState, intercept)                                                  \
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
  X(Writer, _ring) X(Writer, _written) X(Writer, _reserved)

#define DECLARE(owner, name) namespace owner { PyObject* name; }
FIELDS(DECLARE)  // each holds the attribute's name, once `connect` has run

constexpr size_t MAX_CACHED = 4096;
constexpr auto OWN_KEY = c10::DispatchKey::BackendSelect;
constexpr auto PYTHON_KEY = c10::DispatchKey::TESTING_ONLY_GenericMode;  // no tensor has it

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
  Ref operator[](PyObject* name) const { return Ref(PyObject_GetAttr(object_, name)); }
  void set(PyObject* name, PyObject* value) const {
    if (PyObject_SetAttr(object_, name, value)) throw Failed{};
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

struct CachedCall {
  Ref group;  // a weak reference. While it is alive, no other group has the address that is in the key
  Ref group_state, pending;
  uint32_t operation, site;
  int64_t tag;  // of a send or a recv, which has no sequence number
  bool is_p2p, sized, queues, is_sync, is_ddps;
};

struct Ledger {
  explicit Ledger(const Ref& of) : recorder(of), writer(of[Recorder::writer]), local(of[Recorder::local]) {
    if (PyObject_GetBuffer(writer[Writer::_ring], &ring, PyBUF_WRITABLE)) throw Failed{};
  }

  // 0 if the place has not been reserved yet, which is Python's job.
  int64_t write(Kind kind, const Ref& thread, uint32_t site, uint32_t detail, int64_t index,
                int64_t count) const {
    const auto own = static_cast<uint16_t>(thread[ThreadState::number].number());
    const int64_t position = writer[Writer::_written].number();
    if (position >= writer[Writer::_reserved].number()) return 0;
    const uint64_t number = position + 1;
    writer.set(Writer::_written, integer(number));
    using Clock = std::chrono::system_clock;
    const double now =
        site || detail ? std::chrono::duration<double>(Clock::now().time_since_epoch()).count() : 0.0;
    const Record record{number, kind, 0, own, site, detail, index, count, now, 0};
    auto* place = static_cast<char*>(ring.buf) + position % CAPACITY * sizeof(Record);
    std::memcpy(place, &record, sizeof(Record));
    auto* last = reinterpret_cast<uint32_t*>(place + offsetof(Record, again));
    __atomic_store_n(last, static_cast<uint32_t>(number), __ATOMIC_RELEASE);
    return number;
  }

  void note(Kind kind, const Ref& thread, int64_t call) const {
    if (!write(kind, thread, 0, 0, call, 0))
      Ref(PyObject_CallFunction(recorder[Recorder::note], "iiL", kind, 0, (long long)call));
  }

  Ref recorder, writer, local;
  Py_buffer ring{};
  std::unordered_map<std::string, CachedCall> cache;
  std::unordered_map<std::string, uint32_t> wait_sites;  // by the stack
  PyThreadState* main_thread = nullptr;                  // once it has made a call
};

// None of these is ever freed: another thread may be in a call, and exit has no GIL to free them with.
PyObject *process_state, *count_threads, *queue_callback;
PyObject* c10d_globals;  // only compared, to tell whether torch.distributed itself is the caller
Ledger* latest;
thread_local std::string missed_key;  // the key of the call that this thread has handed to Python

Ledger* active() {
  const Ref recorder = Ref::to(process_state)[ProcessState::recorder];
  if (recorder.is_none()) return nullptr;
  if (!latest || latest->recorder.get() != recorder.get()) latest = new Ledger(recorder);
  return latest;
}

bool is_handling_an_exception() {
  PyObject *type, *value, *traceback;
  PyErr_GetExcInfo(&type, &value, &traceback);
  const bool found = value && value != Py_None;
  Py_XDECREF(type), Py_XDECREF(value), Py_XDECREF(traceback);
  return found;
}

Ref referent(PyObject* weak) { return Ref(PyObject_CallNoArgs(weak)); }

template <typename T>
void append(std::string& key, T value) {
  key.append(reinterpret_cast<const char*>(&value), sizeof(value));
}

// Python keeps the code objects of every site alive, so their addresses are not reused.
void append_stack(std::string& key, PyFrameObject* frame) {
  for (Py_XINCREF(frame); frame;) {
    PyCodeObject* code = PyFrame_GetCode(frame);
    append(key, code);
    Py_DECREF(code);
#if PY_VERSION_HEX >= 0x030B0000
    append(key, PyFrame_GetLasti(frame));
#else
    append(key, frame->f_lasti);
#endif
    PyFrameObject* back = PyFrame_GetBack(frame);
    Py_DECREF(frame);
    frame = back;
  }
}

// Autograd's thread works for the main one, which waits in `backward`. Its calls are placed at that line.
bool append_main_stack(std::string& key, const Ledger& ledger) {
  PyFrameObject* frame = ledger.main_thread ? PyThreadState_GetFrame(ledger.main_thread) : nullptr;
  if (!frame) return false;
  const Ref owned(reinterpret_cast<PyObject*>(frame));
  append(key, ledger.main_thread);  // where the one stack ends and the other begins
  append_stack(key, frame);
  return true;
}

int64_t measure(const c10::IValue& value, const at::Tensor*& last) {
  if (value.isTensor()) return (last = &value.toTensor())->numel();
  int64_t total = 0;
  for (const auto& item : value.toListRef()) total += measure(item, last);
  return total;
}

int64_t number_of(const Ref& pending) { return PyLong_AsLongLong(PyTuple_GET_ITEM(pending.get(), 0)); }

// False if it has to be left to Python.
bool write_waiting(const Ledger& ledger, const Ref& thread, const Ref& pending, uint32_t site) {
  const int64_t timeout_ms = PyLong_AsLongLong(PyTuple_GET_ITEM(pending.get(), 1));
  const uint32_t other_threads = Ref(PyObject_CallNoArgs(count_threads)).number();
  return ledger.write(WAITING, thread, site, other_threads, number_of(pending), timeout_ms);
}

// The next three are `at_end_of_backward` in waits.py.
template <void (*action)(const Ledger&, const Ref&)>
void at_end_of_backward(const Ref& pending) {
  static PyMethodDef callback{"callback", [](PyObject* pending, PyObject*) -> PyObject* {
    try {
      if (const Ledger* ledger = active()) action(*ledger, Ref::to(pending));
    } catch (const Failed&) {
      return nullptr;
    }
    Py_RETURN_NONE;
  }, METH_NOARGS, nullptr};
  Ref(PyObject_CallOneArg(queue_callback, Ref(PyCFunction_New(&callback, pending))));
}

void after_ddps_wait(const Ledger& ledger, const Ref& pending) {
  ledger.note(RETURNED, ledger.local[PerThread::state], number_of(pending));
}

void before_ddps_wait(const Ledger& ledger, const Ref& pending) {
  if (!write_waiting(ledger, ledger.local[PerThread::state], pending, 0))
    Ref(PyObject_CallOneArg(ledger.recorder[Recorder::waiting], pending));
  at_end_of_backward<after_ddps_wait>(pending);
}

// A call that we have recorded, and are about to make.
struct RecordedCall {
  Ledger* ledger;
  Ref thread, pending;
  CachedCall cached;
  int64_t number;

  void accepted() const {
    ledger->note(ACCEPTED, thread, number);
    if (cached.queues) {
      if (const Ref batch = thread[ThreadState::batch]; !batch.is_none()) {
        if (PyList_Append(batch, integer(number))) throw Failed{};
      } else if (cached.is_sync || thread[ThreadState::options].is_none()) {
        ledger->note(HELD, thread, number);
      }
    }
    if (cached.is_ddps) at_end_of_backward<before_ddps_wait>(pending);
  }

  void rejected() const {
    Ref(PyObject_CallFunction(ledger->recorder[Recorder::rejected], "OO", pending.get(),
                              cached.is_p2p ? Py_None : cached.group_state.get()));
  }
};

class Kernel : public c10::OperatorKernel {
 public:
  Kernel(size_t data, size_t group, int64_t reduce_op) : data_(data), group_(group), reduce_op_(reduce_op) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
    const auto below = keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, OWN_KEY);
    if (!Py_IsInitialized()) return op.redispatchBoxed(below, stack);
    const auto arguments = torch::jit::last(*stack, op.schema().arguments().size());
    RecordedCall* call = nullptr;  // freed only with the GIL, which a daemon thread may never get again
    with_python([&] { call = record(arguments); });
    if (!call) {
      op.redispatchBoxed(below.add(PYTHON_KEY), stack);
      return missed_key.clear();  // this may be a signal handler's call, in the middle of another
    }
    try {
      op.redispatchBoxed(below, stack);
    } catch (...) {
      with_python([&] { std::unique_ptr<RecordedCall>(call)->rejected(); });
      throw;
    }
    with_python([&] { std::unique_ptr<RecordedCall>(call)->accepted(); });
  }

 private:
  template <typename Action>
  static void with_python(const Action& action) {
    Gil gil;
    try {
      action();
    } catch (const Failed&) {
      if (PyErr_ExceptionMatches(PyExc_KeyboardInterrupt)) PyErr_SetInterrupt();
      PyErr_Clear();
    } catch (const c10::Error&) {  // an argument that cannot be measured. Python sees it next
    }
  }

  RecordedCall* record(c10::ArrayRef<c10::IValue> arguments) const {
    missed_key.clear();
    Ledger* ledger = active();
    if (!ledger || !Ref::to(process_state)[ProcessState::intercept].is_none()) return nullptr;
    PyFrameObject* frame = PyEval_GetFrame();
    const Ref thread = ledger->local[PerThread::state];
    const bool serves_main = thread[ThreadState::serves_main].is_true();
    if (!serves_main && thread[ThreadState::number].number() == 0) ledger->main_thread = PyThreadState_Get();
    if ((!frame && !serves_main) || thread[ThreadState::blocking].is_true() ||
        thread[ThreadState::simulates].is_true() || !ledger->recorder[Recorder::capture].is_none() ||
        is_handling_an_exception())
      return nullptr;
    const at::Tensor* tensor = nullptr;
    const int64_t count = measure(arguments[data_], tensor);
    if (!tensor) return nullptr;
    std::string key = key_of(arguments, *tensor, count == 0, thread, frame);
    if (serves_main && !append_main_stack(key, *ledger)) return nullptr;
    const auto found = ledger->cache.find(key);
    if (found == ledger->cache.end()) {
      missed_key = std::move(key);
      return nullptr;
    }
    const CachedCall cached = found->second;
    if (referent(cached.group).is_none() ||
        (cached.queues && !cached.group_state[GroupState::connected].is_true())) {
      missed_key = std::move(key);
      return nullptr;
    }
    if (ledger->writer[Writer::_written].number() + 1 >= ledger->recorder[Recorder::restate_at].number())
      return nullptr;
    const Ref pending = copy_of(cached.pending);
    const int64_t sequence = cached.is_p2p ? cached.tag : cached.group_state[GroupState::next_sequence].number();
    const int64_t number =
        ledger->write(CALLED, thread, cached.site, cached.operation, sequence, cached.sized ? count : UNKNOWN);
    if (!number) return nullptr;
    if (!cached.is_p2p) cached.group_state.set(GroupState::next_sequence, integer(sequence + 1));
    PyTuple_SET_ITEM(pending.get(), 0, PyLong_FromLongLong(number));
    thread.set(ThreadState::last, pending);
    return new RecordedCall{ledger, thread, pending, cached, number};
  }

  // All that the Python kernel looks at, but for the number of elements.
  std::string key_of(c10::ArrayRef<c10::IValue> arguments, const at::Tensor& tensor, bool is_empty,
                     const Ref& thread, PyFrameObject* frame) const {
    std::string key;
    key.reserve(1024);
    append(key, this);
    append(key, tensor.scalar_type());
    append(key, tensor.device().type());
    append(key, is_empty);
    append(key, arguments[group_].toObjectRef().getSlot(0).internalToPointer());
    if (reduce_op_ >= 0) {
      const auto held = arguments[reduce_op_].toObjectRef().getSlot(0).toCapsule();
      append(key, static_cast<const c10d::ReduceOp*>(held.get())->op_);
    }
    for (const auto& argument : arguments) {
      if (argument.isInt()) append(key, argument.toInt());
      if (argument.isBool()) append(key, argument.toBool());
      if (argument.isIntList()) append(key, argument.toListRef().empty());
    }
    append(key, thread[ThreadState::batch].is_none());
    append(key, PyObject_Hash(thread[ThreadState::label]));
    append(key, thread[ThreadState::origin].number());
    append_stack(key, frame);
    return key;
  }

  // Of the same kind of tuple, with its first place left to fill.
  static Ref copy_of(PyObject* pending) {
    const Py_ssize_t size = PyTuple_GET_SIZE(pending);
    Ref copy(PyTuple_CheckExact(pending) ? PyTuple_New(size)
                                         : Py_TYPE(pending)->tp_alloc(Py_TYPE(pending), size));
    for (Py_ssize_t i = 1; i < size; i++) {
      Py_INCREF(PyTuple_GET_ITEM(pending, i));
      PyTuple_SET_ITEM(copy.get(), i, PyTuple_GET_ITEM(pending, i));
    }
    return copy;
  }

  size_t data_, group_;
  int64_t reduce_op_;
};

PyObject* release(const Ref& result) {
  Py_INCREF(result.get());
  return result;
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
PyObject* start(PyObject* parts, PyObject* args, PyObject* keywords) try {
  const Method method(parts);
  Ledger* ledger = active();
  const Py_ssize_t size = PyTuple_GET_SIZE(args);
  if (!ledger || !size) return PyObject_Call(method.original, args, keywords);
  const Ref thread = ledger->local[PerThread::state];
  thread.set(ThreadState::last, Py_None);
  thread.set(ThreadState::options, PyTuple_GET_ITEM(args, size - 1));
  const auto forget_options = [&] { thread.set(ThreadState::options, Py_None); };
  const Ref work = checked(PyObject_Call(method.original, args, keywords), forget_options);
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

// 0 if it is not known yet. The next wait on this line will find it.
uint32_t site_of_wait(Ledger& ledger, PyFrameObject* frame) {
  std::string key;
  append_stack(key, frame);
  if (const auto found = ledger.wait_sites.find(key); found != ledger.wait_sites.end()) return found->second;
  PyObject* site = PyObject_CallMethodOneArg(ledger.recorder[Recorder::sites], Sites::at, (PyObject*)frame);
  if (!site) {
    if (!PyErr_ExceptionMatches(PyExc_Exception)) throw Failed{};
    PyErr_Clear();  // the Python wrapper will meet it again, and give up recording
    return 0;
  }
  if (ledger.wait_sites.size() >= MAX_CACHED) ledger.wait_sites.clear();
  ledger.wait_sites[key] = Ref(site).number();
  return 0;
}

// As `wait` in waits.py, for a wait without a timeout.
PyObject* wait_for(PyObject* parts, PyObject* args, PyObject* keywords) try {
  const Method method(parts);
  const auto in_python = [&] { return PyObject_Call(method.in_python, args, keywords); };
  Ledger* ledger = active();
  PyFrameObject* frame = PyEval_GetFrame();
  if (!ledger || !frame || PyTuple_GET_SIZE(args) != 1 || keywords) return in_python();
  PyObject* work = PyTuple_GET_ITEM(args, 0);
  const Ref started = ledger->recorder[Recorder::started], id(PyLong_FromVoidPtr(work));
  PyObject* entry = PyDict_GetItem(started, id);
  if (!entry) return in_python();
  const Ref pending = Ref::to(PyTuple_GET_ITEM(entry, 1)), weak = Ref::to(PyTuple_GET_ITEM(entry, 0));
  if (referent(weak).get() != work) return in_python();
  const Ref thread = ledger->local[PerThread::state];
  const auto forget_work = [&] {
    if (PyDict_DelItem(started, id)) PyErr_Clear();
  };

  if (is_queued(pending)) {
    if (!only_orders_streams(pending)) return in_python();
    if (!pending[QueuedCall::is_sync].is_true()) note_stream_wait(*ledger, thread, pending);
    forget_work();
    return PyObject_Call(method.original, args, nullptr);
  }

  // torch's synchronous functions wait where they called, so the stack is already known.
  const bool is_torch = PyEval_GetGlobals() == c10d_globals;
  const uint32_t site = is_torch ? 0 : site_of_wait(*ledger, frame);
  if (!is_torch && !site) return in_python();
  if (!write_waiting(*ledger, thread, pending, site)) return in_python();
  const Ref result = checked(PyObject_Call(method.original, args, nullptr), [&] {
    Ref(PyObject_CallFunction(ledger->recorder[Recorder::waited], "OO", pending.get(), Py_True));
  });
  forget_work();
  ledger->note(RETURNED, thread, number_of(pending));
  return release(result);
} catch (const Failed&) {
  return nullptr;
}

PyObject* wrap_method(PyObject*, PyObject* args) try {
  PyObject *original, *in_python, *if_dropped;
  const char* name;
  if (!PyArg_ParseTuple(args, "sOOO", &name, &original, &in_python, &if_dropped)) return nullptr;
  const auto function = reinterpret_cast<PyCFunction>(
      reinterpret_cast<void (*)()>(std::strcmp(name, "wait") ? start : wait_for));
  auto* definition = new PyMethodDef{strdup(name), function, METH_VARARGS | METH_KEYWORDS, nullptr};
  const Ref parts(PyTuple_Pack(3, original, in_python, if_dropped));
  return PyInstanceMethod_New(Ref(PyCFunction_New(definition, parts)));
} catch (const Failed&) {
  return nullptr;
}

PyObject* remember(PyObject*, PyObject* args) try {
  PyObject *group, *group_state, *pending, *tag;
  unsigned operation, site;
  int sized, queues, is_sync, is_ddps;
  if (!PyArg_ParseTuple(args, "OOO!IIOpppp", &group, &group_state, &PyTuple_Type, &pending, &operation, &site,
                        &tag, &sized, &queues, &is_sync, &is_ddps))
    return nullptr;
  const std::string key = std::exchange(missed_key, {});
  if (Ledger* ledger = key.empty() ? nullptr : active()) {
    if (ledger->cache.size() >= MAX_CACHED) ledger->cache.clear();
    ledger->cache.erase(key);
    const Ref weak(PyWeakref_NewRef(group, nullptr));
    const bool is_p2p = tag != Py_None;
    ledger->cache.emplace(key, CachedCall{weak, Ref::to(group_state), Ref::to(pending), operation, site,
                                          is_p2p ? PyLong_AsLongLong(tag) : 0, is_p2p, !!sized, !!queues,
                                          !!is_sync, !!is_ddps});
  }
  Py_RETURN_NONE;
} catch (const Failed&) {
  return nullptr;
}

PyObject* forget(PyObject*, PyObject*) {
  if (latest) latest->cache.clear();
  Py_RETURN_NONE;
}

PyObject* add_kernel(PyObject*, PyObject* args) {
  const char *name, *overload;
  Py_ssize_t data, group, reduce_op;
  if (!PyArg_ParseTuple(args, "ssnnn", &name, &overload, &data, &group, &reduce_op)) return nullptr;
  try {
    auto kernel = c10::KernelFunction::makeFromBoxedFunctor(std::make_unique<Kernel>(data, group, reduce_op));
    new c10::RegistrationHandleRAII(c10::Dispatcher::singleton().registerImpl(
        {name, overload}, OWN_KEY, std::move(kernel), {}, nullptr, "hangproof"));
  } catch (const std::exception& error) {
    return PyErr_Format(PyExc_RuntimeError, "%s", error.what());
  }
  Py_RETURN_NONE;
}

PyObject* connect_to(PyObject*, PyObject* args) {
  if (!PyArg_ParseTuple(args, "OOOO", &process_state, &c10d_globals, &count_threads, &queue_callback))
    return nullptr;
  Py_INCREF(args);
#define INTERN(owner, name) if (!(owner::name = PyUnicode_InternFromString(#name))) return nullptr;
  FIELDS(INTERN)
  return Py_BuildValue("iiiiiLn", CALLED, ACCEPTED, WAITING, RETURNED, HELD, (long long)CAPACITY,
                       sizeof(Record));
}

PyObject* fields(PyObject*, PyObject*) {
#define FORMAT(owner, name) "(ss)"
#define NAMES(owner, name) , #owner, #name
  return Py_BuildValue("[" FIELDS(FORMAT) "]" FIELDS(NAMES));
}

// `CallCache` in __init__.py describes these.
PyMethodDef functions[] = {
    {"fields", fields, METH_NOARGS, nullptr},
    {"connect", connect_to, METH_VARARGS, nullptr},
    {"add_kernel", add_kernel, METH_VARARGS, nullptr},
    {"remember", remember, METH_VARARGS, nullptr},
    {"forget", forget, METH_NOARGS, nullptr},
    {"wrap_method", wrap_method, METH_VARARGS, nullptr},
    {},
};
PyModuleDef definition = {PyModuleDef_HEAD_INIT, "call_cache", nullptr, -1, functions};

}  // namespace

PyMODINIT_FUNC PyInit_call_cache() { return PyModule_Create(&definition); }
