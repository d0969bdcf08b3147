#include <algorithm>
#include <optional>

#include "core/base/status.h"
#include "reflex/v1/inference.pb.h"
#include "server/models/evaluation.h"
#include "server/services/convert.h"
#include "server/services/services.h"
#include "server/sessions/dispatcher.h"
#include "server/transport/router.h"

namespace reflexd {
namespace {

void WriteRefusal(const Refusal& refusal, api::StepError& error) {
  error.set_code(refusal.status.raw_code());
  error.set_message(std::string(refusal.status.message()));
  if (refusal.row) error.set_row(*refusal.row);
  if (refusal.expected_step) error.set_expected_step(*refusal.expected_step);
}

void WriteResult(StepJob& job, api::EvaluateStepResponse& response) {
  const Graph& graph = job.versions.front()->graph();
  for (size_t port = 0; port < job.outputs.size(); ++port) {
    std::ranges::copy(
        job.outputs[port],
        AddOutput(graph, graph.outputs()[port], {std::ssize(job.rows)},
                  *response.mutable_outputs()));
  }
  const auto column = [rows = static_cast<int>(job.rows.size())](auto* field) {
    field->Reserve(rows);
    return field->AddNAlreadyReserved(rows);
  };
  uint64_t* steps = column(response.mutable_steps());
  uint64_t* versions = column(response.mutable_versions());
  uint64_t* revisions = column(response.mutable_revisions());
  bool* started = column(response.mutable_started());
  for (const StepRow& row : job.rows) {
    *steps++ = row.refused() ? 0 : row.ruling.step;
    *versions++ = row.refused() ? 0 : row.version->number();
    *revisions++ = row.refused() ? 0 : row.revision;
    *started++ = !row.refused() && row.started;
    if (row.refused()) WriteRefusal(row.refusal, *response.add_row_errors());
  }
  for (std::string& state : job.states) response.add_states()->swap(state);
}

// At least the size of the reply, if every row is on `version`.
size_t ReplyBytes(const Version& version, const StepRequest& request) {
  constexpr int64_t kNumbersBytes = 24;
  const Plan& plan = version.plan();
  int64_t row = kNumbersBytes + plan.output_size() * int64_t{sizeof(float)};
  if (request.return_states)
    row +=
        StateToken::kOverheadBytes + plan.state_size() * int64_t{sizeof(float)};
  // A larger one is refused for its size.
  return std::min(row * std::ssize(request.sessions), kMaxReplyBytes);
}

// Serves EvaluateStep and StreamSteps.
class StepHandler final : public Handler {
 public:
  StepHandler(Dispatcher& dispatcher, bool streaming)
      : dispatcher_(dispatcher), streaming_(streaming) {}

  Message& request() override { return buffers_->request; }

  void OnRequest(Call& call) override {
    absl::Status status = Submit(call);
    if (!status.ok()) OnBadRequest(call, std::move(status));
  }

  void OnBadRequest(Call& call, absl::Status why) override {
    buffers_->job.refusal = {std::move(why)};
    Answer(call);
  }

  void FreeBuffers() override { buffers_.emplace(); }

 private:
  struct Buffers {
    api::EvaluateStepRequest request;
    api::EvaluateStepResponse response;
    TensorReader tensors;
    StepJob job;
  };

  absl::Status Submit(Call& call) {
    const api::EvaluateStepRequest& message = buffers_->request;
    ASSIGN_OR_RETURN(auto stepper, dispatcher_.Find(message.model()));
    StepJob& job = buffers_->job;
    StepRequest& request = job.request;
    RETURN_IF_ERROR(buffers_->tensors.Read(message.inputs(), request.inputs));
    ASSIGN_OR_RETURN(request.deadline, DeadlineAfter(message.timeout()));
    request.deadline = std::min(request.deadline, call.deadline());
    request.version = message.version();
    request.owner = call.caller().name;
    ViewStrings(message.sessions(), request.sessions);
    ViewStrings(message.states(), request.states);
    request.steps = message.steps();
    request.resets = message.resets();
    request.return_states = message.return_states();
    request.partial = message.partial();
    const size_t reply_bytes =
        ReplyBytes(*stepper->model().lineup()->active, request);
    RETURN_IF_ERROR(call.ReserveReply(reply_bytes));
    job.done = [this, &call] { Answer(call); };
    // Tokens are copied as the step commits, so all of it leaves the loop.
    call.RunSized(reply_bytes, [stepper = std::move(stepper), &job, &call] {
      stepper->Submit(job, &call);
    });
    return absl::OkStatus();
  }

