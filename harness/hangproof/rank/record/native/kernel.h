// The dispatcher kernel that records a cached call, and hands any other to the one in dispatcher.py.

#pragma once

#include "waits.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include <memory>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/distributed/c10d/Types.hpp>
#include <utility>

namespace {

constexpr auto OWN_KEY = c10::DispatchKey::BackendSelect;
constexpr auto PYTHON_KEY = c10::DispatchKey::TESTING_ONLY_GenericMode;  // no tensor has it

// The key of the call that this thread is looking up, or has handed to Python. A cached call reuses its memory.
thread_local Key call_key;

// Autograd's thread works for the main one, which waits in `backward`. Its calls are placed at that line.
// 0 if that is not known.
uint32_t site_of_main_thread(Ledger& ledger) {
  PyFrameObject* frame = ledger.main_thread ? PyThreadState_GetFrame(ledger.main_thread) : nullptr;
  if (!frame) return 0;
  const Ref owned(reinterpret_cast<PyObject*>(frame));
  // The stack is walked once in a backward pass, and again if it has moved, as for the hook of a CPU tensor.
  const int backward_pass = torch::autograd::get_current_graph_task_id();
  const std::tuple place{backward_pass, frame, instruction_of(frame)};
  if (backward_pass < 0 || place != ledger.main_place || !ledger.main_site) {
    ledger.main_site = ledger.site_at(frame);
    ledger.main_place = place;
  }
  return ledger.main_site;
}

int64_t measure(const c10::IValue& value, const at::Tensor*& last) {
  if (value.isTensor()) return (last = &value.toTensor())->numel();
  int64_t total = 0;
  for (const auto& item : value.toListRef()) total += measure(item, last);
  return total;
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
      return call_key.clear();  // this may be a signal handler's call, in the middle of another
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
    Key& key = call_key;
    key.clear();
    Ledger* ledger = active();
    if (!ledger || !Ref::to(process_state)[ProcessState::intercept].is_none()) return nullptr;
    PyFrameObject* frame = PyEval_GetFrame();
    const Ref thread = ledger->thread_state();
    const bool serves_main = thread[ThreadState::serves_main].is_true();
    if (!serves_main && thread[ThreadState::number].number() == 0) ledger->main_thread = PyThreadState_Get();
    if ((!frame && !serves_main) || thread[ThreadState::blocking].is_true() ||
        thread[ThreadState::simulates].is_true() || !ledger->recorder[Recorder::capture].is_none() ||
        is_handling_an_exception())
      return nullptr;
    const at::Tensor* tensor = nullptr;
    const int64_t count = measure(arguments[data_], tensor);
    if (!tensor) return nullptr;
    const uint32_t main_site = serves_main ? site_of_main_thread(*ledger) : 0;
    if (serves_main && !main_site) return nullptr;
    append(key, main_site);
    append_call(key, arguments, *tensor, count == 0, thread);
    append_stack(key, frame);
    const auto found = ledger->cache.find(key);
    if (found == ledger->cache.end()) return nullptr;
    const CachedCall cached = found->second;
    if (referent(cached.group).is_none() ||
        (cached.queues && !cached.group_state[GroupState::connected].is_true()))
      return nullptr;
    key.clear();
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

  // All that the Python kernel looks at, but for the stack and the number of elements.
  void append_call(Key& key, c10::ArrayRef<c10::IValue> arguments, const at::Tensor& tensor, bool is_empty,
                   const Ref& thread) const {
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

}  // namespace
