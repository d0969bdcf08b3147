#pragma once

#include <onnxruntime_cxx_api.h>

#include <array>
#include <string>
#include <vector>

namespace reflexd {

// A file of export_onnx.py's in ONNX Runtime, with all optimizations on. It
// computes on the caller's thread, of which there may be several.
class OnnxPolicy {
 public:
  explicit OnnxPolicy(const std::string& path)
      : session_(environment_, path.c_str(), OneThread()),
        input_size_(Width(session_.GetInputTypeInfo(0))),
        output_size_(Width(session_.GetOutputTypeInfo(0))),
        state_size_(session_.GetInputCount() == 1
                        ? 0
                        : Width(session_.GetInputTypeInfo(1))) {}

  int64_t input_size() const { return input_size_; }
  int64_t output_size() const { return output_size_; }
  int64_t state_size() const { return state_size_; }

  // The tensors of one step, which borrow their memory.
  struct Binding {
    std::vector<Ort::Value> inputs;
    std::vector<Ort::Value> outputs;
  };

  Binding Bind(int64_t rows, const float* input, const float* state,
               float* output, float* next_state) const {
    Binding binding;
    binding.inputs.push_back(View(input, {rows, input_size_}));
    binding.outputs.push_back(View(output, {rows, output_size_}));
    if (state_size_ > 0) {
      binding.inputs.push_back(View(state, {1, rows, state_size_}));
      binding.outputs.push_back(View(next_state, {1, rows, state_size_}));
    }
    return binding;
  }

  void Run(Binding& binding) {
    static constexpr std::array kInputs = {"input", "h_in"};
    static constexpr std::array kOutputs = {"output", "h_out"};
    session_.Run(options_, kInputs.data(), binding.inputs.data(),
                 binding.inputs.size(), kOutputs.data(), binding.outputs.data(),
                 binding.outputs.size());
  }

 private:
  static Ort::SessionOptions OneThread() {
    Ort::SessionOptions options;
    options.SetIntraOpNumThreads(1).SetInterOpNumThreads(1);
    options.SetGraphOptimizationLevel(ORT_ENABLE_ALL);
    return options;
  }

  static int64_t Width(const Ort::TypeInfo& type) {
    return type.GetTensorTypeAndShapeInfo().GetShape().back();
  }

  Ort::Value View(const float* data,
                  std::initializer_list<int64_t> shape) const {
    size_t count = 1;
    for (const int64_t size : shape) count *= size;
    return Ort::Value::CreateTensor(memory_, const_cast<float*>(data), count,
                                    shape.begin(), shape.size());
  }

  Ort::Env environment_{ORT_LOGGING_LEVEL_ERROR};
  Ort::MemoryInfo memory_ =
      Ort::MemoryInfo::CreateCpu(OrtArenaAllocator, OrtMemTypeDefault);
  Ort::RunOptions options_;
  Ort::Session session_;
  int64_t input_size_;
  int64_t output_size_;
  int64_t state_size_;
};

}  // namespace reflexd
