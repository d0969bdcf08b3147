// One step of real ONNX files, beside ONNX Runtime on the same number of
// threads.
//
//   onnx_bench THREADS ROWS FILE...

#include <onnxruntime_cxx_api.h>

#include <cstdio>
#include <filesystem>
#include <thread>

#include "core/cpu/cpu_backend.h"
#include "core/formats/checkpoint.h"
#include "tests/bench/statistics.h"
#include "tests/bench/stepping.h"
#include "tests/support/graphs.h"

namespace reflexd {
namespace {

constexpr int kOnnxRounds = 15;

template <typename T>
void Convert(const float* from, size_t count, Ort::Value& to) {
  std::transform(from, from + count, to.GetTensorMutableData<T>(),
                 [](float x) { return static_cast<T>(x); });
}

void Fill(const float* from, size_t count, Ort::Value& to) {
  switch (to.GetTensorTypeAndShapeInfo().GetElementType()) {
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT:
      return Convert<float>(from, count, to);
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32:
      return Convert<int32_t>(from, count, to);
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64:
      return Convert<int64_t>(from, count, to);
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8:
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_BOOL:
      return Convert<uint8_t>(from, count, to);
    default:
      throw std::runtime_error("an input has a type that this cannot fill");
  }
}

// With all optimizations on, and every tensor made once, outside the timing. A
// file with a fixed batch of one is run once for each row.
class OnnxPeer {
 public:
  OnnxPeer(const Ort::Env& env, const std::string& path, int threads,
           const Graph& graph, const std::vector<Tensor>& inputs, int64_t rows)
      : session_(env, path.c_str(), OptionsFor(threads)),
        input_names_(session_.GetInputNames()),
        output_names_(session_.GetOutputNames()),
        calls_(rows) {
    Ort::AllocatorWithDefaultOptions allocator;
    for (size_t i = 0; i < input_names_.size(); ++i) {
      const Ort::TypeInfo type = session_.GetInputTypeInfo(i);
      Shape shape = type.GetTensorTypeAndShapeInfo().GetShape();
      for (int64_t& size : shape) {
        if (size >= 0) continue;
        size = rows;
        calls_ = 1;
      }
      inputs_.push_back(Ort::Value::CreateTensor(
          allocator, shape.data(), shape.size(),
          type.GetTensorTypeAndShapeInfo().GetElementType()));
      // What is no port of ours is a state, and starts at zero.
      std::vector<float> values;
      const auto port =
          std::ranges::find(graph.inputs(), input_names_[i], &Port::name);
      if (port != graph.inputs().end())
        values = inputs[port - graph.inputs().begin()].values;
      values.resize(ElementCount(shape));
      Fill(values.data(), values.size(), inputs_.back());
      input_keys_.push_back(input_names_[i].c_str());
    }
    for (const std::string& name : output_names_)
      output_keys_.push_back(name.c_str());
    outputs_ =
        session_.Run(options_, input_keys_.data(), inputs_.data(),
                     inputs_.size(), output_keys_.data(), output_keys_.size());
  }

  void Step() {
    for (int64_t call = 0; call < calls_; ++call) {
      session_.Run(options_, input_keys_.data(), inputs_.data(), inputs_.size(),
                   output_keys_.data(), outputs_.data(), outputs_.size());
    }
  }

  int64_t calls() const { return calls_; }

  // Empty unless it holds floats.
  absl::Span<const float> output(const std::string& name) const {
    const Ort::Value& value = outputs_.at(
        std::ranges::find(output_names_, name) - output_names_.begin());
    const auto info = value.GetTensorTypeAndShapeInfo();
    if (info.GetElementType() != ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT) return {};
    return {value.GetTensorData<float>(), info.GetElementCount()};
  }

 private:
  static Ort::SessionOptions OptionsFor(int threads) {
    Ort::SessionOptions options;
    options.SetIntraOpNumThreads(threads).SetInterOpNumThreads(1);
    options.SetGraphOptimizationLevel(ORT_ENABLE_ALL);
    return options;
  }

  Ort::Session session_;
  Ort::RunOptions options_;
  std::vector<std::string> input_names_;
  std::vector<std::string> output_names_;
  std::vector<const char*> input_keys_;
  std::vector<const char*> output_keys_;
  std::vector<Ort::Value> inputs_;
  std::vector<Ort::Value> outputs_;
  int64_t calls_;
};

double TargetFor(const Graph& graph) {
  const bool heavy = std::ranges::any_of(graph.nodes(), [](const Node& node) {
    const absl::string_view type = node.layer->type();
    return type == "convolution" || type == "attention" || type == "matmul";
  });
  return heavy ? 0.9 : 1;
}

void Measure(const Ort::Env& env, const std::filesystem::path& path,
             int threads, int64_t rows) {
  const Graph graph = Must(LoadCheckpoint(path.string())).graph;
  Random random(1);
  const std::vector<Tensor> inputs = RandomInputs(graph, 1, rows, random);
  const auto backend = Must(NewCpuBackend({.threads = threads}));
  BenchStepper ours(*backend, graph, inputs, rows);
  OnnxPeer peer(env, path, threads, graph, inputs, rows);
  ours.Step();
  for (size_t port = 0; port < graph.outputs().size(); ++port) {
    const absl::Span<const float> expected =
        peer.output(graph.outputs()[port].name);
    const auto same =
        AllNear(absl::MakeSpan(ours.output(port)).subspan(0, expected.size()),
                expected, 1e-3, 1e-3);
    if (!same) throw std::runtime_error(path.string() + ": " + same.message());
  }
  Comparison times;
  for (int round = 0; round < kOnnxRounds; ++round) {
    // ONNX Runtime's threads spin for a while after a run.
    if (threads > 1)
      std::this_thread::sleep_for(std::chrono::milliseconds(200));
    times.ours.push_back(MicrosecondsPerStep(ours));
    times.peer.push_back(MicrosecondsPerStep(peer));
  }
  const double speedup = 1 / times.Ratio();
  absl::PrintF("| %s | %d | %d | %.1f | %.1f%s | %.2f× | %g× %s |\n",
               path.parent_path().filename().string(), threads, rows,
               Median(times.ours), Median(times.peer),
               peer.calls() > 1 ? " (row by row)" : "", speedup,
               TargetFor(graph), Verdict(speedup >= TargetFor(graph)));
  std::fflush(stdout);
}

}  // namespace
}  // namespace reflexd

int main(int argc, char** argv) {
  if (argc < 4) {
    std::fputs("usage: onnx_bench THREADS ROWS FILE...\n", stderr);
    return 2;
  }
  const Ort::Env env(ORT_LOGGING_LEVEL_ERROR);
  std::puts(
      "| model | threads | rows | Reflexd, µs | ONNX Runtime, µs | speed-up | "
      "target |\n"
      "| --- | --- | --- | --- | --- | --- | --- |");
  for (int i = 3; i < argc; ++i) {
    reflexd::Measure(env, argv[i], std::stoi(argv[1]), std::stoi(argv[2]));
  }
}
