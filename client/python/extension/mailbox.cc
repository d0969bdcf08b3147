// The module reflexd._mailbox, which is the client's end of shared memory.
// src/reflexd/_mailbox.pyi describes it. It uses no C++ library.

#include <Python.h>

#include <new>

#include "proto/shared_memory/client_end.h"

namespace {

using reflexd::shared_memory::ClientEnd;

struct EndObject {
  PyObject head;
  ClientEnd end;
};

ClientEnd& EndOf(PyObject* self) {
  return reinterpret_cast<EndObject*>(self)->end;
}

PyObject* NewEnd(PyTypeObject* type, PyObject* arguments, PyObject*) {
  const char* address = nullptr;
  const char* authorization = nullptr;
  Py_ssize_t capacity = 0;
  if (PyArg_ParseTuple(arguments, "yyn", &address, &authorization, &capacity) ==
      0)
    return nullptr;
  PyObject* self = PyType_GenericAlloc(type, 0);
  if (self != nullptr)
    new (&EndOf(self)) ClientEnd(address, authorization, capacity);
  return self;
}

void DeleteEnd(PyObject* self) {
  PyTypeObject* type = Py_TYPE(self);
  EndOf(self).~ClientEnd();
  PyObject_Free(self);
  Py_DECREF(reinterpret_cast<PyObject*>(type));
}

PyObject* Send(PyObject* self, PyObject* parts) {
  ClientEnd& end = EndOf(self);
  const Py_ssize_t count = PyTuple_Size(parts);
  if (count < 0) return nullptr;
  size_t bytes = 0;
  for (Py_ssize_t i = 0; i < count; ++i) {
    const Py_ssize_t size = PyBytes_Size(PyTuple_GetItem(parts, i));
    if (size < 0) return nullptr;
    bytes += size;
  }
  char* next =
      end.state() == ClientEnd::State::kOpen ? end.Prepare(bytes) : nullptr;
  if (next == nullptr) return PyBool_FromLong(0);
  for (Py_ssize_t i = 0; i < count; ++i) {
    PyObject* part = PyTuple_GetItem(parts, i);
    std::memcpy(next, PyBytes_AsString(part), PyBytes_Size(part));
    next += PyBytes_Size(part);
  }
  end.Send(bytes);
  return PyBool_FromLong(1);
}

PyObject* Receive(PyObject* self, PyObject* arguments) {
  double seconds = 0;
  double spin = 0;
  int may_sleep = 0;
  if (PyArg_ParseTuple(arguments, "ddp", &seconds, &spin, &may_sleep) == 0)
    return nullptr;
  const auto nanoseconds = [](double time) {
    constexpr double kLongest = 1e6;
    return static_cast<int64_t>(1e9 * (time < kLongest ? time : kLongest));
  };
  ClientEnd& end = EndOf(self);
  if (seconds > 0) {
    PyThreadState* thread = PyEval_SaveThread();
    if (may_sleep != 0) {
      end.Wait(nanoseconds(seconds), nanoseconds(spin));
    } else {
      end.Spin(nanoseconds(spin < seconds ? spin : seconds));
    }
    PyEval_RestoreThread(thread);
  }
  size_t bytes = 0;
  const char* reply = end.TakeReply(bytes);
  if (reply == nullptr) return Py_BuildValue("");
  return PyBytes_FromStringAndSize(reply, static_cast<Py_ssize_t>(bytes));
}

PyObject* State(PyObject* self, PyObject*) {
  return PyLong_FromLong(static_cast<int>(EndOf(self).state()));
}

PyObject* NeededCapacity(PyObject* self, PyObject*) {
  return PyLong_FromSize_t(EndOf(self).needed_capacity());
}

PyObject* Descriptor(PyObject* self, PyObject*) {
  return PyLong_FromLong(EndOf(self).descriptor());
}

PyObject* PrepareToSleep(PyObject* self, PyObject*) {
  return PyBool_FromLong(EndOf(self).PrepareToSleep() ? 1 : 0);
}

PyObject* CheckSocket(PyObject* self, PyObject*) {
  EndOf(self).CheckSocket();
  return Py_BuildValue("");
}

PyObject* Interrupt(PyObject* self, PyObject*) {
  EndOf(self).Interrupt();
  return Py_BuildValue("");
}

PyObject* UsualCapacity(PyObject*, PyObject* rows) {
  const size_t count = PyLong_AsSize_t(rows);
  if (PyErr_Occurred() != nullptr) return nullptr;
  return PyLong_FromSize_t(ClientEnd::UsualCapacity(count));
}

PyMethodDef end_methods[] = {{"send", Send, METH_O},
                             {"receive", Receive, METH_VARARGS},
                             {"state", State, METH_NOARGS},
                             {"needed_capacity", NeededCapacity, METH_NOARGS},
                             {"fileno", Descriptor, METH_NOARGS},
                             {"prepare_to_sleep", PrepareToSleep, METH_NOARGS},
                             {"check_socket", CheckSocket, METH_NOARGS},
                             {"interrupt", Interrupt, METH_NOARGS},
                             {}};
PyType_Slot end_slots[] = {{Py_tp_new, reinterpret_cast<void*>(NewEnd)},
                           {Py_tp_dealloc, reinterpret_cast<void*>(DeleteEnd)},
                           {Py_tp_methods, end_methods},
                           {}};
PyType_Spec end_spec = {"reflexd._mailbox.End", sizeof(EndObject), 0,
                        Py_TPFLAGS_DEFAULT, end_slots};

PyMethodDef functions[] = {{"usual_capacity", UsualCapacity, METH_O}, {}};
PyModuleDef definition = {PyModuleDef_HEAD_INIT, "reflexd._mailbox", nullptr,
                          -1, functions};

}  // namespace

PyMODINIT_FUNC PyInit__mailbox() {
  PyObject* module = PyModule_Create(&definition);
  if (module == nullptr) return nullptr;
  PyObject* type = PyType_FromSpec(&end_spec);
  const bool added = PyModule_AddObjectRef(module, "End", type) == 0;
  Py_XDECREF(type);
  if (added) return module;
  Py_DECREF(module);
  return nullptr;
}
