// The few parts of Python's stable ABI that the runtime uses, so that it builds without Python.h.
#pragma once

extern "C" {
struct PyObject;
using PyFastFunction = PyObject* (*)(PyObject* self, PyObject* const* arguments, long count);
struct PyMethodDef {
  const char* name;
  PyFastFunction function;
  int flags;
  const char* doc;
};
constexpr int METH_FASTCALL = 0x80;

extern PyObject _Py_NoneStruct, *PyExc_TypeError;
void Py_IncRef(PyObject*);
void Py_DecRef(PyObject*);
PyObject* PyCFunction_NewEx(PyMethodDef*, PyObject* self, PyObject* module);
PyObject* PyObject_CallFunctionObjArgs(PyObject*, ...);
long long PyLong_AsLongLong(PyObject*);
double PyFloat_AsDouble(PyObject*);
char* PyBytes_AsString(PyObject*);
long PyBytes_Size(PyObject*);
PyObject* PySequence_Tuple(PyObject*);
long PyTuple_Size(PyObject*);
PyObject* PyTuple_GetItem(PyObject*, long);
PyObject* PyErr_Occurred();
PyObject* PyErr_Format(PyObject*, const char*, ...);
void PyErr_Clear();
void* PyEval_SaveThread();
void PyEval_RestoreThread(void*);
}


