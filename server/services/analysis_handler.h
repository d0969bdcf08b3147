#pragma once

#include "core/base/status.h"
#include "server/lifecycle/analysis.h"
#include "server/services/convert.h"
#include "server/services/pooled_handlers.h"

namespace reflexd {

// Models.AnalyzeModel, which stops when its client has gone.
class AnalysisHandler final : public Handler {
 public:
  AnalysisHandler(Catalog& catalog, WorkQueue& queue)
      : catalog_(catalog), queue_(queue) {}

  Message& request() override { return request_; }
  void OnRequest(RpcCall& call) override {
    PostCall(queue_, call,
             [this, &call] { call.ReplyOrFinish(Analyze(call), response_); });
  }

 private:
  absl::Status Analyze(const RpcCall& call) {
    AnalysisData data{.keep_going = [&call] {
      return call.cancelled() ? absl::CancelledError("the client has gone")
                              : absl::OkStatus();
    }};
    RETURN_IF_ERROR(data.keep_going());
    TensorReader inputs;
    TensorReader targets;
    RETURN_IF_ERROR(inputs.Read(request_.inputs(), data.inputs));
    RETURN_IF_ERROR(targets.Read(request_.targets(), data.targets));
    return AnalyzeModel(catalog_, request_, data, response_);
  }

  Catalog& catalog_;
  WorkQueue& queue_;
  api::AnalyzeModelRequest request_;
  api::AnalyzeModelResponse response_;
};

}  // namespace reflexd
