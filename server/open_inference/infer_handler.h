#pragma once

#include <memory>

#include "server/open_inference/statistics.h"
#include "server/sessions/step_endpoint.h"
#include "server/transport/call.h"

namespace reflexd::open_inference {

// Serves ModelInfer or ModelStreamInfer. A request in a sequence is a step of
// the session that has its id; any other is an evaluation.
std::unique_ptr<Handler> NewInferHandler(StepEndpoint endpoint,
                                         Statistics& statistics,
                                         bool streaming);

}  // namespace reflexd::open_inference
