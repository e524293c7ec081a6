// The threads of one run, with their scratch. They wait for the next run when that one ends.
#pragma once
#include <signal.h>

#include "../../runtime/barrier.h"
#include "memory.h"

namespace pf {

class Workers : Barrier {
 public:
  const int capacity;
  Workers* next = nullptr;  // among the idle ones

  // Null if there is no memory for it. Threads start when a kernel first has work for them.
  static Workers* create(int capacity, Memory& memory) {
    Workers* workers = make<Workers>(capacity, memory);
    return !workers || (workers->members && workers->shown) ? workers : (unmake(workers), nullptr);
  }

  Workers(int capacity, Memory& memory) : Barrier{{wait_for_all, nullptr, scratch_of}}, capacity(capacity), memory(memory) {
    shown = reinterpret_cast<const void**>(memory.take(capacity * sizeof *shown));
    members = reinterpret_cast<Member*>(memory.take(capacity * sizeof *members));
    for (int rank = 0; members && rank < capacity; ++rank) new (members + rank) Member{this, rank};
  }

  ~Workers() {
    notice_fork();
    body = nullptr;
    for (int rank = 1; rank < started; ++rank) wake(members[rank]), pthread_join(members[rank].thread, nullptr);
    for (int rank = 0; members && rank < capacity; ++rank) memory.give_back(members[rank].scratch);
    memory.give_back(members), memory.give_back(shown);
  }

  // Only the thread that forks lives on in the child.
  void notice_fork() {
    if (process == getpid()) return;
    for (process = getpid(); started > 1;) {
      Member& member = members[--started];
      new (&member) Member{this, started, member.scratch, member.scratch_bytes};
    }
  }

  // False if memory ran out.
  bool run(const Entry& entry, const Word* given) {
    const i64 useful = entry.threads(given);
    size = useful > 1 ? start(useful < capacity ? useful : capacity) : 1;
    if (entry.scratch && !reserve(entry.scratch(given))) return false;
    body = entry.body, arguments = given, lacked_memory = false;
    __builtin_memset(shown, 0, size * sizeof *shown);
    __atomic_store_n(&working, size - 1, __ATOMIC_RELAXED);
    for (int rank = 1; rank < size; ++rank) wake(members[rank]);
    body(arguments, 0, size, this);
    for (int spins = 0; __atomic_load_n(&working, __ATOMIC_ACQUIRE);) relax(spins);
    return !lacked_memory;
  }

 private:
  // An idle thread sleeps after about a millisecond, which is longer than the gap between two tokens.
  static constexpr int WAITS_BEFORE_SLEEPING = SPINS_BEFORE_YIELDING + 3000;
  static constexpr i64 SMALLEST_SCRATCH = 64 << 10;

  struct alignas(64) Member {
    Workers* workers;
    int rank;
    char* scratch = nullptr;
    i64 scratch_bytes = 0;
    pthread_t thread = {};
    unsigned turn = 0;  // how many launches it has been given
    bool is_asleep = false;
    Mutex mutex;
    pthread_cond_t wakeup = PTHREAD_COND_INITIALIZER;
  };

  // How many threads there are, of those wanted.
  int start(int wanted) {
    if (started >= wanted) return wanted;
    // The program's signals must go to its own threads.
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    while (started < wanted && !pthread_create(&members[started].thread, nullptr, serve, members + started)) ++started;
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
    return started;
  }

  static void* serve(void* data) {
    Member& member = *static_cast<Member*>(data);
    Workers& workers = *member.workers;
    for (unsigned done = 0; await(member, done), workers.body; ++done) {
      workers.body(workers.arguments, member.rank, workers.size, &workers);
      __atomic_sub_fetch(&workers.working, 1, __ATOMIC_RELEASE);
    }
    return nullptr;
  }

  static void await(Member& member, unsigned done) {
    const auto is_idle = [&] { return __atomic_load_n(&member.turn, __ATOMIC_SEQ_CST) == done; };
    for (int waits = 0, spins = 0; waits < WAITS_BEFORE_SLEEPING; ++waits, relax(spins))
      if (!is_idle()) return;
    Lock lock(member.mutex);
    __atomic_store_n(&member.is_asleep, true, __ATOMIC_SEQ_CST);
    while (is_idle()) pthread_cond_wait(&member.wakeup, &member.mutex.native);
    __atomic_store_n(&member.is_asleep, false, __ATOMIC_SEQ_CST);
  }

  static void wake(Member& member) {
    __atomic_add_fetch(&member.turn, 1, __ATOMIC_SEQ_CST);
    if (!__atomic_load_n(&member.is_asleep, __ATOMIC_SEQ_CST)) return;
    Lock lock(member.mutex);
    pthread_cond_signal(&member.wakeup);
  }

  static void* scratch_of(TeamServices* services, int rank, i64 bytes) {
    Workers& workers = *static_cast<Workers*>(services);
    Member& member = workers.members[rank];
    if (member.scratch && bytes <= member.scratch_bytes) return member.scratch;
    workers.memory.give_back(member.scratch);
    member.scratch_bytes = bytes > SMALLEST_SCRATCH ? bytes : SMALLEST_SCRATCH;
    return member.scratch = workers.memory.take(member.scratch_bytes);
  }

  // Beforehand, since a thread that left the others would hang their barriers.
  bool reserve(i64 bytes) {
    for (int rank = 0; rank < size; ++rank)
      if (!scratch_of(this, rank, bytes)) return false;
    return true;
  }

  alignas(64) int working = 0;  // the threads besides the caller's that have yet to finish
  alignas(64) Body body = nullptr;  // Null ends the threads.
  const Word* arguments = nullptr;
  int size = 1, started = 1;
  pid_t process = getpid();
  Memory& memory;
  Member* members;
};

}  // namespace pf
