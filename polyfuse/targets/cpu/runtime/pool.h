// Large blocks of memory, kept after use so that the next call finds their pages already mapped.
//
// A request takes an idle block of about its size, or else a new one. If that would take the pool
// past the recent peak of its live bytes, it splits a larger block instead. If there is none, the
// pool may grow by half of that peak before it unmaps idle blocks.
#pragma once
#include <sys/mman.h>

#include "budget.h"
#include "mutex.h"

namespace pf {

// How many calls of `age` memory may stay unused for, and a peak is remembered for.
constexpr unsigned KEPT_TICKS = 10;

class Pool {
 public:
  Mutex mutex;
  Budget budget;

  // Null if the system has no memory left.
  void* take(Bytes wanted) {
    const Bytes size = size_class(wanted) + PAGE;
    Block* block = reuse(size);
    if (!block && !(block = map(size))) return nullptr;
    return block + 1;
  }

  void give_back(void* data) {
    Block* block = static_cast<Block*>(data) - 1;
    {
      Lock lock(mutex);
      live -= block->size;
      if (Block* next = block->after; next && next->is_idle) unlink(next), merge(block, next);
      if (Block* last = block->before; last && last->is_idle) unlink(last), merge(last, block), block = last;
      link(block);
      if (idle <= idle_limit()) return;
    }
    trim();
  }

  // Unmaps every idle block. The peak is forgotten too, so that what is freed next is not kept.
  void release() {
    {
      Lock lock(mutex);
      for (Bytes& each : peaks) each = 0;
      peak = 0;
    }
    while (evict([&] { return oldest; })) {}
  }

  void age() {
    {
      Lock lock(mutex);
      peak = peaks[++now % KEPT_TICKS] = live;
      for (Bytes each : peaks) peak = each > peak ? each : peak;
    }
    while (evict([&] { return oldest && now - oldest->idle_since > KEPT_TICKS ? oldest : nullptr; })) {}
    check_budget();
    trim();
  }

  bool has_idle() {
    Lock lock(mutex);
    return idle;
  }

 private:
  static constexpr Bytes PAGE = 4096, HUGE_PAGE = 2 << 20;
  // Blocks in huge pages would all fall on the same cache sets if they all began alike.
  static constexpr Bytes COLOURS = 16;
  static constexpr Bytes SLACK = 32 << 20;  // above any peak
  static constexpr Bytes SMALLEST_PIECE = 64 << 10;

  // It starts a run of `size` bytes, in whole pages.
  struct alignas(64) Block {
    Block *older, *newer;   // among the idle ones
    Block *before, *after;  // among the pieces of one mapping
    Bytes size;
    Bytes lead, trail;  // bytes before and after it that are unmapped with it
    unsigned idle_since;
    bool is_idle;
  };

  Block *newest = nullptr, *oldest = nullptr;
  Bytes idle = 0, live = 0, made = 0;
  long allowance = 0;  // what the pool could grow to, as of `unchecked` mapped bytes ago
  Bytes unchecked = SLACK;
  Bytes peak = 0, peaks[KEPT_TICKS] = {};
  unsigned now = 0;

  static Bytes round_up(Bytes size, Bytes step) { return (size + step - 1) / step * step; }

  // Eight classes for each power of two, so that sizes that vary find blocks to reuse.
  static Bytes size_class(Bytes size) {
    const Bytes step = (1ul << (63 - __builtin_clzl(size | 1))) / 8;
    return round_up(size, step > PAGE ? step : PAGE);
  }

  // PyTorch's own allocations cannot ask the pool for memory, so they are left half of the room.
  Bytes most_idle() const {
    const long half = (allowance - long(live)) / 2;
    return half < 0 ? 0 : Bytes(half) < budget.most_idle ? half : budget.most_idle;
  }

  Bytes idle_limit() const {
    const Bytes total = peak + peak / 2 + SLACK, limit = total > live ? total - live : 0;
    return limit < most_idle() ? limit : most_idle();
  }

  void note_peak() {
    if (Bytes& latest = peaks[now % KEPT_TICKS]; live > latest) latest = live;
    if (live > peak) peak = live;
  }

