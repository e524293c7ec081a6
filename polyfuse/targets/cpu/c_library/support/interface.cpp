// The functions of interface.h. The build renames them for the model.
#include "call.cpp"
#include "processor.h"
#include "weights.h"

namespace pf {

constexpr int MOST_THREADS = 1024;

// What an instance shares with its clones.
struct Shared : Counted<Shared> {
  const Build& build;
  const int cores = usable_cores();
  Memory lasting{false};  // the weights and the states
  Memory* const working = make<Memory>(true);  // Outputs hold it too, so it may last longer.
  char* weights = nullptr;
  Kept kept;

  explicit Shared(const Build& build) : build(build) {
    kept.slots = static_cast<char**>(calloc(MODEL.kept_slots + 1, sizeof *kept.slots));
  }

  ~Shared() {
    while (Workers* workers = idle) idle = workers->next, unmake(workers);
    for (int slot = 0; kept.slots && slot < MODEL.kept_slots; ++slot)
      if (kept.slots[slot] && kept.slots[slot] != weights) working->give_back(kept.slots[slot]);
    free(kept.slots);
    lasting.give_back(weights);
    if (working) working->stop_reusing(), working->drop();
  }

  // Each run has workers of its own, so its results do not depend on what else is running.
  Workers* take_workers(int size) {
    Workers* workers;
    {
      Lock lock(mutex);
      Workers** at = &idle;
      while (*at && (*at)->capacity != size && (*at)->next) at = &(*at)->next;
      if ((workers = *at)) *at = workers->next;
    }
    if (workers && workers->capacity == size) return workers->notice_fork(), workers;
    if (workers) unmake(workers);
    return Workers::create(size, *working);
  }

  void give_back(Workers* workers) {
    Lock lock(mutex);
    workers->next = idle, idle = workers;
  }

  bool load(const char* path, Outcome& outcome) {
    if (!working || !kept.slots || !(weights = lasting.take(MODEL.weights.bytes + 4))) return outcome.lack("the weights");
    Workers* const workers = take_workers(cores);
    if (!workers) return outcome.lack("the threads");
    const bool is_read = read_weights(path, weights, *workers, outcome);
    give_back(workers);
    return is_read;
  }

 private:
  Mutex mutex;
  Workers* idle = nullptr;
};

}  // namespace pf

using namespace pf;

struct NAME_instance {
  Shared& shared;
  char* const state;
  int threads = 0;
  Mutex mutex;  // for the state

  explicit NAME_instance(Shared& shared) : shared(*shared.hold()), state(shared.lasting.take(MODEL.signature.state_bytes)) {}
  ~NAME_instance() { shared.lasting.give_back(state), shared.drop(); }

  static NAME_instance* of(Shared& shared, Outcome& outcome) {
    auto* const instance = make<NAME_instance>(shared);
    if (instance && instance->state) return instance;
    if (instance) unmake(instance);
    return outcome.lack("the model's state"), nullptr;
  }

  void run(const DLTensor* inputs, DLManagedTensorVersioned** outputs, Outcome& outcome) {
    const int variant = InputChecker(inputs, outcome).choose_variant();
    if (variant < 0) return;
    if (MODEL.state.count) mutex.lock();
    if (Workers* const workers = shared.take_workers(__atomic_load_n(&threads, __ATOMIC_RELAXED) ?: shared.cores)) {
      char* data[MODEL.signature.input_count + 1];
      Call(inputs, data, shared.weights, state, outputs, shared.kept, *shared.working, *workers, outcome).run(shared.build.programs[variant]);
      shared.give_back(workers);
    } else {
      outcome.lack("the threads");
    }
    if (MODEL.state.count) mutex.unlock();
    shared.working->age();
  }
};

static bool is_given(const void* pointer, const char* name, Outcome& outcome) {
  return pointer || outcome.fail(POLYFUSE_BAD_ARGUMENT, "NULL was given for %s", name);
}

const polyfuse_signature* NAME_describe() { return &MODEL.signature; }

polyfuse_status NAME_open(const char* weights, const char* isa, NAME_instance** opened, polyfuse_error* error) {
  Outcome outcome(error);
  if (!is_given(opened, "the instance's place", outcome)) return outcome.status;
  *opened = nullptr;
  const Build* const build = is_given(weights, "the weights' path", outcome) ? choose_build(isa, outcome) : nullptr;
  if (!build) return outcome.status;
  Shared* const shared = make<Shared>(*build);
  if (!shared) return outcome.lack("the weights"), outcome.status;
  if (shared->load(weights, outcome)) NAME_reset(*opened = NAME_instance::of(*shared, outcome));
  shared->drop();
  return outcome.status;
}

const char* NAME_isa(const NAME_instance* instance) { return instance ? instance->shared.build.isa : ""; }

polyfuse_status NAME_run(NAME_instance* instance, const DLTensor* inputs, int32_t input_count, DLManagedTensorVersioned** outputs,
                         int32_t output_count, polyfuse_error* error) {
  Outcome outcome(error);
  const polyfuse_signature& wanted = MODEL.signature;
  for (int port = 0; outputs && port < output_count; ++port) outputs[port] = nullptr;
  if (input_count != wanted.input_count || output_count != wanted.output_count)
    outcome.fail(POLYFUSE_BAD_ARGUMENT, "the model has %d inputs and %d outputs, not %d and %d", wanted.input_count,
                 wanted.output_count, input_count, output_count);
  else if (is_given(instance, "the instance", outcome) && (!input_count || is_given(inputs, "the inputs", outcome)) &&
           (!output_count || is_given(outputs, "the outputs", outcome)))
    instance->run(inputs, outputs, outcome);
  return outcome.status;
}

void NAME_reset(NAME_instance* instance) {
  if (!instance) return;
  Lock lock(instance->mutex);
  for (const StatePart& part : MODEL.state)
    if (part.first < 0) memset(instance->state + part.offset, 0, part.bytes);
    else memcpy(instance->state + part.offset, instance->shared.weights + part.first, part.bytes);
}

polyfuse_status NAME_clone(NAME_instance* instance, NAME_instance** cloned, polyfuse_error* error) {
  Outcome outcome(error);
  if (!is_given(cloned, "the clone's place", outcome)) return outcome.status;
  *cloned = is_given(instance, "the instance", outcome) ? NAME_instance::of(instance->shared, outcome) : nullptr;
  if (!*cloned) return outcome.status;
  (*cloned)->threads = __atomic_load_n(&instance->threads, __ATOMIC_RELAXED);
  Lock lock(instance->mutex);
  memcpy((*cloned)->state, instance->state, MODEL.signature.state_bytes);
  return outcome.status;
}

polyfuse_status NAME_set_threads(NAME_instance* instance, int32_t count, polyfuse_error* error) {
  Outcome outcome(error);
  if (count < 0 || count > MOST_THREADS) outcome.fail(POLYFUSE_BAD_ARGUMENT, "the threads must be from 0 to %d, not %d", MOST_THREADS, count);
  else if (is_given(instance, "the instance", outcome)) __atomic_store_n(&instance->threads, count, __ATOMIC_RELAXED);
  return outcome.status;
}

void NAME_close(NAME_instance* instance) {
  if (instance) unmake(instance);
}
