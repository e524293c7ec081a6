// A library's memory. Large blocks come from a pool, so that a repeated run causes no page faults.
#pragma once
#include <time.h>

#include <new>

#include "../../runtime/pool.h"
#include "model.h"

// The sanitizer watches the bounds of only what `malloc` gave.
#if defined(__SANITIZE_ADDRESS__)
#define PF_POOLS false
#elif defined(__has_feature)
#define PF_POOLS !__has_feature(address_sanitizer)
#else
#define PF_POOLS true
#endif

namespace pf {

constexpr f64 MOST_BYTES = 0x1p46;

// Null if there is no memory for it.
template <class T, class... Arguments> T* make(Arguments&&... arguments) {
  void* memory;
  return posix_memalign(&memory, 64, sizeof(T)) ? nullptr : new (memory) T(arguments...);
}

template <class T> void unmake(T* made) { made->~T(), free(made); }

// An object that ends with its last user.
template <class T> class Counted {
 public:
  T* hold() { return __atomic_add_fetch(&users, 1, __ATOMIC_RELAXED), static_cast<T*>(this); }
  void drop() {
    if (!__atomic_sub_fetch(&users, 1, __ATOMIC_ACQ_REL)) unmake(static_cast<T*>(this));
  }

 private:
  int users = 1;
};

// It comes before a block's data, and links the blocks that one call holds.
struct alignas(64) Block {
  Block *previous, *next;
  bool is_pooled;

  static Block* of(void* data) { return static_cast<Block*>(data) - 1; }
};

class Memory : public Counted<Memory> {
 public:
  // One that `reuses` nothing gives its blocks straight back to the system.
  explicit Memory(bool reuses) {
    const Bytes all = Bytes(sysconf(_SC_PHYS_PAGES)) * sysconf(_SC_PAGESIZE);
    pool.budget = {all, reuses ? all / 4 : 0};
  }
  ~Memory() { pool.release(); }

  // Aligned to a cache line. Null if there is too little.
  char* take(f64 bytes) {
    if (!(bytes >= 0 && bytes < MOST_BYTES)) return nullptr;
    const Bytes size = sizeof(Block) + Bytes(bytes);
    const bool is_pooled = PF_POOLS && size >= SMALLEST_POOLED;
    void* found = attempt(size, is_pooled);
    if (!found) pool.release(), found = attempt(size, is_pooled);
    return found ? reinterpret_cast<char*>(new (found) Block{nullptr, nullptr, is_pooled} + 1) : nullptr;
  }

  void give_back(void* data) {
    if (!data) return;
    Block* block = Block::of(data);
    block->is_pooled ? pool.give_back(block) : free(block);
  }

  // To be called after each run. The pool forgets a peak, and an idle block, after ten seconds of runs.
  void age() {
    timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    if (__atomic_exchange_n(&second, now.tv_sec, __ATOMIC_RELAXED) != now.tv_sec) pool.age();
  }

  void stop_reusing() {
    {
      Lock lock(pool.mutex);
      pool.budget.most_idle = 0;
    }
    pool.release();
  }

 private:
  static constexpr Bytes SMALLEST_POOLED = 64 << 10;

  void* attempt(Bytes size, bool is_pooled) {
    void* found;
    return is_pooled ? pool.take(size) : posix_memalign(&found, 64, size) ? nullptr : found;
  }

  Pool pool;
  time_t second = 0;
};

}  // namespace pf
