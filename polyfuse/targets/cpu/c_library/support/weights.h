// Reading the weights. They are copied, since a mapped file that changed would kill the process.
#pragma once
#include <errno.h>
#include <sys/stat.h>

#include "workers.h"

namespace pf {

// A chunk is summed while it is in cache. Its sums cannot overflow, so they show any change of one
// or two words. tables.py computes the same.
constexpr i64 CHUNK_BYTES = 256 << 10;
constexpr u64 MIXER = 0x9E3779B97F4A7C15;

inline u64 checksum_of(const char* chunk, i64 bytes, i64 number) {
  u64 sum = 0, sum_of_sums = 0;
  const auto* words = reinterpret_cast<const uint32_t*>(chunk);
#pragma GCC unroll 8
  for (i64 i = 0; i < (bytes + 3) / 4; ++i) sum_of_sums += sum += words[i];
  return (sum * MIXER + sum_of_sums) * (2 * number + 1);
}

struct Reading {
  int file;
  char* memory;
  u64 checksum = 0;
  int problem = 0;

  static i64 threads(const Word*) { return MODEL.weights.bytes >> 22 < 16 ? MODEL.weights.bytes >> 22 : 16; }

  static void share(const Word* arguments, int rank, int size, TeamServices*) {
    Reading& reading = *static_cast<Reading*>(arguments->address);
    const i64 chunks = (MODEL.weights.bytes + CHUNK_BYTES - 1) / CHUNK_BYTES;
    for (i64 chunk = chunks * rank / size; chunk < chunks * (rank + 1) / size; ++chunk)
      if (const int problem = reading.read_chunk(chunk)) return __atomic_store_n(&reading.problem, problem, __ATOMIC_RELAXED);
  }

  // Gives an `errno`, or 0.
  int read_chunk(i64 number) {
    const i64 start = number * CHUNK_BYTES, left = MODEL.weights.bytes - start, bytes = left < CHUNK_BYTES ? left : CHUNK_BYTES;
    for (i64 done = 0; done < bytes;) {
      const ssize_t count = pread(file, memory + start + done, bytes - done, start + done);
      if (count > 0) done += count;
      else if (count == 0 || errno != EINTR) return count ? errno : ENODATA;
    }
    __atomic_add_fetch(&checksum, checksum_of(memory + start, bytes, number), __ATOMIC_RELAXED);
    return 0;
  }
};

// `memory` has room for a word more than the file.
inline bool read_weights(const char* path, char* memory, Workers& workers, Outcome& outcome) {
  memset(memory + MODEL.weights.bytes, 0, 4);
  Reading reading{open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK), memory};
  struct stat facts;
  if (reading.file < 0 || fstat(reading.file, &facts)) reading.problem = errno;
  else if (S_ISDIR(facts.st_mode)) reading.problem = EISDIR;
  else if (const Word argument{&reading}; facts.st_size == MODEL.weights.bytes) workers.run({Reading::share, Reading::threads}, &argument);
  if (reading.file >= 0) close(reading.file);
  char text[128];
  if (reading.problem)
    return outcome.fail(POLYFUSE_BAD_WEIGHTS, "cannot read %.700s: %s", path, strerror_r(reading.problem, text, sizeof text));
  const char* const wrong = "is damaged, or belongs to another library";
  if (facts.st_size != MODEL.weights.bytes)
    return outcome.fail(POLYFUSE_BAD_WEIGHTS, "%.700s %s: it has %lld bytes, not %lld", path, wrong, i64(facts.st_size), MODEL.weights.bytes);
  return reading.checksum == MODEL.weights.checksum ||
         outcome.fail(POLYFUSE_BAD_WEIGHTS, "%.700s %s: it does not match its checksum", path, wrong);
}

}  // namespace pf
