// The CUDA driver, opened at run time because build hosts have none.
#pragma once

#include <cuda.h>
#include <dlfcn.h>
#include <string.h>

#include "status.h"

#define DRIVER_FUNCTIONS(X)         \
  X(cuCtxGetCurrent)                \
  X(cuCtxGetDevice)                 \
  X(cuCtxGetId)                     \
  X(cuCtxPopCurrent)                \
  X(cuCtxPushCurrent)               \
  X(cuDeviceGet)                    \
  X(cuDeviceGetAttribute)           \
  X(cuDevicePrimaryCtxRetain)       \
  X(cuFuncSetAttribute)             \
  X(cuGetErrorString)               \
  X(cuInit)                         \
  X(cuLaunchKernelEx)               \
  X(cuModuleGetFunction)            \
  X(cuModuleLoadData)               \
  X(cuOccupancyMaxActiveClusters)   \
  X(cuStreamGetCtx)                 \
  X(cuTensorMapEncodeTiled)

// C++ forbids a member's type to mention the function that the member hides.
#define DECLARE_TYPE(name) typedef __typeof__(name)* name##_pointer;
DRIVER_FUNCTIONS(DECLARE_TYPE)
DECLARE_TYPE(cuCtxGetDevResource)

#define DECLARE_FUNCTION(name) name##_pointer name;
static struct {
  DRIVER_FUNCTIONS(DECLARE_FUNCTION)
  DECLARE_FUNCTION(cuCtxGetDevResource)  // NULL in a driver that is too old for green contexts
} driver;

static CutlassPluginStatus check_driver(CUresult result, const char* call) {
  if (result == CUDA_SUCCESS) return CUTLASS_PLUGIN_OK;
  const char* text = NULL;
  driver.cuGetErrorString(result, &text);
  return fail(CUTLASS_PLUGIN_DRIVER_ERROR, "%s: %s (CUDA error %d)", call, text ? text : "unknown", result);
}

#define TRY_DRIVER(name, ...) TRY(check_driver(driver.name(__VA_ARGS__), #name))

// cuda.h defines some names as versioned ones, so expand a name before quoting it.
#define QUOTE(name) #name
#define FIND_FUNCTION(name) (driver.name = (__typeof__(name)*)dlsym(library, QUOTE(name)))
#define RESOLVE_FUNCTION(name)   \
  if (!FIND_FUNCTION(name))      \
    return fail(CUTLASS_PLUGIN_DRIVER_ERROR, "the NVIDIA driver is too old: it lacks %s", #name);

static CutlassPluginStatus open_driver(void) {
  void* library = dlopen("libcuda.so.1", RTLD_NOW);
  if (!library) return fail(CUTLASS_PLUGIN_DRIVER_ERROR, "no NVIDIA driver: %s", dlerror());
  DRIVER_FUNCTIONS(RESOLVE_FUNCTION)
  FIND_FUNCTION(cuCtxGetDevResource);
  TRY_DRIVER(cuInit, 0);
  return CUTLASS_PLUGIN_OK;
}

// The context in which a stream's work runs, or NULL if there is none. A default stream belongs to the current one.
static CUcontext context_of(CUstream stream) {
  CUcontext context;
  const int is_default = !stream || stream == CU_STREAM_LEGACY || stream == CU_STREAM_PER_THREAD;
  if (!is_default && driver.cuStreamGetCtx(stream, &context) == CUDA_SUCCESS) return context;
  return driver.cuCtxGetCurrent(&context) == CUDA_SUCCESS ? context : NULL;
}

// A green context has only some of its device's SMs.
static int sms_of(CUcontext context, int device_sms) {
  CUdevResource resource;
  memset(&resource, 0, sizeof resource);
  const int is_known = context && driver.cuCtxGetDevResource &&
                       driver.cuCtxGetDevResource(context, &resource, CU_DEV_RESOURCE_TYPE_SM) == CUDA_SUCCESS;
  return is_known ? (int)resource.sm.smCount : device_sms;
}
