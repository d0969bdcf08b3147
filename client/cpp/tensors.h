#pragma once

#include <vector>

#include "reflex/v1/inference.pb.h"
#include "reflexd/client.h"

namespace reflexd::client {

using Tensors = google::protobuf::RepeatedPtrField<reflex::v1::Tensor>;
using FramesOfPorts = google::protobuf::RepeatedPtrField<reflex::v1::Frames>;

// Both reuse the memory of their target.
void WriteInputs(absl::Span<const Input> inputs, Tensors& tensors,
                 FramesOfPorts& frames);
void ReadOutputs(const Tensors& tensors, std::vector<Output>& outputs);

}  // namespace reflexd::client
