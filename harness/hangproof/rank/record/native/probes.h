// The commonest cases of `PathRecorder.passed` in paths/probes.py: a further pass of a `for` loop, and a turn on
// another thread, which is only counted.

#pragma once

#include "ledger.h"

#include <algorithm>
#include <charconv>

namespace {

// As `PathWriter.write_again`. False at the end of the ring, which is left to Python.
bool write_again(const Ref& file, int64_t position) {
  const int64_t count = file[PathWriter::count].number() + 1, offset = file[PathWriter::_offset].number();
  const Ref last = file[PathWriter::_last];
  const Py_ssize_t rest = PyBytes_GET_SIZE(last.get());
  char start[48];
  char* end = start;
  for (const int64_t number : {count, position}) {
    end = std::to_chars(end, end + 20, number).ptr;
    *end++ = ' ';
  }
  const Py_ssize_t length = end - start + rest;
  const Ref new_count = integer(count), new_offset = integer(offset + length);
  Py_buffer ring;
  if (PyObject_GetBuffer(file[PathWriter::_ring], &ring, PyBUF_WRITABLE)) throw Failed{};
  const bool fits = offset + length <= ring.len;
  if (fits) {
    char* place = std::copy(start, end, static_cast<char*>(ring.buf) + offset);
    std::copy_n(PyBytes_AS_STRING(last.get()), rest, place);
    file.set(PathWriter::count, new_count);
    file.set(PathWriter::_offset, new_offset);
  }
  PyBuffer_Release(&ring);
  return fits;
}

bool write_further_pass(const Ref& paths, const Ref& recorder, PyObject* probe) {
  PyFrameObject* frame = PyEval_GetFrame();
  if (paths[PathRecorder::_last_pass].get() != probe || !frame ||
      PyLong_AsVoidPtr(paths[PathRecorder::_last_frame]) != frame)
    return false;
  const Ref code(reinterpret_cast<PyObject*>(PyFrame_GetCode(frame)));
  return code.get() == paths[PathRecorder::_last_code].get() &&
         write_again(paths[PathRecorder::_file], recorder[Recorder::writer][Writer::_written].number());
}

// False if the turn is left to Python, as is the one that a review follows, and one that may start an `except`.
bool take_turn(PyObject* probe, Py_ssize_t turns_between_reviews) {
  const Ref state = Ref::to(process_state);
  const Ref paths = state[ProcessState::paths], recorder = state[ProcessState::recorder];
  if (paths.is_none() || paths[PathRecorder::_recorder].get() != recorder.get()) return false;
  const Ref recent = paths[PathRecorder::_recent];
  if (PyList_GET_SIZE(recent.get()) + 1 >= turns_between_reviews) return false;
  const bool is_main = PyLong_AsUnsignedLong(paths[PathRecorder::_thread]) == PyThread_get_thread_ident();
  if (is_main ? !write_further_pass(paths, recorder, probe) : is_handling_an_exception()) return false;
  if (PyList_Append(recent, probe)) throw Failed{};
  return true;
}

// `Probe.__lt__`. `parts` are the arguments of `wrap_probe`.
PyObject* compare_probe(PyObject* parts, PyObject* const* args, Py_ssize_t size) {
  try {
    if (size == 2 && take_turn(args[0], PyLong_AsSsize_t(PyTuple_GET_ITEM(parts, 1)))) Py_RETURN_FALSE;
  } catch (const Failed&) {
    PyErr_Clear();  // no error of ours is the job's
  }
  return PyObject_Vectorcall(PyTuple_GET_ITEM(parts, 0), args, size, nullptr);
}

}  // namespace
