// Uses the library of test_driver.py's model rightly, wrongly, from many threads and with too little
// memory. That library is linked with --wrap, so that its allocations come here and can be failed.
#define _GNU_SOURCE
#include <assert.h>
#include <errno.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "memo.h"

enum { LENGTH = 200, WIDTH = 64, THREADS = 4, RUNS = 6 };

static _Atomic int countdown;  // The allocation that takes this to 0 fails.
static int fails(void) { return countdown > 0 && --countdown == 0; }
void* __wrap_malloc(size_t size) { return fails() ? NULL : malloc(size); }
void* __wrap_calloc(size_t count, size_t size) { return fails() ? NULL : calloc(count, size); }
int __wrap_posix_memalign(void** to, size_t alignment, size_t size) { return fails() ? ENOMEM : posix_memalign(to, alignment, size); }

typedef struct { float values[LENGTH * WIDTH]; int64_t calls; } Answer;

static polyfuse_status ask(memo_instance* model, int64_t length, int64_t id, Answer* answer, polyfuse_error* error) {
  int64_t* ids = malloc(length * sizeof *ids);
  for (int i = 0; i < length; ++i) ids[i] = id < 50 ? (id + i) % 50 : id;
  const DLTensor input = {ids, {kDLCPU, 0}, 1, {kDLInt, 64, 1}, &length};
  DLManagedTensorVersioned* outputs[2];
  const polyfuse_status status = memo_run(model, &input, 1, outputs, 2, error);
  free(ids);
  if (status) return assert(!outputs[0] && !outputs[1]), status;
  memset(answer, 0, sizeof *answer);
  memcpy(answer->values, outputs[0]->dl_tensor.data, (length < LENGTH ? length : LENGTH) * WIDTH * sizeof(float));
  answer->calls = *(int64_t*)outputs[1]->dl_tensor.data;
  for (int n = 0; n < 2; ++n) outputs[n]->deleter(outputs[n]);
  return status;
}

static memo_instance* opened(void) {
  memo_instance* model;
  assert(!memo_open("memo.weights", NULL, &model, NULL) && !memo_set_threads(model, 3, NULL));
  return model;
}

static Answer expected[RUNS];
static int length_of(int run) { return run % 2 ? 1 : LENGTH - run; }

static void converse(memo_instance* model) {
  Answer* answer = malloc(sizeof *answer);
  memo_reset(model);
  for (int run = 0; run < RUNS; ++run) {
    assert(!ask(model, length_of(run), run, answer, NULL) && !memcmp(answer, expected + run, sizeof *answer));
    assert(ask(model, LENGTH, 50, answer, NULL) == POLYFUSE_BAD_INDEX);
  }
  free(answer);
}

static void* converse_in_a_clone(void* model) {
  memo_instance* own;
  assert(!memo_clone(model, &own, NULL));
  converse(own);
  memo_close(own);
  return NULL;
}

static void* take_turns(void* model) {
  Answer* answer = malloc(sizeof *answer);
  for (int run = 0; run < RUNS; ++run) assert(!memo_set_threads(model, run % 3, NULL) && !ask(model, 70, run, answer, NULL));
  free(answer);
  return NULL;
}

static void in_threads(void* (*work)(void*), memo_instance* model) {
  pthread_t threads[THREADS];
  for (int n = 0; n < THREADS; ++n) assert(!pthread_create(threads + n, NULL, work, model));
  for (int n = 0; n < THREADS; ++n) pthread_join(threads[n], NULL);
}

static Answer answer;

static void use_from_many_threads(void) {
  memo_instance* model = opened();
  in_threads(converse_in_a_clone, model);
  assert(ask(model, 1 << 17, 50, &answer, NULL) == POLYFUSE_BAD_INDEX);  // Each thread finds some.
  in_threads(take_turns, model);
  assert(!ask(model, 2, 0, &answer, NULL) && answer.calls == THREADS * RUNS + 1);
  memo_close(model);
}

