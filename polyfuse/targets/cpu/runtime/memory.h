// The process's pool and scratch, and when they are given back: when memory is short, when asked,
// in a forked child, and by a thread that lives only while some of them is idle.
#pragma once
#include <signal.h>

#include "launch.h"
#include "scratch.h"

namespace pf {

static Pool pool;
static IdleScratch idle_scratch;
static Bytes tick_microseconds;
static bool sweeping;

extern "C" PF_VISIBLE void polyfuse_release_memory() {
  idle_scratch.age(0, pool);
  pool.release();
}

// Null if the system has no memory left, even after the idle memory has gone back to it.
static void* take_memory(Bytes size) {
  if (void* data = pool.take(size)) return data;
  polyfuse_release_memory();
  return pool.take(size);
}

static void* sweep(void*) {
#ifdef __linux__
  pthread_setname_np(pthread_self(), "polyfuse-sweep");
#endif
  do {
    usleep(tick_microseconds);
    idle_scratch.age(1, pool);
    pool.age();
    // First, so that whoever makes memory idle after the look starts another thread.
    __atomic_store_n(&sweeping, false, __ATOMIC_SEQ_CST);
  } while ((idle_scratch.any() || pool.has_idle()) && !__atomic_exchange_n(&sweeping, true, __ATOMIC_SEQ_CST));
  return nullptr;
}

// To be called after memory has become idle. If no thread can start, the next call tries again.
static void start_sweeping() {
  if (__atomic_load_n(&sweeping, __ATOMIC_SEQ_CST) || __atomic_exchange_n(&sweeping, true, __ATOMIC_SEQ_CST)) return;
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, 1 << 20);
  pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
  // The program's signals must go to its own threads.
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  pthread_t thread;
  if (pthread_create(&thread, &attributes, sweep, nullptr)) __atomic_store_n(&sweeping, false, __ATOMIC_SEQ_CST);
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  pthread_attr_destroy(&attributes);
}

static void lock_memory() { idle_scratch.mutex.lock(), pool.mutex.lock(); }
static void unlock_memory() { pool.mutex.unlock(), idle_scratch.mutex.unlock(); }

extern "C" PF_VISIBLE void polyfuse_use_memory(const Budget* budget, int idle_milliseconds) {
  pool.budget = *budget;
  tick_microseconds = 1000ul * idle_milliseconds / KEPT_TICKS;
  pthread_atfork(lock_memory, unlock_memory, [] {
    unlock_memory();
    sweeping = false;
    // Idle pages that the child kept would be copied when the parent next writes to them.
    polyfuse_release_memory();
  });
}

}  // namespace pf
