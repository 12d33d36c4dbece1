// The CUDA driver, opened at run time so that the program builds and starts on a host without one.
#pragma once

#include <cuda.h>
#include <dlfcn.h>

#include <chrono>
#include <thread>

#include "support.h"

namespace repro {

inline void* open_library(const std::string& path, Exit on_failure) {
  void* library = dlopen(path.c_str(), RTLD_NOW);
  if (!library) throw Failure{on_failure, dlerror()};
  return library;
}

inline void* find_symbol(void* library, const char* name, Exit on_failure) {
  void* symbol = dlsym(library, name);
  if (!symbol) throw Failure{on_failure, dlerror()};
  return symbol;
}

inline void* driver_symbol(const char* name) {
  static void* driver = open_library("libcuda.so.1", Exit::no_gpu);
  return find_symbol(driver, name, Exit::no_gpu);
}

// cuda.h defines some names as versioned ones, so a name is expanded before it is quoted.
#define QUOTED(name) #name
#define DRIVER(name) reinterpret_cast<decltype(&name)>(driver_symbol(QUOTED(name)))
#define CUDA(name, ...) check_cuda(DRIVER(name)(__VA_ARGS__), #name)

inline void check_cuda(CUresult result, const char* step, Exit on_failure = Exit::cuda_error) {
  if (result == CUDA_SUCCESS) return;
  const char* text = nullptr;
  DRIVER(cuGetErrorString)(result, &text);
  throw Failure{on_failure, format("%s: %s (CUDA error %d)", step, text ? text : "unknown", result)};
}

class Gpu {
 public:
  const int ordinal;
  CUstream stream;

  Gpu(int ordinal, double timeout_seconds) : ordinal(ordinal), timeout_(timeout_seconds) {
    check_cuda(DRIVER(cuInit)(0), "cuInit", Exit::no_gpu);
    check_cuda(DRIVER(cuDeviceGet)(&device_, ordinal), format("GPU %d", ordinal).c_str(), Exit::no_gpu);
    CUcontext context;
    CUDA(cuDevicePrimaryCtxRetain, &context, device_);
    CUDA(cuCtxSetCurrent, context);
    CUDA(cuStreamCreate, &stream, CU_STREAM_DEFAULT);  // a blocking stream, so it is ordered with cuMemcpy
  }

  std::string name() const {
    char text[256];
    CUDA(cuDeviceGetName, text, sizeof text, device_);
    return text;
  }

  int attribute(CUdevice_attribute which) const {
    int value;
    CUDA(cuDeviceGetAttribute, &value, which, device_);
    return value;
  }

  int capability() const {
    return 10 * attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) + attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
  }

  // The newest CUDA that the driver supports.
  std::string cuda_version() const {
    int version;
    CUDA(cuDriverGetVersion, &version);
    return format("%d.%d", version / 1000, version % 1000 / 10);
  }

  void set_timeout(double seconds) { timeout_ = std::chrono::duration<double>(seconds); }

  // Waits for the stream. It polls, because the driver's own wait never returns from a kernel that hangs.
  void finish() const {
    const auto start = std::chrono::steady_clock::now();
    CUresult state;
    while ((state = DRIVER(cuStreamQuery)(stream)) == CUDA_ERROR_NOT_READY) {
      if (std::chrono::steady_clock::now() - start > timeout_)
        throw Failure{Exit::cuda_error, format("the kernel is still running after %g s", timeout_.count())};
      std::this_thread::sleep_for(std::chrono::microseconds(50));
    }
    check_cuda(state, "running the kernel");
  }

 private:
  CUdevice device_;
  std::chrono::duration<double> timeout_;
};

// Device memory. It has no destructor, since freeing it would wait for a kernel that hangs.
inline uint8_t* allocate(size_t bytes) {
  CUdeviceptr pointer;
  check_cuda(DRIVER(cuMemAlloc)(&pointer, bytes), format("allocating %zu bytes", bytes).c_str());
  return reinterpret_cast<uint8_t*>(pointer);
}

inline CUdeviceptr address(const void* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }

}  // namespace repro