  Block* reuse(Bytes size) {
    Lock lock(mutex);
    // The block that was used last is the likeliest to be in a cache.
    Block *block = newest, *larger = nullptr;
    for (; block && (block->size < size || block->size > size + size / 4); block = block->older)
      if (block->size > size && (!larger || block->size < larger->size)) larger = block;
    if (block) {
      unlink(block);
    } else if (larger && live + idle + size > peak + SLACK) {
      unlink(block = larger);
      if (block->size >= size + SMALLEST_PIECE) split(block, size);
    } else {
      return nullptr;
    }
    live += block->size;
    note_peak();
    return block;
  }

  Block* map(Bytes size) {
    if (__atomic_add_fetch(&unchecked, size, __ATOMIC_RELAXED) >= SLACK) check_budget();
    Block* block = size < HUGE_PAGE ? map_pages(size) : map_huge_pages(size);
    if (!block) return nullptr;
    {
      Lock lock(mutex);
      live += block->size = size;
      note_peak();
    }
    trim();  // before the new pages are touched
    return block;
  }

  static Block* map_pages(Bytes size) {
    void* mapping = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return mapping == MAP_FAILED ? nullptr : static_cast<Block*>(mapping);
  }

  Block* map_huge_pages(Bytes size) {
    const Bytes lead = __atomic_fetch_add(&made, 1, __ATOMIC_RELAXED) % COLOURS * PAGE, used = lead + size;
    // The end gets a huge page only if it fills half of one.
    const Bytes kept = used % HUGE_PAGE < HUGE_PAGE / 2 ? used : round_up(used, HUGE_PAGE);
    char* const mapping = reinterpret_cast<char*>(map_pages(kept + HUGE_PAGE));
    if (!mapping) return nullptr;
    const Bytes skipped = -reinterpret_cast<Bytes>(mapping) % HUGE_PAGE;
    if (skipped) munmap(mapping, skipped);
    munmap(mapping + skipped + kept, HUGE_PAGE - skipped);
#ifdef MADV_HUGEPAGE
    madvise(mapping + skipped, kept, MADV_HUGEPAGE);
#endif
    auto* block = reinterpret_cast<Block*>(mapping + skipped + lead);
    block->lead = lead, block->trail = kept - used;
    return block;
  }

  void split(Block* block, Bytes size) {
    auto* rest = reinterpret_cast<Block*>(reinterpret_cast<char*>(block) + size);
    *rest = {nullptr, nullptr, block, block->after, block->size - size, 0, block->trail};
    if (rest->after) rest->after->before = rest;
    block->after = rest, block->size = size, block->trail = 0;
    link(rest);
  }

  static void merge(Block* first, Block* second) {
    first->size += second->size, first->trail = second->trail;
    if ((first->after = second->after)) first->after->before = first;
  }

  void link(Block* block) {
    block->older = newest, block->newer = nullptr;
    (newest ? newest->newer : oldest) = block;
    newest = block;
    block->is_idle = true, block->idle_since = now;
    idle += block->size;
  }

  void unlink(Block* block) {
    (block->newer ? block->newer->older : newest) = block->older;
    (block->older ? block->older->newer : oldest) = block->newer;
    block->is_idle = false;
    idle -= block->size;
  }

  // Unmaps the idle block that `choose` gives, if it gives one.
  template <class Choose> bool evict(Choose choose) {
    Block* block;
    {
      Lock lock(mutex);
      if (!(block = choose())) return false;
      unlink(block);
      if (block->before) block->before->after = nullptr;
      if (block->after) block->after->before = nullptr;
    }
    munmap(reinterpret_cast<char*>(block) - block->lead, block->lead + block->size + block->trail);
    return true;
  }

  // The smallest blocks go first, since the others can be split to stand in for them.
  Block* surplus() const {
    if (idle <= idle_limit()) return nullptr;
    Block* smallest = oldest;
    for (Block* block = oldest; block; block = block->newer) {
      if (block->size > most_idle()) return block;
      if (block->size < smallest->size) smallest = block;
    }
    return smallest;
  }

  void trim() {
    while (evict([&] { return surplus(); })) {}
  }

  void check_budget() {
    __atomic_store_n(&unchecked, 0, __ATOMIC_RELAXED);
    const long room = budget.room();
    Lock lock(mutex);
    allowance = room + long(live + idle);
  }
};

}  // namespace pf
