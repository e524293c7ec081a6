// Makes ordinary tensors whose storage has the pool for its allocator.
//
// torch's headers take seconds to compile, so the three types that cross the boundary are declared
// again here. `polyfuse_allocator` tries them on torch's own allocator before it trusts them.
#pragma once
#include "memory.h"
#include "python.h"

namespace pf {

using Deleter = void (*)(void*);

// c10::DataPtr. The destructor makes it a type that is returned through memory, as the real one is.
struct DataPtr {
  void* data;
  Deleter deleter;
  void* context;
  signed char device_type, device_index;
  ~DataPtr() {}
};

// c10::Allocator
struct Allocator {
  virtual ~Allocator() {}
  virtual DataPtr allocate(Bytes size) = 0;
  virtual bool is_simple_data_ptr(const DataPtr& pointer) const { return pointer.data == pointer.context; }
  virtual Deleter raw_deleter() const { return nullptr; }
  virtual void copy_data(void* to, const void* from, Bytes size) const { __builtin_memcpy(to, from, size); }
};

// at::TensorBase
struct Tensor {
  void* impl;
  ~Tensor() {}
};

struct Extents {
  const long long* data;
  Bytes count;
};

// Filled in by native.py, in this order.
struct Torch {
  Allocator* (*default_allocator)();
  Tensor (*empty_strided)(Extents shape, Extents strides, Allocator*, Bytes keys, signed char type);
  PyObject* (*wrap)(const Tensor&);
  int (*delete_tensor)(Tensor*);
  Bytes dispatch_keys, object_header_bytes, smallest_pooled;
};
static Torch torch;

struct PoolAllocator : Allocator {
  DataPtr allocate(Bytes size) override {
    if (void* data = size >= torch.smallest_pooled ? take_memory(size) : nullptr)
      return {data, [](void* context) { pool.give_back(context), start_sweeping(); }, data, 0, -1};
    return torch.default_allocator()->allocate(size);
  }
};
static Allocator* allocator;

constexpr long MOST_DIMENSIONS = 16;

// The length of a sequence of sizes, or -1 if it is anything else.
static long read_extents(PyObject* sequence, long long* to) {
  PyObject* tuple = PySequence_Tuple(sequence);
  if (!tuple) return -1;
  long count = PyTuple_Size(tuple);
  for (long i = 0; i < count; ++i)
    if (i == MOST_DIMENSIONS || (to[i] = PyLong_AsLongLong(PyTuple_GetItem(tuple, i))) < 0) count = -1;
  Py_DecRef(tuple);
  return count;
}

// `plain` does the same in Python. It takes whatever is unusual, and words the errors.
static PyObject* allocate(PyObject* plain, PyObject* const* given, long count) {
  if (count != 3) return PyErr_Format(PyExc_TypeError, "expected a shape, strides and a dtype");
  long long shape[MOST_DIMENSIONS], strides[MOST_DIMENSIONS];
  const long rank = read_extents(given[0], shape);
  if (rank >= 0 && read_extents(given[1], strides) == rank) {
    const signed char type = reinterpret_cast<const char*>(given[2])[torch.object_header_bytes];
    try {
      const Bytes n = rank;
      auto* tensor = new Tensor(torch.empty_strided({shape, n}, {strides, n}, allocator, torch.dispatch_keys, type));
      PyObject* wrapped = torch.wrap(*tensor);
      torch.delete_tensor(tensor);
      return wrapped;
    } catch (...) {
      polyfuse_release_memory();  // It may have been short.
    }
  }
  PyErr_Clear();
  return PyObject_CallFunctionObjArgs(plain, given[0], given[1], given[2], nullptr);
}

static bool layouts_match() {
  Allocator* stock = torch.default_allocator();
  const DataPtr probe = stock->allocate(1);
  const bool match = probe.data && probe.context == probe.data && probe.deleter == stock->raw_deleter() &&
                     probe.device_type == 0 && probe.device_index == -1;
  if (match) probe.deleter(probe.context);
  return match;
}

extern "C" PF_VISIBLE PyObject* polyfuse_allocator(const Torch* facts, PyObject* plain) {
  static PyMethodDef method{"allocate", allocate, METH_FASTCALL, nullptr};
  torch = *facts;
  try {
    // Never destroyed: tensors may be freed at any point of the process's exit.
    if (layouts_match()) allocator = new PoolAllocator;
  } catch (...) {
  }
  if (!allocator) return Py_IncRef(plain), plain;
  return PyCFunction_NewEx(&method, plain, nullptr);
}

}  // namespace pf
