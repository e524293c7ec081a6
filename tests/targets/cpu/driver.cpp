// Runs one kernel with no Python, for machines that are only emulated.
// It reads the counts of buffers, parameters and threads, each buffer after its size, and the
// numbers; it writes the buffers.
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "launch.h"

extern const pf::Entry* ENTRIES[];

static const pf::Entry* entry;
static pf::Word arguments[256];
static const void* shown[16];
static pthread_barrier_t barrier;
static pf::TeamServices services{[](pf::TeamServices*, int) { pthread_barrier_wait(&barrier); }, shown,
                           [](pf::TeamServices*, int, long long bytes) { return aligned_alloc(64, bytes / 64 * 64 + 64); }};
static long long threads;

static long long next_word() {
  long long word;
  if (fread(&word, sizeof word, 1, stdin) != 1) abort();
  return word;
}

static void* take_part(void* rank) {
  entry->body(arguments, reinterpret_cast<long>(rank), threads, &services);
  return nullptr;
}

int main(int, char** words) {
  entry = ENTRIES[atoi(words[1])];
  const long long buffers = next_word(), parameters = next_word();
  threads = next_word();
  long long sizes[256];
  for (int i = 0; i < buffers; ++i) {
    arguments[i].address = malloc(sizes[i] = next_word());
    if (fread(arguments[i].address, 1, sizes[i], stdin) != size_t(sizes[i])) abort();
  }
  for (int i = buffers; i < parameters; ++i) arguments[i].integer = next_word();

  pthread_t team[16];
  pthread_barrier_init(&barrier, nullptr, threads);
  for (long rank = 0; rank < threads; ++rank)
    pthread_create(team + rank, nullptr, take_part, reinterpret_cast<void*>(rank));
  for (long rank = 0; rank < threads; ++rank) pthread_join(team[rank], nullptr);
  for (int i = 0; i < buffers; ++i) fwrite(arguments[i].address, 1, sizes[i], stdout);
}
