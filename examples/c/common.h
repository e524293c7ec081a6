// What the three programs share. Each reads its files from the current folder.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

static polyfuse_error error;

static inline void need(int holds, const char* problem) {
  if (!holds) fprintf(stderr, "%s\n", problem), exit(1);
}

static inline void check(polyfuse_status status) { need(status == POLYFUSE_OK, error.message); }

static inline double milliseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1e3 + now.tv_nsec / 1e6;
}

// Runs a statement once. With REPEATS set, it runs it that often and prints the least time.
#define TIMED(statement)                                                   \
  do {                                                                     \
    const char* repeats = getenv("REPEATS");                               \
    double least = 1e30;                                                   \
    for (int left = repeats ? atoi(repeats) : 1; left > 0 || least == 1e30; --left) { \
      const double start = milliseconds();                                 \
      statement;                                                           \
      const double taken = milliseconds() - start;                         \
      least = taken < least ? taken : least;                               \
    }                                                                      \
    if (repeats) fprintf(stderr, "%.3f ms\n", least);                      \
  } while (0)

static inline DLTensor tensor(void* data, uint8_t code, uint8_t bits, int32_t ndim, int64_t* shape) {
  return (DLTensor){.data = data, .device = {kDLCPU, 0}, .ndim = ndim, .dtype = {code, bits, 1}, .shape = shape};
}

static inline void release(DLManagedTensorVersioned* output) {
  if (output) output->deleter(output);
}

static inline int64_t greatest(const float* scores, int64_t count) {
  int64_t best = 0;
  for (int64_t i = 1; i < count; ++i) best = scores[i] > scores[best] ? i : best;
  return best;
}

// Tokens or labels, by their numbers. In the file, each ends with a NUL.
static char* words[1 << 16];
static int word_count;

static inline void read_words(const char* path) {
  static char text[1 << 20];
  FILE* file = fopen(path, "rb");
  need(file != NULL, "run this program in its own folder");
  const char* end = text + fread(text, 1, sizeof text - 1, file);
  fclose(file);
  for (char* at = text; at < end && word_count < 1 << 16; at += strlen(at) + 1) words[word_count++] = at;
}

// The number of the word that is these `length` characters, or -1.
static inline int find_word(const char* text, size_t length) {
  for (int n = 0; n < word_count; ++n)
    if (words[n][0] == text[0] && !strncmp(words[n], text, length) && !words[n][length]) return n;
  return -1;
}

enum { MOST_TOKENS = 512 };
static int64_t tokens[MOST_TOKENS], token_count;

static inline void add_token(int number) {
  need(number >= 0, "the vocabulary lacks a character of the text");
  need(token_count < MOST_TOKENS, "the text is too long");
  tokens[token_count++] = number;
}

static inline void add_special(const char* name) { add_token(find_word(name, strlen(name))); }
