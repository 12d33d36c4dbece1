// The C interface of a stock kernel. The rendered source defines the kernel, and then names its Launcher:
//
//   struct Launcher {
//     using Params = ...;                               // the kernel's one argument
//     static constexpr int kThreads, kSharedBytes;
//     static CutlassPluginStatus check(const CutlassPluginArgs&);  // before any CUDA call
//     static size_t workspace_bytes(const CutlassPluginArgs&, const Device&);
//     // Also enqueues whatever clears the workspace. Sets the grid, and any attributes.
//     static CutlassPluginStatus prepare(const CutlassPluginArgs&, const Device&, Params*, Launch*);
//   };
#pragma once

#include <cuda_runtime.h>

#include <atomic>
#include <mutex>

#include "abi.h"
#include "driver.h"
#include "status.h"

namespace stock {

inline CutlassPluginStatus check_cuda(cudaError_t error, const char* call) {
  if (error == cudaSuccess) return CUTLASS_PLUGIN_OK;
  cudaGetLastError();  // or CUTLASS would find it after a later call
  return fail(CUTLASS_PLUGIN_DRIVER_ERROR, "%s: %s (CUDA error %d)", call, cudaGetErrorString(error), error);
}

#define TRY_CUDA(name, ...) TRY(stock::check_cuda(name(__VA_ARGS__), #name))

struct Device {
  int index, sms, ctas_per_sm;
};

struct Launch {
  dim3 grid;
  cudaLaunchAttribute attributes[2];
  unsigned attribute_count = 0;
};

// A matrix as CUTLASS takes it: contiguous rows or columns, `pitch` elements apart.
struct Pitched {
  void* data;
  int64_t width, count, step, pitch;

  Pitched(CutlassPluginMatrix matrix, int64_t rows, int64_t cols, bool is_row_major)
      : data(matrix.data), width(is_row_major ? cols : rows), count(is_row_major ? rows : cols),
        step(is_row_major ? matrix.col_stride : matrix.row_stride), pitch(is_row_major ? matrix.row_stride : matrix.col_stride) {
    // The stride along an extent of one is arbitrary.
    if (width == 1) step = 1;
    if (count == 1) pitch = (width + 15) / 16 * 16;
  }

  CutlassPluginStatus check(const char* name, int element_bytes, int alignment_bytes) const {
    const auto refuse = [&](const char* flaw) { return fail(CUTLASS_PLUGIN_UNSUPPORTED, "%s %s", name, flaw); };
    if (step != 1) return refuse("does not have the layout that the kernel was built for");
    if (pitch < width) return refuse("overlaps itself");
    if (uintptr_t(data) % alignment_bytes || pitch * element_bytes % alignment_bytes)
      return fail(CUTLASS_PLUGIN_UNSUPPORTED, "%s has a row or column that does not start on a %d-byte boundary", name, alignment_bytes);
    return CUTLASS_PLUGIN_OK;
  }
};

template <class Launcher, void (*kKernel)(typename Launcher::Params)>
class Library {
 public:
  static CutlassPluginStatus load(int index) {
    if (index < 0 || index >= kMaxDevices) return fail(CUTLASS_PLUGIN_UNSUPPORTED, "no CUDA device %d", index);
    if (is_loaded_[index]) return CUTLASS_PLUGIN_OK;
    const std::lock_guard<std::mutex> guard(lock_);
    return is_loaded_[index] ? CUTLASS_PLUGIN_OK : on_device(index, [&] { return describe(index); });
  }

  static uint64_t workspace_size(const CutlassPluginArgs& args) {
    uint64_t bytes = 0;
    if (args.m && args.n && !check(args) && !load(args.device))
      on_device(args.device, [&] { return bytes = Launcher::workspace_bytes(args, device_of(args)), CUTLASS_PLUGIN_OK; });
    return bytes;
  }

  static CutlassPluginStatus launch(const CutlassPluginArgs& args) {
    if (args.m == 0 || args.n == 0) return CUTLASS_PLUGIN_OK;
    TRY(check(args));
    TRY(load(args.device));
    return on_device(args.device, [&] { return enqueue(args); });
  }

 private:
  static constexpr int kMaxDevices = 64;

  static CutlassPluginStatus check(const CutlassPluginArgs& args) {
    TRY(check_extents(&args));
    return Launcher::check(args);
  }

  static CutlassPluginStatus describe(int index) {
    TRY(open_driver());
    int room;
    TRY_CUDA(cudaDeviceGetAttribute, &room, cudaDevAttrMaxSharedMemoryPerBlockOptin, index);
    if (Launcher::kSharedBytes > room)
      return fail(CUTLASS_PLUGIN_UNSUPPORTED, "it needs %d bytes of shared memory, and this GPU has %d", Launcher::kSharedBytes, room);
    Device& device = devices_[index] = {index, 0, 0};
    TRY_CUDA(cudaFuncSetAttribute, kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, Launcher::kSharedBytes);
    TRY_CUDA(cudaDeviceGetAttribute, &device.sms, cudaDevAttrMultiProcessorCount, index);
    TRY_CUDA(cudaOccupancyMaxActiveBlocksPerMultiprocessor, &device.ctas_per_sm, kKernel, Launcher::kThreads, Launcher::kSharedBytes);
    is_loaded_[index] = true;
    return CUTLASS_PLUGIN_OK;
  }

  // With the SMs that the caller's stream can use: stream-K's CTAs wait for each other, so all must be resident.
  static Device device_of(const CutlassPluginArgs& args) {
    Device device = devices_[args.device];
    device.sms = sms_of(context_of(CUstream(args.stream)), device.sms);
    return device;
  }

  static CutlassPluginStatus enqueue(const CutlassPluginArgs& args) {
    const Device device = device_of(args);
    if (args.workspace_bytes < Launcher::workspace_bytes(args, device))
      return fail(CUTLASS_PLUGIN_NEEDS_WORKSPACE, "the workspace is too small");
    typename Launcher::Params params;
    Launch launch;
    TRY(Launcher::prepare(args, device, &params, &launch));
    const cudaLaunchConfig_t config = {launch.grid, dim3(Launcher::kThreads), Launcher::kSharedBytes,
                                       cudaStream_t(args.stream), launch.attributes, launch.attribute_count};
    void* arguments[] = {&params};
    TRY_CUDA(cudaLaunchKernelExC, &config, reinterpret_cast<const void*>(kKernel), arguments);
    return CUTLASS_PLUGIN_OK;
  }

  // Leaves the caller's current device as it was.
  template <class Work>
  static CutlassPluginStatus on_device(int index, Work work) {
    int current;
    TRY_CUDA(cudaGetDevice, &current);
    if (current == index) return work();
    TRY_CUDA(cudaSetDevice, index);
    const CutlassPluginStatus status = work();
    TRY_CUDA(cudaSetDevice, current);
    return status;
  }

  static inline Device devices_[kMaxDevices];
  static inline std::atomic<bool> is_loaded_[kMaxDevices];
  static inline std::mutex lock_;
};

}  // namespace stock

#define STOCK_ENTRY_POINTS(Launcher, kernel)                                                                        \
  using Entries = stock::Library<Launcher, kernel>;                                                                 \
  CutlassPluginStatus cutlass_plugin_load(int32_t device) { return Entries::load(device); }                         \
  uint64_t cutlass_plugin_workspace_size(const CutlassPluginArgs* args) { return Entries::workspace_size(*args); }  \
  CutlassPluginStatus cutlass_plugin_launch(const CutlassPluginArgs* args) { return Entries::launch(*args); }       \
  const char* cutlass_plugin_last_error(void) { return last_error; }
