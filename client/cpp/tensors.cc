#include "client/cpp/tensors.h"

namespace reflexd::client {
namespace {

void WriteFrames(const Input& input, reflex::v1::Frames& frames) {
  frames.set_name(input.name);
  frames.mutable_shape()->Assign(input.shape.begin(), input.shape.end());
  frames.clear_files();
  for (const absl::Span<const uint8_t> file : input.frames.files) {
    frames.add_files()->assign(reinterpret_cast<const char*>(file.data()),
                               file.size());
  }
  frames.set_bgr(input.frames.bgr);
  if (!input.frames.range) return frames.clear_range();
  frames.mutable_range()->set_black(input.frames.range->black);
  frames.mutable_range()->set_white(input.frames.range->white);
}

}  // namespace

void WriteInputs(absl::Span<const Input> inputs, Tensors& tensors,
                 FramesOfPorts& frames) {
  tensors.Clear();
  // They are overwritten, since clearing one would free its range.
  int with_frames = 0;
  for (const Input& input : inputs) {
    if (!input.frames.files.empty()) {
      if (with_frames == frames.size()) frames.Add();
      WriteFrames(input, frames[with_frames++]);
      // With both, the server refuses the input as given twice.
      if (input.values.empty() && input.bytes.empty()) continue;
    }
    reflex::v1::Tensor& tensor = *tensors.Add();
    tensor.set_name(input.name);
    tensor.mutable_shape()->Add(input.shape.begin(), input.shape.end());
    tensor.mutable_values()->Add(input.values.begin(), input.values.end());
    if (input.bytes.empty()) continue;
    tensor.mutable_raw()->assign(
        reinterpret_cast<const char*>(input.bytes.data()), input.bytes.size());
    tensor.set_dtype(reflex::v1::DATA_TYPE_UINT8);
  }
  while (frames.size() > with_frames) frames.RemoveLast();
}

void ReadOutputs(const Tensors& tensors, std::vector<Output>& outputs) {
  outputs.resize(tensors.size());
  for (int i = 0; i < tensors.size(); ++i) {
    const reflex::v1::Tensor& tensor = tensors[i];
    outputs[i].name = tensor.name();
    outputs[i].shape.assign(tensor.shape().begin(), tensor.shape().end());
    outputs[i].values.assign(tensor.values().begin(), tensor.values().end());
  }
}

}  // namespace reflexd::client
