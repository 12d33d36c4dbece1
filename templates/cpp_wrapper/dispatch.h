// Dispatch over M in Inductor's C++ wrapper. It is pasted there after abi.h, and mirrors runtime/launcher.py.

#include <dlfcn.h>
#include <stdlib.h>
#include <unistd.h>

#include <atomic>
#include <mutex>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace {
namespace cutlass_plugin {

// A kernel's shared library, whose bytes are part of the wrapper.
class Library {
 public:
  template <size_t kSize>
  Library(const char* name, const char (&image)[kSize]) : name_(name), image_(image, kSize - 1) {}

  void load(int32_t device, const char* built_for) {
    std::lock_guard lock(mutex_);
    if (!load_) open();
    if (load_(device) != CUTLASS_PLUGIN_OK)
      fail(std::string("it was built for ") + built_for + ", and does not load on GPU " + std::to_string(device) +
           " (" + last_error_() + "). Compile the model on the kind of GPU that will run it");
  }

  void launch(CutlassPluginArgs& args, AtenTensorHandle out) const {
    // Each launch has its own workspace, which the allocator reuses only in this stream's order.
    torch::aot_inductor::RAIIAtenTensorHandle workspace;
    if (const int64_t bytes = args.workspace_bytes = workspace_size_(&args), stride = 1; bytes) {
      int32_t device_type;
      AtenTensorHandle handle;
      AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(out, &device_type));
      AOTI_TORCH_ERROR_CODE_CHECK(
          aoti_torch_empty_strided(1, &bytes, &stride, aoti_torch_dtype_uint8(), device_type, args.device, &handle));
      workspace = handle;
      AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_data_ptr(handle, &args.workspace));
    }
    if (launch_(&args) != CUTLASS_PLUGIN_OK) fail(last_error_());
  }

 private:
  // The loader reads only files. This one goes where torch unpacks the package itself.
  void open() {
    const char* folder = getenv("TMPDIR");
    std::string path = std::string(folder && *folder ? folder : "/tmp") + "/cutlass_plugin_XXXXXX";
    const int file = mkstemp(path.data());
    if (file < 0) fail("cannot create " + path);
    const bool is_written = write(file, image_.data(), image_.size()) == static_cast<ssize_t>(image_.size());
    close(file);
    void* library = is_written ? dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL) : nullptr;
    unlink(path.c_str());
    if (!library) fail(is_written ? dlerror() : "cannot write " + path);

    launch_ = reinterpret_cast<decltype(launch_)>(dlsym(library, "cutlass_plugin_launch"));
    workspace_size_ = reinterpret_cast<decltype(workspace_size_)>(dlsym(library, "cutlass_plugin_workspace_size"));
    last_error_ = reinterpret_cast<decltype(last_error_)>(dlsym(library, "cutlass_plugin_last_error"));
    load_ = reinterpret_cast<decltype(load_)>(dlsym(library, "cutlass_plugin_load"));
  }

  [[noreturn]] void fail(const std::string& reason) const { throw std::runtime_error(name_ + (": " + reason)); }

  const char* name_;
  std::string_view image_;
  std::mutex mutex_;
  decltype(&cutlass_plugin_load) load_ = nullptr;
  decltype(&cutlass_plugin_launch) launch_ = nullptr;
  decltype(&cutlass_plugin_workspace_size) workspace_size_ = nullptr;
  decltype(&cutlass_plugin_last_error) last_error_ = nullptr;
};

// A tensor whose dimensions count from the last, as in Python.
struct Tensor {
  explicit Tensor(AtenTensorHandle handle) {
    AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_data_ptr(handle, &data));
    AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_dim(handle, &dims));
    AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_sizes(handle, &sizes));
    AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_strides(handle, &strides));
  }

  int64_t size(int dim) const { return sizes[dims + dim]; }
  int64_t batch_stride() const { return dims == 3 && sizes[0] > 1 ? strides[0] : 0; }
  CutlassPluginMatrix matrix(bool varies_down, bool varies_across) const {
    return {data, varies_down ? strides[dims - 2] : 0, varies_across ? strides[dims - 1] : 0};
  }

  void* data;
  int64_t dims, *sizes, *strides;
};

struct Range {
  int64_t max_m;  // the last range also takes any larger M
  Library* library;
};

struct Operand {
  bool varies_down, varies_across;
};

struct Dispatcher {
  const char* built_for;
  uint32_t flags;
  bool is_batched;
  int offsets;  // their place among the operands, or zero if the GEMM is not grouped
  std::vector<Operand> operands;
  std::vector<Range> ranges;
  std::atomic<uint64_t> loaded_devices{0};

  // Loads the kernels of every range at once, so that a later M costs nothing, even under graph capture.
  void load(int32_t device) {
    const uint64_t bit = uint64_t{1} << (device & 63);
    if (loaded_devices & bit) return;
    for (const Range& range : ranges) range.library->load(device, built_for);
    loaded_devices |= bit;
  }

  // Inductor calls this as it would one of torch's C shims.
  template <class... Handles>
  AOTITorchError operator()(AtenTensorHandle out_handle, Handles&&... handles) {
    const Tensor out(out_handle), tensors[] = {Tensor(handles)...};
    CutlassPluginArgs args = describe(out, tensors);
    AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_index(out_handle, &args.device));
    AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(args.device, &args.stream));
    load(args.device);
    const Range* range = ranges.data();
    while (args.m > range->max_m && range != &ranges.back()) range++;
    range->library->launch(args, out_handle);
    return AOTI_TORCH_SUCCESS;
  }

  CutlassPluginArgs describe(const Tensor& out, const Tensor* tensors) const {
    CutlassPluginArgs args = {};
    args.m = out.size(-2), args.n = out.size(-1), args.k = tensors[0].size(-1);
    args.flags = flags;
    args.out = out.matrix(true, true);
    for (size_t i = 0; i < operands.size(); i++) {
      args.operands[i] = tensors[i].matrix(operands[i].varies_down, operands[i].varies_across);
      if (is_batched || offsets) args.batch_strides[i] = tensors[i].batch_stride();
      else if (operands[i].varies_down) args.rows[i] = tensors[i].size(-2);
    }
    if (is_batched || offsets) {
      args.batches = offsets ? tensors[offsets].size(-1) : out.size(-3);
      args.out_batch_stride = out.dims == 3 ? out.batch_stride() : tensors[0].size(-2);  // or else a_rows
    }
    return args;
  }
};

}  // namespace cutlass_plugin
}  // namespace
