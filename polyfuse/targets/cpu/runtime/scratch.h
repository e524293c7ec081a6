// Working memory for a team's threads, kept between launches so that it is warm and causes no faults.
#pragma once
#include <stdlib.h>

#include "pool.h"

namespace pf {

// A block of the pool for each rank.
struct Scratch {
  struct Share {
    void* data;
    Bytes size;
  };
  Scratch* next;
  pthread_t last_user;
  unsigned idle_ticks;
  int ranks;
  Share shares[];

  void drop(int rank, Pool& pool) {
    if (shares[rank].data) pool.give_back(shares[rank].data);
    shares[rank] = {};
  }
};

// The scratch that no launch is using.
class IdleScratch {
 public:
  Mutex mutex;

  // Null if the system has no memory left.
  Scratch* take(int ranks) {
    const pthread_t self = pthread_self();
    {
      Lock lock(mutex);
      // The caller's own is in the caches of its team.
      Scratch** found = nullptr;
      for (Scratch** at = &first; *at; at = &(*at)->next)
        if ((*at)->ranks >= ranks && (!found || pthread_equal((*at)->last_user, self))) {
          found = at;
          if (pthread_equal((*at)->last_user, self)) break;
        }
      if (Scratch* scratch = found ? *found : nullptr) return *found = scratch->next, scratch;
    }
    auto* scratch = static_cast<Scratch*>(calloc(1, sizeof(Scratch) + ranks * sizeof(Scratch::Share)));
    if (scratch) scratch->ranks = ranks;
    return scratch;
  }

  void give_back(Scratch* scratch, Pool& pool) {
    for (int rank = 0; rank < scratch->ranks; ++rank)
      if (scratch->shares[rank].size > LARGEST_KEPT) scratch->drop(rank, pool);
    scratch->last_user = pthread_self(), scratch->idle_ticks = 0;
    Lock lock(mutex);
    scratch->next = first, first = scratch;
  }

  // Returns to the pool what has been idle for more than `most` calls of this.
  void age(unsigned most, Pool& pool) {
    Lock lock(mutex);
    for (Scratch** at = &first; Scratch* scratch = *at;) {
      if (++scratch->idle_ticks <= most) {
        at = &scratch->next;
        continue;
      }
      *at = scratch->next;
      for (int rank = 0; rank < scratch->ranks; ++rank) scratch->drop(rank, pool);
      free(scratch);
    }
  }

  bool any() {
    Lock lock(mutex);
    return first;
  }

 private:
  // A larger share is left to the pool, or kernels that need little would hold on to it.
  static constexpr Bytes LARGEST_KEPT = 16 << 20;

  Scratch* first = nullptr;
};

}  // namespace pf
