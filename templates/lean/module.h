// A lean kernel's launch constants, and loading its cubin once per context.
#pragma once

#include <pthread.h>
#include <stdalign.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>

#include "driver.h"
#include "lean/params.h"

// The piece of a matrix that one TMA instruction moves: `height` rows of `width` contiguous elements.
typedef struct {
  int width, height;
} LeanBox;

typedef struct {
  const char* name;
  const char* cubin;
  const char* ptx;  // so that later GPUs can run it; not in builds for sm90
  int threads, shared_bytes, ctas_per_sm;
  int tile_rows, tile_cols, tile_depth;
  int cluster_rows, cluster_cols, splits;
  int inputs, out_bytes[kOutputs];
  int parts[kParts];  // each horizontally fused GEMM's share of N
  int alignment;      // in bytes, of each row or column of a and b
  int a_bytes, b_bits, aux_count, scale_bytes, group_size;
  bool has_fused_prologue, has_separate_norm, has_norm_weight, adds_residual;
  bool swapped, is_stream_k, is_sparse, a_is_k_major, b_is_k_major;
  LeanBox a_box, b_box, scale_box, residual_box, out_boxes[kOutputs];
} LeanKernel;

#define EMBED(symbol, file)                                                                                  \
  __asm__(".pushsection .rodata\n.balign 64\n" #symbol ": .incbin \"" file "\"\n.byte 0\n.popsection"); \
  extern const char symbol[] __attribute__((visibility("hidden")))

static const LeanKernel kernel;  // defined by the rendered launcher

typedef struct Module {
  atomic_bool ready;
  CUdevice device;
  CUcontext context;
  unsigned long long context_id;  // a destroyed context's handle may be reused, but not its id
  CUfunction function, norm;
  int most_token_bytes;   // of shared memory, for a fused prologue
  int resident_clusters;  // how many run at once, at one CTA per SM
  struct Module* next;    // for another context on the same device
} Module;

enum { MAX_DEVICES = 64, MAX_STATIC_SHARED_BYTES = 48 * 1024, DECODE_CARVEOUT_PERCENT = 25 };
static Module modules[MAX_DEVICES];  // in the primary contexts
static pthread_mutex_t modules_lock = PTHREAD_MUTEX_INITIALIZER;

static int cluster_size(void) { return kernel.cluster_rows * kernel.cluster_cols * kernel.splits; }

static CUlaunchConfig launch_config(int ctas, int threads, int shared_bytes) {
  return (CUlaunchConfig){.gridDimX = ctas, .gridDimY = 1, .gridDimZ = 1,
                          .blockDimX = threads, .blockDimY = 1, .blockDimZ = 1,
                          .sharedMemBytes = shared_bytes};
}

static CutlassPluginStatus load_in_context(Module* module) {
  CUmodule image;
  CUresult loaded = driver.cuModuleLoadData(&image, kernel.cubin);
  if (loaded == CUDA_ERROR_NO_BINARY_FOR_GPU && kernel.ptx) loaded = driver.cuModuleLoadData(&image, kernel.ptx);
  TRY(check_driver(loaded, "cuModuleLoadData"));
  TRY_DRIVER(cuModuleGetFunction, &module->function, image, kernel.name);
  if (kernel.has_separate_norm) TRY_DRIVER(cuModuleGetFunction, &module->norm, image, "cutlass_backend_rmsnorm");

  int available, sms;
  TRY_DRIVER(cuDeviceGetAttribute, &sms, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, module->device);
  module->resident_clusters = sms_of(module->context, sms) / cluster_size();
  TRY_DRIVER(cuDeviceGetAttribute, &available, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, module->device);
  if (kernel.has_fused_prologue) {
    module->most_token_bytes = available - MAX_STATIC_SHARED_BYTES;
    TRY_DRIVER(cuFuncSetAttribute, module->function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, module->most_token_bytes);
  }
  if (!kernel.shared_bytes) {
    // The decode kernel's loads in flight need L1. Under PDL it would otherwise inherit the previous kernel's carve-out.
    if (!kernel.ptx) TRY_DRIVER(cuFuncSetAttribute, module->function, CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, DECODE_CARVEOUT_PERCENT);
    return CUTLASS_PLUGIN_OK;
  }

  if (kernel.shared_bytes > available)
    return fail(CUTLASS_PLUGIN_UNSUPPORTED, "the kernel needs %d bytes of shared memory, and this GPU has %d", kernel.shared_bytes, available);
  TRY_DRIVER(cuFuncSetAttribute, module->function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
             kernel.shared_bytes);
  // The full carve-out leaves room for the next kernel's CTA to start beside this one.
  TRY_DRIVER(cuFuncSetAttribute, module->function, CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT,
             CU_SHAREDMEM_CARVEOUT_MAX_SHARED);

  if (cluster_size() > 1 && module->resident_clusters) {  // a cluster cannot span GPCs, which strands some SMs
    int fitting;
    CUlaunchConfig config = launch_config(module->resident_clusters * cluster_size(), kernel.threads, kernel.shared_bytes);
    TRY_DRIVER(cuOccupancyMaxActiveClusters, &fitting, module->function, &config);
    if (fitting < module->resident_clusters) module->resident_clusters = fitting;
  }
  if (module->resident_clusters < 1)
    return fail(CUTLASS_PLUGIN_UNSUPPORTED, "a cluster of %d CTAs does not fit this GPU", cluster_size());
  return CUTLASS_PLUGIN_OK;
}

static CutlassPluginStatus load_locked(Module* module, int ordinal) {
  static bool driver_is_open;
  if (module->ready) return CUTLASS_PLUGIN_OK;
  if (!driver_is_open) TRY(open_driver());
  driver_is_open = true;

  CUcontext popped;
  TRY_DRIVER(cuDeviceGet, &module->device, ordinal);
  TRY_DRIVER(cuDevicePrimaryCtxRetain, &module->context, module->device);
  TRY_DRIVER(cuCtxPushCurrent, module->context);
  CutlassPluginStatus status = load_in_context(module);
  driver.cuCtxPopCurrent(&popped);
  module->ready = status == CUTLASS_PLUGIN_OK;
  return status;
}

// Finds or loads the module for the current context, which is on the same device as `primary`.
static CutlassPluginStatus find_locked(Module* primary, CUcontext context, const Module** found) {
  unsigned long long id;
  TRY_DRIVER(cuCtxGetId, context, &id);
  for (*found = primary->next; *found; *found = (*found)->next)
    if ((*found)->context == context && (*found)->context_id == id) return CUTLASS_PLUGIN_OK;

  Module* module = malloc(sizeof(Module));
  if (!module) return fail(CUTLASS_PLUGIN_DRIVER_ERROR, "the host is out of memory");
  *module = (Module){.device = primary->device, .context = context, .context_id = id, .next = primary->next};
  const CutlassPluginStatus status = load_in_context(module);
  if (status == CUTLASS_PLUGIN_OK) *found = primary->next = module;
  else free(module);
  return status;
}

// The module for the context of the caller's stream, such as a green one. The primary context stands in for one on another device.
static CutlassPluginStatus module_for(const CutlassPluginArgs* args, const Module** found) {
  Module* primary = &modules[args->device];
  CUcontext context = context_of(args->stream), popped;
  *found = primary;
  if (!context || context == primary->context) return CUTLASS_PLUGIN_OK;

  CUdevice device;
  TRY_DRIVER(cuCtxPushCurrent, context);
  CutlassPluginStatus status = check_driver(driver.cuCtxGetDevice(&device), "cuCtxGetDevice");
  if (status == CUTLASS_PLUGIN_OK && device == primary->device) {
    pthread_mutex_lock(&modules_lock);
    status = find_locked(primary, context, found);
    pthread_mutex_unlock(&modules_lock);
  }
  driver.cuCtxPopCurrent(&popped);
  return status;
}

CutlassPluginStatus cutlass_plugin_load(int32_t device) {
  if (device < 0 || device >= MAX_DEVICES) return fail(CUTLASS_PLUGIN_UNSUPPORTED, "no CUDA device %d", device);
  if (modules[device].ready) return CUTLASS_PLUGIN_OK;
  pthread_mutex_lock(&modules_lock);
  CutlassPluginStatus status = load_locked(&modules[device], device);
  pthread_mutex_unlock(&modules_lock);
  return status;
}