static void fail_each_allocation(void) {
  int failures = 0;
  for (int number = 1;; ++number) {
    memo_instance *model = NULL, *clone = NULL;
    polyfuse_error error;
    countdown = number;
    polyfuse_status status = memo_open("memo.weights", NULL, &model, &error);
    if (!status) memo_set_threads(model, 3, NULL), status = memo_clone(model, &clone, &error);
    if (!status) status = ask(clone, LENGTH, 0, &answer, &error);
    const int was_reached = countdown == 0;
    countdown = 0;
    assert(status ? status == POLYFUSE_NO_MEMORY && strstr(error.message, "too little memory") : !memcmp(&answer, expected, sizeof answer));
    failures += status != POLYFUSE_OK;
    if (clone) memo_reset(clone), assert(!ask(clone, LENGTH, 0, &answer, NULL) && !memcmp(&answer, expected, sizeof answer));
    memo_close(model), memo_close(clone);
    if (!was_reached) break;
  }
  assert(failures >= 8);
}

static void run_with_no_threads_to_be_had(void) {
  pthread_attr_t usual, vast;
  pthread_getattr_default_np(&usual), pthread_attr_init(&vast), pthread_attr_setstacksize(&vast, 1ul << 47);
  assert(!pthread_setattr_default_np(&vast) && pthread_create(&(pthread_t){0}, NULL, take_turns, NULL));
  memo_instance* model = opened();
  assert(!ask(model, LENGTH, 0, &answer, NULL));
  for (int i = 0; i < LENGTH * WIDTH; ++i) assert(__builtin_fabsf(answer.values[i] - expected->values[i]) < 1e-4f);
  memo_close(model);
  pthread_setattr_default_np(&usual), pthread_attr_destroy(&usual), pthread_attr_destroy(&vast);
}

static void refuse_damaged_weights(void) {
  memo_instance* model;
  assert(memo_open("memo.h", NULL, &model, NULL) == POLYFUSE_BAD_WEIGHTS && !model);
  assert(memo_open("flipped.weights", NULL, &model, NULL) == POLYFUSE_BAD_WEIGHTS && !model);
  assert(memo_open("absent", NULL, &model, NULL) == POLYFUSE_BAD_WEIGHTS && !model);
  assert(ask(model, 2, 0, &answer, NULL) == POLYFUSE_BAD_ARGUMENT);
}

static void keep_an_output_past_the_close(void) {
  memo_instance* model = opened();
  int64_t ids[600] = {}, length = 600;
  DLManagedTensorVersioned* outputs[2];
  assert(!memo_run(model, &(DLTensor){ids, {kDLCPU, 0}, 1, {kDLInt, 64, 1}, &length}, 1, outputs, 2, NULL));
  memo_close(model);
  assert(((float*)outputs[0]->dl_tensor.data)[600 * WIDTH - 1] != 0);
  for (int n = 0; n < 2; ++n) outputs[n]->deleter(outputs[n]);
}

static long mapped_bytes(void) {
  long pages;
  FILE* file = fopen("/proc/self/statm", "r");
  assert(fscanf(file, "%ld", &pages) == 1);
  fclose(file);
  return pages * getpagesize();
}

// Sanitizers have address space, and threads, of their own.
static void leak_no_mapping_and_survive_a_fork_and_a_real_limit(void) {
  const long before = mapped_bytes();
  for (int n = 0; n < 20; ++n) keep_an_output_past_the_close();
  assert(mapped_bytes() - before < 1 << 20);
  memo_instance* model = opened();
  converse(model);
  if (!fork()) {
    converse(model);
    const struct rlimit limit = {mapped_bytes() + (24 << 20), RLIM_INFINITY};
    assert(!setrlimit(RLIMIT_AS, &limit) && ask(model, 1 << 20, 0, &answer, NULL) == POLYFUSE_NO_MEMORY);
    converse(model);
    memo_close(model), _exit(0);
  }
  int status;
  assert(wait(&status) > 0 && status == 0);
  memo_close(model);
}

int main(int count, char** arguments) {
  memo_instance* model = opened();
  for (int run = 0; run < RUNS; ++run) assert(!ask(model, length_of(run), run, expected + run, NULL));
  memo_close(model);
  fwrite(expected[RUNS - 2].values, sizeof(float) * WIDTH, length_of(RUNS - 2), stdout), fflush(stdout);
  use_from_many_threads();
  fail_each_allocation();
  run_with_no_threads_to_be_had();
  refuse_damaged_weights();
  keep_an_output_past_the_close();
  if (count == 1) leak_no_mapping_and_survive_a_fork_and_a_real_limit();
}
