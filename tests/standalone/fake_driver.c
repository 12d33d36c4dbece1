// Stands in for libcuda.so.1, with host memory. Graphs do nothing, and each replay takes a millisecond.
#include <cuda.h>
#include <malloc.h>
#include <stdlib.h>
#include <string.h>

static int number(const char* variable, int otherwise) { return getenv(variable) ? atoi(getenv(variable)) : otherwise; }

CUresult cuInit(unsigned flags) { return number("FAKE_INIT_STATUS", 0); }
CUresult cuStreamQuery(CUstream stream) { return number("FAKE_STREAM_STATUS", 0); }
CUresult cuDeviceGet(CUdevice* device, int ordinal) { return ordinal ? CUDA_ERROR_INVALID_DEVICE : 0; }
CUresult cuGetErrorString(CUresult error, const char** text) { return *text = "a fake error", 0; }
CUresult cuDeviceGetName(char* name, int size, CUdevice device) { return strcpy(name, "Fake \"GPU\""), 0; }
CUresult cuDriverGetVersion(int* version) { return *version = 13000, 0; }
CUresult cuEventElapsedTime(float* ms, CUevent start, CUevent end) { return *ms = 1, 0; }

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice device) {
  *value = which == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR ? number("FAKE_MAJOR", 9)
                                                                 : which == CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE;
  return 0;
}

CUresult cuMemGetInfo(size_t* free, size_t* total) { return *free = number("FAKE_FREE", 1 << 30), *total = 1 << 30, 0; }
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) { return number("FAKE_CONTEXT_STATUS", 0); }

static size_t allocated;

CUresult cuMemAlloc(CUdeviceptr* pointer, size_t bytes) {
  if (allocated + bytes > (size_t)number("FAKE_MEMORY", -1)) return CUDA_ERROR_OUT_OF_MEMORY;
  void* block = malloc(bytes);
  return *pointer = (CUdeviceptr)block, allocated += malloc_usable_size(block), 0;
}

CUresult cuMemAllocHost(void** pointer, size_t bytes) { return *pointer = malloc(bytes), 0; }
CUresult cuMemFree(CUdeviceptr pointer) { return allocated -= malloc_usable_size((void*)pointer), free((void*)pointer), 0; }
CUresult cuMemsetD8(CUdeviceptr to, unsigned char value, size_t bytes) { return memset((void*)to, value, bytes), 0; }
CUresult cuMemcpyHtoD(CUdeviceptr to, const void* from, size_t bytes) { return memcpy((void*)to, from, bytes), 0; }
CUresult cuMemcpyDtoH(void* to, CUdeviceptr from, size_t bytes) { return memcpy(to, (void*)from, bytes), 0; }
CUresult cuMemcpyDtoD(CUdeviceptr to, CUdeviceptr from, size_t bytes) { return cuMemcpyDtoH((void*)to, from, bytes); }

static CUresult succeed(void) { return 0; }
#define SUCCEEDS(name) __typeof__(name) name __attribute__((alias("succeed")));
SUCCEEDS(cuCtxSetCurrent)
SUCCEEDS(cuEventCreate)
SUCCEEDS(cuEventRecord)
SUCCEEDS(cuGraphInstantiateWithFlags)
SUCCEEDS(cuGraphLaunch)
SUCCEEDS(cuLaunchKernel)
SUCCEEDS(cuModuleGetFunction)
SUCCEEDS(cuModuleLoadData)
SUCCEEDS(cuStreamBeginCapture)
SUCCEEDS(cuStreamCreate)
SUCCEEDS(cuStreamEndCapture)
