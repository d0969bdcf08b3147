// ONNX Runtime as a native backend for Triton's sequence batcher. The Triton on
// PyPI has only its Python backend, which would flatter us. This one does the
// least that is correct: one run for each batch, and the states in a map.

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <unordered_map>

#include "tests/bench/peers/onnx_policy.h"

// The wheel has no headers. Each call returns null, or an error.
extern "C" {
using Handle = void*;
Handle TRITONBACKEND_ModelInstanceModel(Handle instance, Handle* model);
Handle TRITONBACKEND_ModelRepository(Handle model, int* kind,
                                     const char** folder);
Handle TRITONBACKEND_ModelInstanceSetState(Handle instance, void* state);
Handle TRITONBACKEND_ModelInstanceState(Handle instance, void** state);
Handle TRITONBACKEND_RequestCorrelationId(Handle request, uint64_t* id);
Handle TRITONBACKEND_RequestFlags(Handle request, uint32_t* flags);
Handle TRITONBACKEND_RequestInputByIndex(Handle request, uint32_t index,
                                         Handle* input);
Handle TRITONBACKEND_InputBuffer(Handle input, uint32_t index,
                                 const void** data, uint64_t* bytes,
                                 int* memory, int64_t* device);
Handle TRITONBACKEND_ResponseNew(Handle* response, Handle request);
Handle TRITONBACKEND_ResponseOutput(Handle response, Handle* output,
                                    const char* name, int datatype,
                                    const int64_t* shape, uint32_t axes);
Handle TRITONBACKEND_OutputBuffer(Handle output, void** data, uint64_t bytes,
                                  int* memory, int64_t* device);
Handle TRITONBACKEND_ResponseSend(Handle response, uint32_t flags,
                                  Handle error);
Handle TRITONBACKEND_ModelInstanceReportStatistics(
    Handle instance, Handle request, bool success, uint64_t start,
    uint64_t run_start, uint64_t run_end, uint64_t end);
Handle TRITONBACKEND_ModelInstanceReportBatchStatistics(
    Handle instance, uint64_t rows, uint64_t start, uint64_t run_start,
    uint64_t run_end, uint64_t end);
Handle TRITONBACKEND_RequestRelease(Handle request, uint32_t flags);
const char* TRITONSERVER_ErrorMessage(Handle error);
}

namespace {

constexpr uint32_t kSequenceStart = 1;
constexpr uint32_t kSequenceEnd = 2;
constexpr uint32_t kFinalResponse = 1;
constexpr uint32_t kReleaseAll = 1;
constexpr int kFloat32 = 11;

void Check(Handle error) {
  if (error == nullptr) return;
  std::fprintf(stderr, "policy backend: %s\n",
               TRITONSERVER_ErrorMessage(error));
  std::abort();
}

uint64_t Nanoseconds() {
  return std::chrono::steady_clock::now().time_since_epoch().count();
}

// Triton gives it one batch at a time, and keeps a sequence on one instance.
class Instance {
 public:
  Instance(Handle handle, const std::string& path)
      : handle_(handle), policy_(path) {}

  void Execute(Handle* requests, int64_t rows) {
    const uint64_t start = Nanoseconds();
    rows_.resize(rows);
    input_.resize(rows * policy_.input_size());
    output_.resize(rows * policy_.output_size());
    state_.resize(rows * policy_.state_size());
    next_.resize(state_.size());
    for (int64_t row = 0; row < rows; ++row) Gather(requests[row], row);
    auto binding = policy_.Bind(rows, input_.data(), state_.data(),
                                output_.data(), next_.data());
    policy_.Run(binding);
    const uint64_t end = Nanoseconds();
    for (int64_t row = 0; row < rows; ++row) {
      Answer(requests[row], row);
      Check(TRITONBACKEND_ModelInstanceReportStatistics(
          handle_, requests[row], true, start, start, end, end));
      Check(TRITONBACKEND_RequestRelease(requests[row], kReleaseAll));
    }
    Check(TRITONBACKEND_ModelInstanceReportBatchStatistics(handle_, rows, start,
                                                           start, end, end));
  }

 private:
  struct Row {
    uint64_t sequence;
    uint32_t flags;
  };

  void Gather(Handle request, int64_t row) {
    Check(TRITONBACKEND_RequestCorrelationId(request, &rows_[row].sequence));
    Check(TRITONBACKEND_RequestFlags(request, &rows_[row].flags));
    std::vector<float>& state = states_[rows_[row].sequence];
    if ((rows_[row].flags & kSequenceStart) != 0 || state.empty())
      state.assign(policy_.state_size(), 0);
    std::ranges::copy(state, state_.data() + row * policy_.state_size());

    Handle input = nullptr;
    const void* data = nullptr;
    uint64_t bytes = 0;
    int memory = 0;
    int64_t device = 0;
    Check(TRITONBACKEND_RequestInputByIndex(request, 0, &input));
    Check(TRITONBACKEND_InputBuffer(input, 0, &data, &bytes, &memory, &device));
    std::memcpy(&input_[row * policy_.input_size()], data, bytes);
  }

  void Answer(Handle request, int64_t row) {
    if ((rows_[row].flags & kSequenceEnd) != 0) {
      states_.erase(rows_[row].sequence);
    } else {
      std::copy_n(next_.data() + row * policy_.state_size(),
                  policy_.state_size(), states_[rows_[row].sequence].data());
    }
    const int64_t shape[] = {1, policy_.output_size()};
    const uint64_t bytes = shape[1] * sizeof(float);
    Handle response = nullptr;
    Handle output = nullptr;
    void* data = nullptr;
    int memory = 0;
    int64_t device = 0;
    Check(TRITONBACKEND_ResponseNew(&response, request));
    Check(TRITONBACKEND_ResponseOutput(response, &output, "output", kFloat32,
                                       shape, 2));
    Check(TRITONBACKEND_OutputBuffer(output, &data, bytes, &memory, &device));
    std::memcpy(data, &output_[row * shape[1]], bytes);
    Check(TRITONBACKEND_ResponseSend(response, kFinalResponse, nullptr));
  }

  Handle handle_;
  reflexd::OnnxPolicy policy_;
  std::unordered_map<uint64_t, std::vector<float>> states_;
  std::vector<Row> rows_;
  std::vector<float> input_;
  std::vector<float> output_;
  std::vector<float> state_;
  std::vector<float> next_;
};

}  // namespace

extern "C" Handle TRITONBACKEND_ModelInstanceInitialize(Handle instance) {
  Handle model = nullptr;
  int kind = 0;
  const char* folder = nullptr;
  Check(TRITONBACKEND_ModelInstanceModel(instance, &model));
  Check(TRITONBACKEND_ModelRepository(model, &kind, &folder));
  return TRITONBACKEND_ModelInstanceSetState(
      instance, new Instance(instance, std::string(folder) + "/1/model.onnx"));
}

extern "C" Handle TRITONBACKEND_ModelInstanceExecute(Handle instance,
                                                     Handle* requests,
                                                     uint32_t count) {
  void* state = nullptr;
  Check(TRITONBACKEND_ModelInstanceState(instance, &state));
  static_cast<Instance*>(state)->Execute(requests, count);
  return nullptr;
}
