// Append to the ledger that Python has open, and keep what is known only for as long as it is.

#pragma once

#include "objects.h"  // first, as Python.h has to be

#include <chrono>
#include <cstring>
#include <tuple>
#include <unordered_map>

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

constexpr size_t MAX_CACHED = 4096;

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

  // The calling thread's `ThreadState`. A `threading.local` is slow to read, and calls come in runs from one thread.
  Ref thread_state() {
    const uint64_t id = PyThreadState_GetID(PyThreadState_Get());  // never reused
    if (!last_thread || id != last_thread_id) {
      const Ref found = local[PerThread::state];
      last_thread_id = id;
      Py_XSETREF(last_thread, release(found));
      return found;
    }
    return Ref::to(last_thread);
  }

  // `Sites.at`, which is asked once for each stack. 0 if that fails.
  uint32_t site_at(PyFrameObject* frame) {
    Key stack;
    stack.reserve(128);  // two words for each frame
    append_stack(stack, frame);
    if (const auto found = sites.find(stack); found != sites.end()) return found->second;
    PyObject* site = PyObject_CallMethodOneArg(recorder[Recorder::sites], Sites::at.name, (PyObject*)frame);
    if (!site) {
      if (!PyErr_ExceptionMatches(PyExc_Exception)) throw Failed{};
      PyErr_Clear();  // Python will meet it again, and give up recording
      return 0;
    }
    if (sites.size() >= MAX_CACHED) sites.clear();
    return sites[stack] = Ref(site).number();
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
  std::unordered_map<Key, CachedCall, KeyHash> cache;
  std::unordered_map<Key, uint32_t, KeyHash> sites;  // by the stack
  PyThreadState* main_thread = nullptr;              // once it has made a call
  uint32_t main_site = 0;                            // as it was at `main_place`
  std::tuple<int, PyFrameObject*, int> main_place;   // a backward pass, a frame and its instruction
  PyObject* last_thread = nullptr;                   // what `thread_state` last gave
  uint64_t last_thread_id = 0;
};

// No global is ever freed: another thread may be in a call, and exit has no GIL to free it with.
PyObject* process_state;
Ledger* latest;

Ledger* active() {
  const Ref recorder = Ref::to(process_state)[ProcessState::recorder];
  if (recorder.is_none()) return nullptr;
  if (!latest || latest->recorder.get() != recorder.get()) latest = new Ledger(recorder);
  return latest;
}

int64_t number_of(const Ref& pending) { return PyLong_AsLongLong(PyTuple_GET_ITEM(pending.get(), 0)); }

}  // namespace
