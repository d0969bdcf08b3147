#include "client/cpp/tensors.h"

namespace reflexd::client {

void WriteInputs(absl::Span<const Input> inputs, Tensors& tensors) {
  tensors.Clear();
  for (const Input& input : inputs) {
    reflex::v1::Tensor& tensor = *tensors.Add();
    tensor.set_name(input.name);
    tensor.mutable_shape()->Add(input.shape.begin(), input.shape.end());
    tensor.mutable_values()->Add(input.values.begin(), input.values.end());
    if (input.bytes.empty()) continue;
    tensor.mutable_raw()->assign(
        reinterpret_cast<const char*>(input.bytes.data()), input.bytes.size());
    tensor.set_dtype(reflex::v1::DATA_TYPE_UINT8);
  }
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
