// The C interface of every kernel library. runtime/launcher.py mirrors it.
#pragma once

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define CUTLASS_PLUGIN_EXPORT __attribute__((visibility("default")))

enum { CUTLASS_PLUGIN_MAX_OPERANDS = 16 };
// Coordinates are 32-bit, and a ragged cluster reaches a little past the edge.
enum { CUTLASS_PLUGIN_MAX_EXTENT = INT32_MAX - 4096 };

typedef enum {
  CUTLASS_PLUGIN_OK = 0,
  CUTLASS_PLUGIN_UNSUPPORTED = 1,      // these operands do not suit the kernel; nothing ran
  CUTLASS_PLUGIN_NEEDS_WORKSPACE = 2,  // workspace_bytes is too small; nothing ran
  CUTLASS_PLUGIN_DRIVER_ERROR = 3,
} CutlassPluginStatus;

enum { CUTLASS_PLUGIN_PDL = 1 };  // flags: allow programmatic dependent launch

// Strides count elements. A stride of zero broadcasts.
typedef struct {
  void* data;
  int64_t row_stride, col_stride;
} CutlassPluginMatrix;

typedef struct {
  int64_t m, n, k;
  void* stream;
  void* workspace;  // may hold anything, and serves one launch at a time
  uint64_t workspace_bytes;
  int32_t device;
  uint32_t flags;
  CutlassPluginMatrix out;  // [m, n]
  // a [m, k] and b [k, n]; the scales and zeros of a quantised b, as [groups, n], or the metadata of a
  // sparse one; the same again for a gated kernel's second weight; any block scales of a, and the int32
  // vectors of a grouped kernel's offsets and indices, as single rows; then the epilogue's inputs and the
  // matrices that it stores, each seen as [m, n]. The elements of an int4 b are its bytes, and those of a
  // sparse one the values that it keeps. A kernel in parts divides n, and takes all but a once for each part.
  // Last come any prologue's norm weight [1, k], its residual [m, k], and the matrix for its sum [m, k].
  CutlassPluginMatrix operands[CUTLASS_PLUGIN_MAX_OPERANDS];
  // Only batched and grouped kernels read these. A group counts as a batch.
  int64_t batches;
  union {
    int64_t out_batch_stride;
    int64_t a_rows;  // in a kernel whose groups are of rows, and so share one result; it is m unless they are gathered
  };
  union {
    int64_t batch_strides[CUTLASS_PLUGIN_MAX_OPERANDS];
    int64_t rows[CUTLASS_PLUGIN_MAX_OPERANDS];  // other kernels read this, of an input that broadcasts over a part of m
  };
} CutlassPluginArgs;

// Loads the kernel onto a device. Optional: the first launch does it otherwise.
CUTLASS_PLUGIN_EXPORT CutlassPluginStatus cutlass_plugin_load(int32_t device);
CUTLASS_PLUGIN_EXPORT uint64_t cutlass_plugin_workspace_size(const CutlassPluginArgs* args);
CUTLASS_PLUGIN_EXPORT CutlassPluginStatus cutlass_plugin_launch(const CutlassPluginArgs* args);
// Why this thread's last call failed.
CUTLASS_PLUGIN_EXPORT const char* cutlass_plugin_last_error(void);

#ifdef __cplusplus
}
#endif
