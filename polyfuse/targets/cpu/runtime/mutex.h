// A mutex that needs no constructor and no destructor, since tensors may be freed during the exit.
#pragma once
#include <pthread.h>

namespace pf {

struct Mutex {
  pthread_mutex_t native = PTHREAD_MUTEX_INITIALIZER;
  void lock() { pthread_mutex_lock(&native); }
  void unlock() { pthread_mutex_unlock(&native); }
};

struct Lock {
  Mutex& mutex;
  explicit Lock(Mutex& mutex) : mutex(mutex) { mutex.lock(); }
  ~Lock() { mutex.unlock(); }
};

}  // namespace pf
