// Working memory that each thread keeps between launches, so that it is warm and causes no faults.
#pragma once
#include <pthread.h>
#include <stdlib.h>

namespace pf {

static void* scratch(long long bytes) {
  constexpr long long PAGE = 4096;
  static pthread_key_t freed_at_exit;
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  static __thread void* memory;
  static __thread long long room;
  if (bytes > room) {
    pthread_once(&once, [] { pthread_key_create(&freed_at_exit, free); });
    free(memory);
    room = (bytes + PAGE - 1) / PAGE * PAGE;
    if (!(memory = aligned_alloc(PAGE, room))) abort();
    pthread_setspecific(freed_at_exit, memory);
  }
  return memory;
}

}  // namespace pf
