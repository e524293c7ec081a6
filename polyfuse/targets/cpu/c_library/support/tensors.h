// Checking the caller's tensors, and copying between layouts.
#pragma once
#include "memory.h"

namespace pf {

// Strides count elements.
inline void copy_elements(char* to, const int64_t* to_strides, const char* from, const int64_t* from_strides,
                          const int64_t* shape, int rank, int itemsize) {
  if (rank == 0) return void(memcpy(to, from, itemsize));
  if (rank == 1 && *to_strides == 1 && *from_strides == 1) return void(memcpy(to, from, *shape * itemsize));
  for (i64 i = 0; i < *shape; ++i)
    copy_elements(to + i * *to_strides * itemsize, to_strides + 1, from + i * *from_strides * itemsize, from_strides + 1,
                  shape + 1, rank - 1, itemsize);
}

inline f64 count_elements(const int64_t* shape, int rank) {
  f64 count = 1;
  for (int d = 0; d < rank; ++d) count = shape[d] ? count * shape[d] : 0;
  return count;
}

// With no `order`, they are row-major.
inline void dense_strides(int64_t* strides, const int64_t* shape, int rank, const int* order = nullptr) {
  int64_t step = 1;
  for (int place = rank; place--;) {
    const int d = order ? order[place] : place;
    strides[d] = step, step *= shape[d];
  }
}

inline void strides_of(int64_t* strides, const DLTensor& tensor) {
  if (!tensor.strides) return dense_strides(strides, tensor.shape, tensor.ndim);
  for (int d = 0; d < tensor.ndim; ++d) strides[d] = tensor.strides[d];
}

inline char* first_element(const DLTensor& tensor) { return reinterpret_cast<char*>(uintptr_t(tensor.data) + tensor.byte_offset); }

// The addresses from a tensor's lowest byte to just past its highest.
struct AddressRange {
  f64 first, last;

  explicit AddressRange(const DLTensor& tensor) : first(uintptr_t(first_element(tensor))), last(first) {
    if (!count_elements(tensor.shape, tensor.ndim)) return;
    int64_t strides[tensor.ndim + 1];
    strides_of(strides, tensor);
    const int itemsize = tensor.dtype.bits / 8;
    for (int d = 0; d < tensor.ndim; ++d) (strides[d] < 0 ? first : last) += f64(strides[d]) * (tensor.shape[d] - 1) * itemsize;
    last += itemsize;
  }
  bool meets(const AddressRange& other) const { return first < last && other.first < other.last && first < other.last && other.first < last; }
};

// Checks a run's inputs against the signature, and says in words what is wrong with them.
class InputChecker {
 public:
  InputChecker(const DLTensor* inputs, Outcome& outcome) : inputs(inputs), outcome(outcome) {}

  // The number of the variant that takes them, or -1.
  int choose_variant() {
    for (int n = 0; n < COUNT; ++n)
      if (!has_type(n) || !has_shape(n) || !has_memory(n)) return -1;
    for (int n = 0; n < COUNT; ++n)
      if (PORTS[n].is_written && !is_apart(n)) return -1;
    Misfit nearest;
    for (const Test& test : MODEL.variants) {
      Misfit misfit;
      test(inputs, misfit);
      if (!misfit.count) return &test - MODEL.variants.items;
      if (!nearest.count || misfit.count <= nearest.count) nearest = misfit;
    }
    say("the export needs %s, but", nearest.first);
    for (int n = 0; n < COUNT; ++n) say("%s %s has the shape ", n ? "," : "", PORTS[n].name), say_shape(inputs[n].shape, inputs[n].ndim);
    return -1;
  }

 private:
  const int COUNT = MODEL.signature.input_count;
  const polyfuse_port* const PORTS = MODEL.signature.inputs;

  template <class... Values> bool say(const char* format, Values... values) { return outcome.fail(POLYFUSE_BAD_ARGUMENT, format, values...); }
  bool refuse(int n, const char* why) { return say("the input %s %s", PORTS[n].name, why); }

  bool say_shape(const int64_t* shape, int rank, bool may_vary = false) {
    for (int d = 0; d < rank; ++d) say("%s", d ? ", " : "["), may_vary && shape[d] < 0 ? say("%s", "any") : say("%lld", i64(shape[d]));
    return say("%s", rank ? "]" : "[]");
  }

  bool say_type(DLDataType type) {
    const char* const KINDS[] = {"int", "uint", "float", nullptr, "bfloat", "complex", "bool"};
    if (type.code < 7 && KINDS[type.code] && type.lanes == 1) return say("%s%d", KINDS[type.code], type.bits);
    return say("{code %d, bits %d, lanes %d}", type.code, type.bits, type.lanes);
  }

  bool has_type(int n) {
    const DLDataType given = inputs[n].dtype, wanted = PORTS[n].dtype;
    if (inputs[n].device.device_type != kDLCPU) return refuse(n, "must be on the device kDLCPU");
    if (given.code == wanted.code && given.bits == wanted.bits && given.lanes == wanted.lanes) return true;
    return refuse(n, "must be "), say_type(wanted), say("%s", ", not "), say_type(given);
  }

  bool has_shape(int n) {
    const DLTensor& given = inputs[n];
    const polyfuse_port& port = PORTS[n];
    if (given.ndim != port.ndim) return refuse(n, "must have "), say("%d dimensions, not %d", port.ndim, given.ndim);
    if (given.ndim && !given.shape) return refuse(n, "has NULL for its shape");
    for (int d = 0; d < given.ndim; ++d)
      if (given.shape[d] < 0 || given.shape[d] > MOST_BYTES || (port.shape[d] >= 0 && given.shape[d] != port.shape[d]))
        return refuse(n, "must have the shape "), say_shape(port.shape, port.ndim, true), say("%s", ", not "), say_shape(given.shape, given.ndim);
    return true;
  }

  bool has_memory(int n) {
    const DLTensor& given = inputs[n];
    const f64 count = count_elements(given.shape, given.ndim);
    if (count == 0) return true;
    if (!given.data) return refuse(n, "has NULL for its data");
    if (uintptr_t(first_element(given)) % (given.dtype.bits / 8)) return refuse(n, "is not aligned for its type");
    if (count >= MOST_BYTES) return refuse(n, "is larger than any memory");
    const AddressRange range(given);
    return range.last - range.first < MOST_BYTES || refuse(n, "has strides that reach past any memory");
  }

  bool is_apart(int n) {
    for (int d = 0; d < inputs[n].ndim && inputs[n].strides; ++d)
      if (inputs[n].shape[d] > 1 && !inputs[n].strides[d]) return refuse(n, "is written to, so no stride of it may be 0");
    for (int other = 0; other < COUNT; ++other)
      if (other != n && AddressRange(inputs[n]).meets(AddressRange(inputs[other])))
        return refuse(n, "is written to, so it must share no memory with "), say("%s", PORTS[other].name);
    return true;
  }

  const DLTensor* const inputs;
  Outcome& outcome;
};

}  // namespace pf
