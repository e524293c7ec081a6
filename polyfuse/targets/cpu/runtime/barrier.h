// Where the threads of a launch wait for each other.
#pragma once
#include <sched.h>

#include "launch.h"

namespace pf {

constexpr int SPINS_BEFORE_YIELDING = 2000;

// One turn of a loop that waits for another thread. `spins` starts at 0.
inline void relax(int& spins) {
  if (spins == SPINS_BEFORE_YIELDING) sched_yield();
  else ++spins;
#if defined(__x86_64__)
  __builtin_ia32_pause();
#endif
}

// OpenMP's own would wait for the threads that have no part in a small kernel.
struct Barrier : TeamServices {
  alignas(64) int arrived = 0;
  int round = 0;
};

inline void wait_for_all(TeamServices* services, int size) {
  auto* barrier = static_cast<Barrier*>(services);
  const int round = __atomic_load_n(&barrier->round, __ATOMIC_ACQUIRE);
  if (__atomic_add_fetch(&barrier->arrived, 1, __ATOMIC_ACQ_REL) == size) {
    __atomic_store_n(&barrier->arrived, 0, __ATOMIC_RELAXED);
    __atomic_store_n(&barrier->round, round ^ 1, __ATOMIC_RELEASE);
    return;
  }
  for (int spins = 0; __atomic_load_n(&barrier->round, __ATOMIC_ACQUIRE) == round;) relax(spins);
}

}  // namespace pf
