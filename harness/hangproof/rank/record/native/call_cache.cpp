// Records a call that repeats an earlier one, without running any Python. Every decision stays in Python: a
// call that is new or unusual in any way goes to the Python kernel, which may then cache it here. The state
// that both use is Python's, so the ledger is the same whichever wrote it.
//
// This file is the module that Python imports. The headers beside it do the work, and are compiled only here.

#include "kernel.h"
#include "probes.h"
#include "waits.h"

namespace {

PyObject* wrap_method(PyObject*, PyObject* args) try {
  PyObject *original, *in_python, *if_dropped;
  const char* name;
  if (!PyArg_ParseTuple(args, "sOOO", &name, &original, &in_python, &if_dropped)) return nullptr;
  const auto function = reinterpret_cast<PyCFunction>(
      reinterpret_cast<void (*)()>(std::strcmp(name, "wait") ? start : wait_for));
  auto* definition = new PyMethodDef{strdup(name), function, METH_FASTCALL | METH_KEYWORDS, nullptr};
  const Ref parts(PyTuple_Pack(3, original, in_python, if_dropped));
  return PyInstanceMethod_New(Ref(PyCFunction_New(definition, parts)));
} catch (const Failed&) {
  return nullptr;
}

PyObject* wrap_probe(PyObject*, PyObject* args) try {
  PyObject* in_python;
  Py_ssize_t turns_between_reviews;
  if (!PyArg_ParseTuple(args, "On", &in_python, &turns_between_reviews)) return nullptr;
  const auto function = reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(compare_probe));
  static PyMethodDef definition{"__lt__", function, METH_FASTCALL, nullptr};
  return PyInstanceMethod_New(Ref(PyCFunction_New(&definition, args)));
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
  const Key key = std::exchange(call_key, {});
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
  if (!PyArg_ParseTuple(args, "OOOOO", &process_state, &c10d_globals, &count_python_threads, &has_rpc_agent,
                        &queue_callback))
    return nullptr;
  Py_INCREF(args);
#define INTERN(owner, field) if (!(owner::field.name = PyUnicode_InternFromString(#field))) return nullptr;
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
    {"wrap_probe", wrap_probe, METH_VARARGS, nullptr},
    {},
};
PyModuleDef definition = {PyModuleDef_HEAD_INIT, "call_cache", nullptr, -1, functions};

}  // namespace

PyMODINIT_FUNC PyInit_call_cache() { return PyModule_Create(&definition); }