  void Answer(Call& call) {
    StepJob& job = buffers_->job;
    api::EvaluateStepResponse& response = buffers_->response;
    response.Clear();
    job.refused() ? WriteRefusal(job.refusal, *response.mutable_error())
                  : WriteResult(job, response);
    job.versions.clear();  // An idle stream keeps no weights alive.
    if (streaming_ || !job.refused()) {
      call.Reply(response, job.refusal.status.code());
    } else {
      call.Finish(job.refusal.status, &response.error());
    }
  }

  Dispatcher& dispatcher_;
  const bool streaming_;
  std::optional<Buffers> buffers_{std::in_place};
};

class EvaluateHandler final : public Handler {
 public:
  explicit EvaluateHandler(Dispatcher& dispatcher) : dispatcher_(dispatcher) {}

  Message& request() override { return request_; }

  void OnRequest(Call& call) override {
    absl::Status status = Submit(call);
    if (!status.ok()) call.Finish(std::move(status));
  }

 private:
  absl::Status Submit(Call& call) {
    ASSIGN_OR_RETURN(const auto stepper, dispatcher_.Find(request_.model()));
    std::vector<InputTensor> inputs;
    RETURN_IF_ERROR(tensors_.Read(request_.inputs(), inputs));
    ASSIGN_OR_RETURN(evaluation_,
                     Evaluation::Prepare(*stepper->model().lineup(),
                                         request_.version(), inputs));
    RETURN_IF_ERROR(call.ReserveReply(
        ElementCount(evaluation_.leading_axes()) *
        evaluation_.version().plan().output_size() * sizeof(float)));
    return dispatcher_.evaluations().Submit(
        evaluation_, call.deadline(), [this, &call] {
          const absl::Status status = Run(call);
          call.ReplyOrFinish(status, response_);
          return status.ok();
        });
  }

  absl::Status Run(const Call& call) {
    const Graph& graph = evaluation_.version().graph();
    response_.set_version(evaluation_.version().number());
    response_.set_revision(evaluation_.revision());
    std::vector<float*> outputs;
    for (const Port& port : graph.outputs()) {
      outputs.push_back(AddOutput(graph, port, evaluation_.leading_axes(),
                                  *response_.mutable_outputs()));
    }
    return evaluation_.Run(outputs, [&call] {
      return call.cancelled() ? absl::CancelledError() : absl::OkStatus();
    });
  }

  Dispatcher& dispatcher_;
  api::EvaluateRequest request_;
  api::EvaluateResponse response_;
  TensorReader tensors_;
  Evaluation evaluation_;
};

class CloseHandler final : public Handler {
 public:
  explicit CloseHandler(Dispatcher& dispatcher) : dispatcher_(dispatcher) {}

  Message& request() override { return request_; }

  void OnRequest(Call& call) override {
    const auto stepper = dispatcher_.Find(request_.model());
    if (!stepper.ok()) return call.Finish(stepper.status());
    ViewStrings(request_.sessions(), ids_);
    (*stepper)->Fetch(call.caller().name, ids_,
                      [this, &call, stepper = *stepper] {
                        const absl::StatusOr<int64_t> closed =
                            stepper->Close(call.caller().name, ids_);
                        response_.set_closed(closed.value_or(0));
                        call.ReplyOrFinish(closed.status(), response_);
                      });
  }

 private:
  Dispatcher& dispatcher_;
  api::CloseSessionsRequest request_;
  api::CloseSessionsResponse response_;
  std::vector<absl::string_view> ids_;
};

}  // namespace

void AddInferenceService(Router& router, Dispatcher& dispatcher) {
  router.Add("reflex.v1.Inference.Evaluate", [&dispatcher] {
    return std::make_unique<EvaluateHandler>(dispatcher);
  });
  router.Add("reflex.v1.Inference.EvaluateStep", [&dispatcher] {
    return std::make_unique<StepHandler>(dispatcher, /*streaming=*/false);
  });
  router.Add("reflex.v1.Inference.StreamSteps", [&dispatcher] {
    return std::make_unique<StepHandler>(dispatcher, /*streaming=*/true);
  });
  router.Add("reflex.v1.Inference.CloseSessions", [&dispatcher] {
    return std::make_unique<CloseHandler>(dispatcher);
  });
}

}  // namespace reflexd
