#include "call.h"

#include <sys/random.h>

#include "workers.h"
#include "tensors.h"

namespace pf {

Call::Call(const DLTensor* inputs, char** data, char* weights, char* state, DLManagedTensorVersioned** outputs, Kept& frozen,
           Memory& memory, Workers& workers, Outcome& outcome)
    : inputs(inputs), data(data), weights(weights), state(state), outputs(outputs), frozen(frozen), memory(memory), workers(workers), outcome(outcome) {}

Call::~Call() {
  if (is_in_once) frozen.mutex.unlock();
  while (held.next != &held) release(reinterpret_cast<char*>(held.next + 1));
}

bool Call::run(Program program) {
  const polyfuse_signature& signature = MODEL.signature;
  for (int port = 0; port < signature.input_count; ++port) PF_TRY(take_input(port));
  if (program(*this)) {
    for (int port = 0; port < signature.input_count; ++port) write_back(port);
    return true;
  }
  for (int port = 0; port < signature.output_count; ++port)
    if (outputs[port]) outputs[port]->deleter(outputs[port]), outputs[port] = nullptr;
  return false;
}

bool Call::take_input(int port) {
  const DLTensor& given = inputs[port];
  int64_t strides[given.ndim + 1], wanted[given.ndim + 1];
  strides_of(strides, given);
  dense_strides(wanted, given.shape, given.ndim, MODEL.orders[port]);
  bool is_dense = true;
  for (int d = 0; d < given.ndim; ++d) is_dense &= given.shape[d] == 1 || strides[d] == wanted[d];
  data[port] = first_element(given);
  if (is_dense || !count_elements(given.shape, given.ndim)) return true;
  if (MODEL.stride_dependence)
    return outcome.fail(POLYFUSE_BAD_ARGUMENT, "the input %s must be dense, and laid out as in the export, because the model %s",
                        MODEL.signature.inputs[port].name, MODEL.stride_dependence);
  data[port] = copy(data[port], given.dtype.bits / 8, given.ndim, given.shape, strides, wanted);
  return data[port];
}

void Call::write_back(int port) {
  const DLTensor& given = inputs[port];
  if (!MODEL.signature.inputs[port].is_written || data[port] == first_element(given)) return;
  int64_t strides[given.ndim + 1], own[given.ndim + 1];
  strides_of(strides, given);
  dense_strides(own, given.shape, given.ndim, MODEL.orders[port]);
  copy_elements(first_element(given), strides, data[port], own, given.shape, given.ndim, given.dtype.bits / 8);
}

char* Call::allocate(f64 bytes) {
  char* const made = memory.take(bytes);
  if (!made) return outcome.lack("a tensor"), outcome.fail(POLYFUSE_NO_MEMORY, " of %.0f bytes", bytes), nullptr;
  Block* const block = Block::of(made);
  block->previous = &held, block->next = held.next;
  held.next = held.next->previous = block;
  return made;
}

char* Call::allocate_zeros(f64 bytes) {
  char* const made = allocate(bytes);
  return made ? static_cast<char*>(memset(made, 0, bytes)) : nullptr;
}

char* Call::copy(const char* from, int itemsize, int rank, const int64_t* shape, const int64_t* from_strides, const int64_t* strides) {
  if (!count_elements(shape, rank)) return allocate(0);
  f64 span = 1;
  for (int d = 0; d < rank; ++d) span += f64(shape[d] - 1) * strides[d];
  char* const made = allocate(span * itemsize);
  if (made) copy_elements(made, strides, from, from_strides, shape, rank, itemsize);
  return made;
}

void Call::forget(char* memory) {
  Block* const block = Block::of(memory);
  block->previous->next = block->next, block->next->previous = block->previous;
}

void Call::release(char* made) { forget(made), memory.give_back(made); }

bool Call::launch_with(const Entry& entry, const Word* words) { return workers.run(entry, words) || outcome.lack("a kernel's scratch"); }

bool Call::check(const char* record, const Site* site) {
  const i64* words = reinterpret_cast<const i64*>(record);
  if (!*words++) return true;
  for (; !words[1]; words += 2) ++site;
  if (!site->is_index) return outcome.fail(POLYFUSE_BAD_VALUE, "%s%s", site->subject, site->origin);
  return outcome.fail(POLYFUSE_BAD_INDEX, "index %lld is out of range for %s of size %lld%s", words[0], site->subject, words[1] - 1, site->origin);
}

bool Call::require(bool holds, const char* message, polyfuse_status status) { return holds || outcome.fail(status, "%s", message); }

bool Call::assume(bool fits_indices) {
  return require(fits_indices, "these sizes outgrow the kernels' 32-bit indices; export the model with an example as large", POLYFUSE_BAD_ARGUMENT);
}

bool Call::draw_seed(char* seed) { return require(getrandom(seed, 8, 0) == 8, "the system gives no random numbers"); }

bool Call::begin_once(int slot) {
  if (__atomic_load_n(frozen.slots + slot, __ATOMIC_ACQUIRE)) return false;
  frozen.mutex.lock();
  if (!(is_in_once = !frozen.slots[slot])) frozen.mutex.unlock();
  return is_in_once;
}

void Call::keep(int slot, char* made) { forget(frozen.slots[slot] = made); }

void Call::end_once(int slot) {
  __atomic_store_n(frozen.slots + slot, weights, __ATOMIC_RELEASE);  // Any address would do.
  frozen.mutex.unlock(), is_in_once = false;
}

bool Call::give(int port, char* made, const int64_t* shape, int rank) {
  auto* const output = static_cast<DLManagedTensorVersioned*>(malloc(sizeof *outputs[0] + 2 * rank * sizeof *shape));
  if (!output) return outcome.lack("an output");
  auto* const extents = static_cast<int64_t*>(memcpy(output + 1, shape, rank * sizeof *shape));
  dense_strides(extents + rank, shape, rank);
  const auto deleter = [](DLManagedTensorVersioned* self) {
    auto* const memory = static_cast<Memory*>(self->manager_ctx);
    memory->give_back(self->dl_tensor.data), memory->drop(), free(self);
  };
  const DLTensor tensor{made, {kDLCPU, 0}, rank, MODEL.signature.outputs[port].dtype, extents, extents + rank, 0};
  *output = {{DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION}, memory.hold(), deleter, 0, tensor};
  forget(made), outputs[port] = output;
  return true;
}

}  // namespace pf
