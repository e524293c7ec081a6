#ifndef NAME_H_INCLUDED
#define NAME_H_INCLUDED
#include <stdint.h>

/* DLPack 1's tensors. To use its own header too, include that one first. */
#ifndef DLPACK_MAJOR_VERSION
#define DLPACK_MAJOR_VERSION 1
#define DLPACK_MINOR_VERSION 1
enum { kDLCPU = 1 };
enum { kDLInt, kDLUInt, kDLFloat, kDLBfloat = 4, kDLBool = 6, kDLFloat8_e4m3fn = 10, kDLFloat8_e5m2 = 12 };
typedef struct { uint32_t major, minor; } DLPackVersion;
typedef struct { int32_t device_type, device_id; } DLDevice;
typedef struct { uint8_t code, bits; uint16_t lanes; } DLDataType;

typedef struct {
  void* data;
  DLDevice device;
  int32_t ndim;
  DLDataType dtype;
  int64_t* shape;
  int64_t* strides; /* in elements; an input's may be NULL, for row-major order */
  uint64_t byte_offset;
} DLTensor;

typedef struct DLManagedTensorVersioned {
  DLPackVersion version;
  void* manager_ctx;
  void (*deleter)(struct DLManagedTensorVersioned* self);
  uint64_t flags;
  DLTensor dl_tensor;
} DLManagedTensorVersioned;
#endif

/* These are the same in every library that Polyfuse builds. */
#ifndef POLYFUSE_INTERFACE
#define POLYFUSE_INTERFACE 1
typedef enum {
  POLYFUSE_OK,
  POLYFUSE_BAD_ARGUMENT,  /* a wrong count, type, shape or pointer */
  POLYFUSE_BAD_INDEX,     /* an index in the data is out of range */
  POLYFUSE_BAD_VALUE,     /* other data that the model refuses */
  POLYFUSE_BAD_WEIGHTS,   /* the file is unreadable, damaged or another library's */
  POLYFUSE_BAD_PROCESSOR, /* the library has no code for it */
  POLYFUSE_NO_MEMORY
} polyfuse_status;

/* A function that fails writes why, unless it is given NULL for this. */
typedef struct { char message[1024]; } polyfuse_error;

typedef struct {
  const char* name;
  DLDataType dtype;
  int32_t ndim;         /* -1 if an output's varies */
  const int64_t* shape; /* -1 for an extent that varies */
  int32_t is_written;   /* the model changes this input in place */
} polyfuse_port;

typedef struct {
  int32_t input_count;
  const polyfuse_port* inputs;
  int32_t output_count;
  const polyfuse_port* outputs;
  int64_t state_bytes; /* of each instance; 0 if the model keeps nothing between runs */
} polyfuse_signature;
#endif

#ifdef __cplusplus
extern "C" {
#endif

/* Any threads may use an instance at once, until it is closed. If it has state, they take turns. */
typedef struct NAME_instance NAME_instance;

const polyfuse_signature* NAME_describe(void);

/* Reads NAME.weights from this path. It uses the best instruction set that the processor has, but
   none beyond `isa` unless that is NULL: "avx2", "avx512", "avx512_bf16" or "amx". */
polyfuse_status NAME_open(const char* weights, const char* isa, NAME_instance** opened, polyfuse_error*);
const char* NAME_isa(const NAME_instance*);

/* Each output is new and row-major. Free it with its deleter, before or after the instance is
   closed. After a failure, all are NULL. */
polyfuse_status NAME_run(NAME_instance*, const DLTensor* inputs, int32_t input_count,
    DLManagedTensorVersioned** outputs, int32_t output_count, polyfuse_error*);

/* Gives the state, such as a KV cache, the values that it was exported with. */
void NAME_reset(NAME_instance*);

/* Another instance, which shares the weights and has a copy of the state. */
polyfuse_status NAME_clone(NAME_instance*, NAME_instance** cloned, polyfuse_error*);

/* The most threads for each run. 0, as at first, is one for each core that the process may use. */
polyfuse_status NAME_set_threads(NAME_instance*, int32_t count, polyfuse_error*);

void NAME_close(NAME_instance*);

#ifdef __cplusplus
}
#endif
#endif
