// The threads of the OpenMP runtime that torch uses.
#pragma once
#include "memory.h"

namespace pf {

// Filled in by native.py, in this order.
struct Threads {
  int (*wanted)();  // at::get_num_threads
  void (*parallel)(void (*)(void*), void*, unsigned, unsigned);
  int (*rank)();
  int (*size)();
  Bytes stack_bytes;  // 0 for the system's default
};
static Threads threads;
// The size of each calling thread's last team. Not `thread_local`, whose first use may abort.
static pthread_key_t last_team;

// Whether `count` more threads can exist at once.
static bool can_start(int count) {
  auto* started = static_cast<pthread_t*>(malloc(count * sizeof(pthread_t)));
  if (!started) return false;
  Mutex gate;
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  if (threads.stack_bytes) pthread_attr_setstacksize(&attributes, threads.stack_bytes);
  const auto pass = [](void* gate) -> void* { return Lock(*static_cast<Mutex*>(gate)), nullptr; };
  int done = 0;
  gate.lock();
  while (done < count && !pthread_create(started + done, &attributes, pass, &gate)) ++done;
  gate.unlock();
  for (int i = 0; i < done; ++i) pthread_join(started[i], nullptr);
  pthread_attr_destroy(&attributes);
  free(started);
  return done == count;
}

// OpenMP ends the process if it cannot start a thread, so those that a team may lack are tried first.
static bool can_have_team(int size) {
  const long last = reinterpret_cast<long>(pthread_getspecific(last_team));
  if (size == last) return true;
  if (const int lacking = size - (last ? last : 1); lacking > 0 && !can_start(lacking)) {
    polyfuse_release_memory();
    if (!can_start(lacking)) return false;
  }
  pthread_setspecific(last_team, reinterpret_cast<void*>(long(size)));
  return true;
}

extern "C" PF_VISIBLE void polyfuse_use_threads(const Threads* given) {
  if (pthread_key_create(&last_team, nullptr)) return;
  threads = *given;
  // The team's threads do not survive a fork, and GNU OpenMP would wait for them for ever.
  pthread_atfork(nullptr, nullptr, [] { threads.parallel = nullptr; });
}

}  // namespace pf
