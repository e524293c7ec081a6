// Calls kernels from Python, on the threads of the OpenMP runtime that torch has loaded.
#pragma once
#include "barrier.h"
#include "python.h"
#include "threads.h"

namespace pf {

constexpr Bytes SMALLEST_SCRATCH = 64 << 10;

struct Region : Barrier {
  alignas(64) Body body;
  const Word* arguments;
  int most_threads = 1;
  Scratch* kept = nullptr;
};

static PyObject* out_of_memory;  // the exception's class

static void take_part(void* data) {
  auto* region = static_cast<Region*>(data);
  const int rank = threads.rank(), present = threads.size();
  const int size = present < region->most_threads ? present : region->most_threads;
  if (rank < size) region->body(region->arguments, rank, size, region);
}

static void* scratch_of(TeamServices* services, int rank, long long bytes) {
  Scratch* scratch = static_cast<Region*>(services)->kept;
  Scratch::Share& share = scratch->shares[rank];
  if (Bytes(bytes) <= share.size && share.data) return share.data;
  scratch->drop(rank, pool);
  const Bytes size = Bytes(bytes) > SMALLEST_SCRATCH ? bytes : SMALLEST_SCRATCH;
  if ((share.data = take_memory(size))) share.size = size;
  return share.data;
}

// Gives each thread its scratch beforehand, since one that left the others would hang their
// barriers. If there is too little for all, the first thread works alone.
static bool reserve(Region& region, long long bytes) {
  int served = 0;
  while (served < region.most_threads && scratch_of(&region, served, bytes)) ++served;
  if (served == region.most_threads) return true;
  for (int rank = 1; rank < served; ++rank) region.kept->drop(rank, pool);
  region.most_threads = 1;
  return served;
}

static void run_region(Region& region) {
  if (region.most_threads == 1) return region.body(region.arguments, 0, 1, &region);
  const void* shown[region.most_threads];
  __builtin_memset(shown, 0, sizeof shown);
  region.shown = shown;
  // Always the whole team: OpenMP ends the threads that a smaller region leaves out.
  threads.parallel(take_part, &region, 0, 0);
}

// False if memory ran out.
static bool run(const Entry& entry, const Word* arguments) {
  const long long useful = entry.threads(arguments);
  const int wanted = useful > 1 && threads.parallel ? threads.wanted() : 1;
  Region region{{{wait_for_all, nullptr, scratch_of}}, entry.body, arguments};
  if (wanted > 1 && can_have_team(wanted)) region.most_threads = useful < wanted ? useful : wanted;
  if (!entry.scratch) return run_region(region), true;
  if (!(region.kept = idle_scratch.take(wanted))) return false;
  const bool has_memory = reserve(region, entry.scratch(arguments));
  if (has_memory) run_region(region);
  idle_scratch.give_back(region.kept, pool);
  start_sweeping();
  return has_memory && !region.lacked_memory;
}

// `self` is bytes: the address of an Entry, then 'i' or 'f' for each parameter.
static PyObject* launch(PyObject* self, PyObject* const* given, long count) {
  const char* description = PyBytes_AsString(self);
  const Entry* entry;
  __builtin_memcpy(&entry, description, sizeof entry);
  const char* kinds = description + sizeof entry;
  if (const long expected = PyBytes_Size(self) - sizeof entry; count != expected)
    return PyErr_Format(PyExc_TypeError, "the kernel takes %ld arguments, not %ld", expected, count);
  Word arguments[count + 1];
  for (long i = 0; i < count; ++i) {
    const bool suspect = kinds[i] == 'f' ? (arguments[i].real = PyFloat_AsDouble(given[i])) == -1
                                         : (arguments[i].integer = PyLong_AsLongLong(given[i])) == -1;
    if (suspect && PyErr_Occurred()) return nullptr;
  }
  void* state = PyEval_SaveThread();
  const bool done = run(*entry, arguments);
  PyEval_RestoreThread(state);
  if (!done) return PyErr_Format(out_of_memory, "can't allocate memory: there is too little for a CPU kernel's scratch");
  Py_IncRef(&_Py_NoneStruct);
  return &_Py_NoneStruct;
}

extern "C" PF_VISIBLE PyObject* polyfuse_launcher(PyObject* description, PyObject* memory_error) {
  static PyMethodDef method{"launch", launch, METH_FASTCALL, nullptr};
  out_of_memory = memory_error;
  return PyCFunction_NewEx(&method, description, nullptr);
}

}  // namespace pf
