// The CUDA driver, opened at run time because build hosts have none.
#pragma once

#include <cuda.h>
#include <dlfcn.h>

#include "status.h"

#define DRIVER_FUNCTIONS(X)         \
  X(cuCtxGetCurrent)                \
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
  X(cuTensorMapEncodeTiled)

#define DECLARE_FUNCTION(name) __typeof__(name)* name;
static struct {
  DRIVER_FUNCTIONS(DECLARE_FUNCTION)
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
#define RESOLVE_FUNCTION(name)                        \
  if (!(driver.name = dlsym(library, QUOTE(name))))   \
    return fail(CUTLASS_PLUGIN_DRIVER_ERROR, "the NVIDIA driver is too old: it lacks %s", #name);

static CutlassPluginStatus open_driver(void) {
  void* library = dlopen("libcuda.so.1", RTLD_NOW);
  if (!library) return fail(CUTLASS_PLUGIN_DRIVER_ERROR, "no NVIDIA driver: %s", dlerror());
  DRIVER_FUNCTIONS(RESOLVE_FUNCTION)
  TRY_DRIVER(cuInit, 0);
  return CUTLASS_PLUGIN_OK;
}
