#pragma once

#include <google/protobuf/descriptor.pb.h>

#include <vector>

#include "reflex/v1/tensor.pb.h"

namespace reflexd::mcap {

// A recording's ports. One of the outputs has `is_action`.
struct Ports {
  std::vector<reflex::v1::PortInfo> inputs;
  std::vector<reflex::v1::PortInfo> outputs;
};

inline constexpr char kStepType[] = "reflexd.recording.Step";

// Defines kStepType for these ports, as docs/replay.md lists it. The fields of
// `inputs` and `outputs` are in the ports' order. Python's _mcap.py makes the
// same.
google::protobuf::FileDescriptorProto StepSchema(const Ports& ports);

}  // namespace reflexd::mcap
