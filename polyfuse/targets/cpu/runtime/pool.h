// Large blocks of memory, kept after use so that the next call finds their pages already mapped.
#pragma once
#include <pthread.h>
#include <sys/mman.h>

namespace pf {

using Bytes = unsigned long;

class Pool {
 public:
  Bytes most_idle = 0;

  // Null if the system has no memory left.
  void* take(Bytes wanted) {
    const Bytes size = size_class(wanted);
    lock();
    // The block that was used last is the likeliest to be in a cache.
    Block* block = newest;
    while (block && (block->size < size || block->size > size + size / 4)) block = block->older;
    if (block) unlink(block);
    const Bytes colour = block ? 0 : made++ % COLOURS;
    unlock();
    if (!block && !(block = map(size, colour))) trim(0);
    return block ? block + 1 : nullptr;
  }

  void give_back(void* data) {
    Block* block = static_cast<Block*>(data) - 1;
    if (block->size > most_idle) return unmap(block);
    lock();
    block->older = newest, block->newer = nullptr;
    (newest ? newest->newer : oldest) = block;
    newest = block;
    const bool over = (idle += block->size) > most_idle;
    unlock();
    if (over) trim(most_idle);
  }

  void lock() { pthread_mutex_lock(&mutex); }
  void unlock() { pthread_mutex_unlock(&mutex); }

 private:
  static constexpr Bytes PAGE = 4096, HUGE_PAGE = 2 << 20;
  // Blocks in huge pages would all fall on the same cache sets if they all began alike.
  static constexpr Bytes COLOURS = 16;

  struct alignas(64) Block {
    Block *older, *newer;
    void* mapping;
    Bytes mapped, size;
  };

  pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
  Block *newest = nullptr, *oldest = nullptr;
  Bytes idle = 0, made = 0;

  static Bytes round_up(Bytes size, Bytes step) { return (size + step - 1) / step * step; }

  // Eight classes for each power of two, so that sizes that vary find blocks to reuse.
  static Bytes size_class(Bytes size) { return round_up(size, (1ul << (63 - __builtin_clzl(size))) / 8); }

  static Block* map(Bytes size, Bytes colour) {
    const bool huge = size >= HUGE_PAGE;
    const Bytes mapped = size + sizeof(Block) + (huge ? HUGE_PAGE + COLOURS * PAGE : 0);
    void* mapping = mmap(nullptr, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapping == MAP_FAILED) return nullptr;
    Bytes start = reinterpret_cast<Bytes>(mapping);
    if (huge) {
      start = round_up(start, HUGE_PAGE) + colour * PAGE;
#ifdef MADV_HUGEPAGE
      madvise(mapping, mapped, MADV_HUGEPAGE);
#endif
    }
    auto* block = reinterpret_cast<Block*>(start);
    *block = {nullptr, nullptr, mapping, mapped, size};
    return block;
  }

  static void unmap(Block* block) { munmap(block->mapping, block->mapped); }

  void unlink(Block* block) {
    (block->newer ? block->newer->older : newest) = block->older;
    (block->older ? block->older->newer : oldest) = block->newer;
    idle -= block->size;
  }

  void trim(Bytes limit) {
    for (;;) {
      lock();
      Block* block = idle > limit ? oldest : nullptr;
      if (block) unlink(block);
      unlock();
      if (!block) return;
      unmap(block);
    }
  }
};

}  // namespace pf
