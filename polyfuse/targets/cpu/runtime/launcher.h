// Calls kernels from Python, on the threads of the OpenMP runtime that torch has loaded.
#pragma once
#include <pthread.h>
#include <sched.h>

#include "launch.h"
#include "python.h"
#include "scratch.h"

namespace pf {

constexpr int SPINS_BEFORE_YIELDING = 2000;

struct Threads {
  int (*wanted)();  // at::get_num_threads
  void (*parallel)(void (*)(void*), void*, unsigned, unsigned);
  int (*rank)();
  int (*size)();
};
static Threads threads;

struct Region : Meeting {
  Body body;
  const Word* arguments;
  int most_threads;
  alignas(64) int arrived = 0;
  int round = 0;
};

// OpenMP's own barrier would wait for the threads that sit a small kernel out.
static void wait_for_all(Meeting* meeting, int size) {
  auto* region = static_cast<Region*>(meeting);
  const int round = __atomic_load_n(&region->round, __ATOMIC_ACQUIRE);
  if (__atomic_add_fetch(&region->arrived, 1, __ATOMIC_ACQ_REL) == size) {
    __atomic_store_n(&region->arrived, 0, __ATOMIC_RELAXED);
    __atomic_store_n(&region->round, round ^ 1, __ATOMIC_RELEASE);
    return;
  }
  for (int spins = 0; __atomic_load_n(&region->round, __ATOMIC_ACQUIRE) == round;) {
    if (spins == SPINS_BEFORE_YIELDING) sched_yield();
    else ++spins;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#endif
  }
}

static void take_part(void* data) {
  auto* region = static_cast<Region*>(data);
  const int rank = threads.rank(), present = threads.size();
  const int size = present < region->most_threads ? present : region->most_threads;
  if (rank < size) region->body(region->arguments, rank, size, region);
}

static void run(const Entry& entry, const Word* arguments) {
  const long long useful = entry.threads(arguments);
  const int wanted = useful > 1 && threads.parallel ? threads.wanted() : 1;
  if (wanted <= 1) {
    Meeting alone{nullptr, nullptr, scratch};
    return entry.body(arguments, 0, 1, &alone);
  }
  const int size = useful < wanted ? useful : wanted;
  const void* shown[size];
  Region region{{wait_for_all, shown, scratch}, entry.body, arguments, size};
  // Always the whole team: OpenMP ends the threads that a smaller region leaves out.
  threads.parallel(take_part, &region, 0, 0);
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
  run(*entry, arguments);
  PyEval_RestoreThread(state);
  Py_IncRef(&_Py_NoneStruct);
  return &_Py_NoneStruct;
}

extern "C" PF_VISIBLE PyObject* polyfuse_launcher(PyObject* description) {
  static PyMethodDef method{"launch", launch, METH_FASTCALL, nullptr};
  return PyCFunction_NewEx(&method, description, nullptr);
}

extern "C" PF_VISIBLE void polyfuse_use_threads(void* const* functions) {
  __builtin_memcpy(&threads, functions, sizeof threads);
  // The pool's threads do not survive a fork, and GNU OpenMP would wait for them for ever.
  pthread_atfork(nullptr, nullptr, [] { threads.parallel = nullptr; });
}

}  // namespace pf
