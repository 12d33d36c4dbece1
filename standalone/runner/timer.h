// The tuner's method: replay a CUDA graph whose calls rotate through more copies of the weights than L2 holds.
#pragma once

#include "launch.h"

namespace repro {

struct Times {
  double back_to_back_us;  // as `cutlass-backend bench` reports
  double spaced_us;        // as the tuner ranks, with a tiny kernel before every second call
};

class Timer {
 public:
  explicit Timer(const Launch& launch) : launch_(launch), stream_(launch.resident.gpu.stream), method_(launch.resident.problem.manifest["timing"]) {
    copy_weight();
    CUmodule module;
    CUDA(cuModuleLoadData, &module, kSpacer);
    CUDA(cuModuleGetFunction, &spacer_, module, "spacer");
  }

  Times measure(int rounds) const {
    const double rough_us = std::max(1., median_us([&] { launch_.kernel.launch(launch_.args); }, 1, 3));
    const double wanted = std::min<double>(method_["max_calls"].integer(1), method_["replay_us"].integer(1) / rough_us);
    const int calls = std::min(copies_.size() * std::ceil(wanted / copies_.size()),
                               std::ceil(method_["max_replay_us"].integer(1) / rough_us));
    const CUgraphExec back_to_back = capture(calls, false), spaced = capture(calls, true);
    const auto replay = [&](CUgraphExec graph) { return [this, graph] { CUDA(cuGraphLaunch, graph, stream_); }; };
    // An idle GPU starts at a clock that its power limit will not let it keep. In a race, the other contenders use that up.
    const int warm_up = std::ceil(method_["warm_up_us"].integer() / median_us(replay(back_to_back), 1, 1));
    return {median_us(replay(back_to_back), warm_up, rounds) / calls, median_us(replay(spaced), 1, rounds) / calls};
  }

 private:
  static constexpr const char* kSpacer = R"(
    .version 7.0
    .target sm_80
    .address_size 64
    .visible .entry spacer(.param .u64 word) {
      .reg .u64 %to;
      ld.param.u64 %to, [word];
      st.u32 [%to], 0;
      ret;
    })";

  // Within a quarter of the free memory.
  void copy_weight() {
    const Problem& problem = launch_.resident.problem;
    std::vector<const Tensor*> weight;
    for (const Part& part : problem.parts)
      for (const Weight& each : part.weights) weight.insert(weight.end(), each.tensors.begin(), each.tensors.end());
    size_t bytes = 0, free, total;
    for (const Tensor* tensor : weight) bytes += tensor->span_bytes();
    CUDA(cuMemGetInfo, &free, &total);
    const size_t wanted = method_["l2_multiple"].integer(1, 1024) * launch_.resident.gpu.attribute(CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE);
    const int64_t count = std::min(method_["max_calls"].integer(1), ceil_div(std::min(wanted, free / 4), bytes));

    copies_.assign(std::max<int64_t>(count, 1), launch_.args);
    for (size_t copy = 1; copy < copies_.size(); copy++)
      for (size_t i = 0; i < weight.size(); i++) {
        void*& data = copies_[copy].operands[weight[i] - problem.operands.data()].data;
        uint8_t* fresh = allocate(weight[i]->span_bytes());
        CUDA(cuMemcpyDtoD, address(fresh), address(data), weight[i]->span_bytes());
        data = fresh;
      }
  }

  CUgraphExec capture(int calls, bool is_spaced) const {
    void* word = allocate(sizeof(uint32_t));
    void* parameters[] = {&word};
    CUDA(cuStreamBeginCapture, stream_, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL);
    for (int call = 0; call < calls; call++) {
      if (is_spaced && call % 2 == 0) CUDA(cuLaunchKernel, spacer_, 1, 1, 1, 1, 1, 1, 0, stream_, parameters, nullptr);
      launch_.kernel.launch(copies_[call % copies_.size()]);
    }
    CUgraph graph;
    CUgraphExec executable;
    CUDA(cuStreamEndCapture, stream_, &graph);
    CUDA(cuGraphInstantiateWithFlags, &executable, graph, 0);
    return executable;
  }

  // All rounds are queued before any is read, so the GPU never waits for the host.
  double median_us(const std::function<void()>& enqueue, int warm_up, int rounds) const {
    std::vector<CUevent> marks(rounds + 1);
    for (CUevent& mark : marks) CUDA(cuEventCreate, &mark, CU_EVENT_DEFAULT);
    for (int round = 1; round < warm_up; round++) enqueue();
    for (CUevent mark : marks) {
      enqueue();
      CUDA(cuEventRecord, mark, stream_);
    }
    launch_.resident.gpu.finish();
    std::vector<float> ms(rounds);
    for (int round = 0; round < rounds; round++) CUDA(cuEventElapsedTime, &ms[round], marks[round], marks[round + 1]);
    std::nth_element(ms.begin(), ms.begin() + rounds / 2, ms.end());
    return 1000. * ms[rounds / 2];
  }

  const Launch& launch_;
  const CUstream stream_;
  const Json& method_;
  std::vector<CutlassPluginArgs> copies_;
  CUfunction spacer_;
};

}  // namespace repro
