#pragma once

#include <vector>

#include "reflex/v1/tensor.pb.h"
#include "reflexd/client.h"

namespace reflexd::client {

using Tensors = google::protobuf::RepeatedPtrField<reflex::v1::Tensor>;

// Both reuse the memory of their target.
void WriteInputs(absl::Span<const Input> inputs, Tensors& tensors);
void ReadOutputs(const Tensors& tensors, std::vector<Output>& outputs);

}  // namespace reflexd::client
