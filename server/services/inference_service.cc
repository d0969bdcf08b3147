#include <google/protobuf/util/time_util.h>

#include <algorithm>
#include <optional>

#include "core/base/status.h"
#include "core/graph/metadata.h"
#include "reflex/v1/inference.pb.h"
#include "server/models/evaluation.h"
#include "server/services/convert.h"
#include "server/services/describe.h"
#include "server/services/frame_reader.h"
#include "server/services/report_reader.h"
#include "server/services/services.h"
#include "server/sessions/hold_back.h"
#include "server/sessions/step_endpoint.h"
#include "server/transport/router.h"

namespace reflexd {
namespace {

void WriteRefusal(const Refusal& refusal, api::StepError& error) {
  error.set_code(refusal.status.raw_code());
  error.set_message(std::string(refusal.status.message()));
  if (refusal.row) error.set_row(*refusal.row);
  if (refusal.expected_step) error.set_expected_step(*refusal.expected_step);
  if (const Duration time = RetryAfter(refusal.status); time > Duration()) {
    *error.mutable_retry_after() =
        google::protobuf::util::TimeUtil::NanosecondsToDuration(time.count());
  }
}

template <typename Response>
void WriteReportError(const ReportReader& reader, const absl::Status& later,
                      Response& response) {
  const absl::Status& error = reader.error().ok() ? later : reader.error();
  if (!error.ok()) WriteRefusal({error}, *response.mutable_report_error());
}

// An only output needs no mark, which spares most steps the look-up.
bool MustNameAction(const Graph& graph) {
  return graph.outputs().size() > 1 && FirstOutputIsAction(graph);
}

void WriteStates(StepJob& job, api::EvaluateStepResponse& response) {
  StepResult& result = job.result;
  if (result.state_rows.empty()) return;
  auto* states = response.mutable_states();
  if (job.request.logs_steps) {
    api::DueStates& due = *response.mutable_due_states();
    due.mutable_rows()->Add(result.state_rows.begin(), result.state_rows.end());
    states = due.mutable_states();
  }
  for (size_t i = 0; i < result.state_rows.size(); ++i)
    states->Add()->swap(result.states[i]);
}

void WriteChunkTerms(const StepJob& job, api::ChunkTerms& terms) {
  const Version& version = *job.result.rows.front().version;
  const Guards& guards = *job.result.chunk_guards;
  const size_t port = guards.action_port();
  const int64_t played = port == 0 ? version.interface().chunk : 0;
  terms.set_output(port);
  terms.set_actions(played > 0 ? played : guards.horizon());
  terms.set_whole_numbers(
      WholeRangeOf(version.graph().outputs()[port].type).has_value());
  terms.set_control_period(version.interface().control_period);
  terms.set_guards_refuse(guards.refuses());
  terms.set_ports_id(version.ports_id());
  for (const auto& [bounds, field] :
       {std::pair{&guards.lowest(), terms.mutable_action_min()},
        {&guards.highest(), terms.mutable_action_max()},
        {&guards.change(), terms.mutable_max_action_change()}}) {
    field->Resize(static_cast<int>(bounds->size()), 0);
    job.claims.order.OutputToCaller(port, *bounds, field->mutable_data());
    field->Truncate(static_cast<int>(field->size() / guards.horizon()));
  }
}

void WriteResult(StepJob& job, api::EvaluateStepResponse& response) {
  const StepResult& result = job.result;
  const Graph& graph = result.versions.front()->graph();
  for (size_t port = 0; port < result.outputs.size(); ++port) {
    job.claims.order.OutputToCaller(
        port, result.outputs[port],
        AddOutput(graph, graph.outputs()[port], {std::ssize(result.rows)},
                  *response.mutable_outputs()));
  }
  response.set_action_is_first(MustNameAction(graph));
  const auto column = [rows =
                           static_cast<int>(result.rows.size())](auto* field) {
    field->Reserve(rows);
    return field->AddNAlreadyReserved(rows);
  };
  uint64_t* steps = column(response.mutable_steps());
  uint64_t* versions = column(response.mutable_versions());
  uint64_t* revisions = column(response.mutable_revisions());
  uint32_t* marks = column(response.mutable_marks());
  bool* started = column(response.mutable_started());
  for (const RowResult& row : result.rows) {
    *steps++ = row.refused() ? 0 : row.step;
    *versions++ = row.refused() ? 0 : row.version->number();
    *revisions++ = row.refused() ? 0 : row.revision;
    *marks++ = row.refused() ? 0 : row.mark;
    *started++ = !row.refused() && row.started;
    if (row.refused()) WriteRefusal(row.refusal, *response.add_row_errors());
  }
  if (result.broke_guards) {
    for (const RowResult& row : result.rows)
      response.add_clamped(row.refused() ? 0 : row.clamped);
  }
  response.set_in_joint_order(!job.request.joints.empty());
  if (job.request.chunk_output && !result.rows.front().refused())
    WriteChunkTerms(job, *response.mutable_chunk());
  WriteStates(job, response);
}

// Serves EvaluateStep and StreamSteps.
class StepHandler final : public Handler {
 public:
  StepHandler(StepEndpoint endpoint, bool streaming)
      : endpoint_(endpoint), streaming_(streaming) {}

  Message& request() override { return buffers_->request; }

  void OnRequest(RpcCall& call) override {
    StepJob& job = buffers_->job;
    if (absl::Status status = Read(call, job.request); !status.ok())
      return OnBadRequest(call, std::move(status));
    job.done = [this, &call] { Answer(call); };
    if (buffers_->request.frames().empty()) return Step(call);
    if (absl::Status status = PrepareFrames(call); !status.ok())
      return OnBadRequest(call, std::move(status));
    call.RunOffLoop([this, &call, &request = job.request] {
      absl::Status status =
          buffers_->frames.Decode(request.deadline, call, request.inputs);
      status.ok() ? Step(call) : OnBadRequest(call, std::move(status));
    });
  }

  void OnBadRequest(RpcCall& call, absl::Status why) override {
    buffers_->job.result.refusal = {std::move(why)};
    Answer(call);
  }

  void FreeBuffers() override { buffers_.emplace(); }

 private:
  struct Buffers {
    api::EvaluateStepRequest request;
    api::EvaluateStepResponse response;
    TensorReader tensors;
    FrameReader frames;
    ReportReader reports;
    StepJob job;
  };

  absl::Status Read(const RpcCall& call, StepRequest& request) {
    const api::EvaluateStepRequest& message = buffers_->request;
    RETURN_IF_ERROR(buffers_->tensors.Read(message.inputs(), request.inputs));
    ASSIGN_OR_RETURN(request.deadline,
                     DeadlineAfter(call.arrived(), message.timeout()));
    request.deadline = std::min(request.deadline, call.deadline());
    request.version = message.version();
    ViewStrings(message.sessions(), request.sessions);
    ViewStrings(message.states(), request.states);
    ViewStrings(message.joints(), request.joints);
    request.reports = buffers_->reports.Read(message.reports());
    request.steps = message.steps();
    request.resets = message.resets();
    request.marks = message.marks();
    request.return_states = message.return_states();
    request.logs_steps = message.has_logged_steps();
    request.logged_steps = message.logged_steps();
    request.partial = message.partial();
    request.chunk_output.reset();
    if (message.has_chunk_output())
      request.chunk_output = message.chunk_output();
    request.explore = message.explore();
    request.simulated = message.simulated();
    request.last_version = message.last_version();
    request.noise_key = message.noise_key();
    request.channel = call.channel();
    return absl::OkStatus();
  }

  absl::Status PrepareFrames(RpcCall& call) {
    const api::EvaluateStepRequest& message = buffers_->request;
    ASSIGN_OR_RETURN(const auto snapshot,
                     endpoint_.Find(call.caller(), message.model()));
    // Binding refuses the step if its session runs on other ports than these.
    ASSIGN_OR_RETURN(const VersionPtr version,
                     snapshot->Find(message.version()));
    return buffers_->frames.Prepare(message.frames(), *version, call);
  }

  void Step(RpcCall& call) {
    endpoint_.Step(call.caller(), buffers_->request.model(), buffers_->job,
                   call);
  }

  void Answer(RpcCall& call) {
    StepResult& result = buffers_->job.result;
    api::EvaluateStepResponse& response = buffers_->response;
    response.Clear();
    result.refused() ? WriteRefusal(result.refusal, *response.mutable_error())
                     : WriteResult(buffers_->job, response);
    if (!result.refused())
      WriteReportError(buffers_->reports, result.report_error, response);
    result.versions.clear();  // An idle stream keeps no weights alive.
    if (streaming_ || !result.refused()) {
      call.Reply(response, result.refusal.status.code());
    } else {
      call.Finish(result.refusal.status, &response.error());
    }
  }

  const StepEndpoint endpoint_;
  const bool streaming_;
  std::optional<Buffers> buffers_{std::in_place};
};

class EvaluateHandler final : public Handler {
 public:
  explicit EvaluateHandler(StepEndpoint endpoint) : endpoint_(endpoint) {}

  Message& request() override { return request_; }

  void OnRequest(RpcCall& call) override {
    absl::Status status = Begin(call);
    if (!status.ok()) call.Finish(std::move(status));
  }

 private:
  absl::Status Begin(RpcCall& call) {
    ASSIGN_OR_RETURN(const auto snapshot,
                     endpoint_.Find(call.caller(), request_.model()));
    if (request_.frames().empty()) return Submit(*snapshot, call);
    ASSIGN_OR_RETURN(const VersionPtr version,
                     snapshot->Find(request_.version()));
    RETURN_IF_ERROR(frames_.Prepare(request_.frames(), *version, call));
    call.RunOffLoop([this, snapshot, &call] {
      absl::Status status = Submit(*snapshot, call);
      if (!status.ok()) call.Finish(std::move(status));
    });
    return absl::OkStatus();
  }

  absl::Status Submit(const ModelSnapshot& snapshot, RpcCall& call) {
    std::vector<InputTensor> inputs;
    RETURN_IF_ERROR(tensors_.Read(request_.inputs(), inputs));
    RETURN_IF_ERROR(frames_.Decode(call.deadline(), call, inputs));
    ASSIGN_OR_RETURN(evaluation_,
                     Evaluation::Prepare(snapshot, request_.version(), inputs,
                                         request_.noise_key()));
    return endpoint_.Evaluate(call.caller(), evaluation_, call.deadline(), call,
                              [this, &call] {
                                const absl::Status status = Run(call);
                                call.ReplyOrFinish(status, response_);
                                return status.ok();
                              });
  }

  absl::Status Run(const RpcCall& call) {
    const Graph& graph = evaluation_.version().graph();
    response_.set_version(evaluation_.version().number());
    response_.set_revision(evaluation_.revision());
    response_.set_action_is_first(MustNameAction(graph));
    std::vector<float*> outputs;
    for (const Port& port : graph.outputs()) {
      outputs.push_back(AddOutput(graph, port, evaluation_.leading_axes(),
                                  *response_.mutable_outputs()));
    }
    RETURN_IF_ERROR(evaluation_.Run(outputs, [&call] {
      return call.cancelled() ? absl::CancelledError() : absl::OkStatus();
    }));
    response_.mutable_clamped()->Add(evaluation_.clamped().begin(),
                                     evaluation_.clamped().end());
    return absl::OkStatus();
  }

  const StepEndpoint endpoint_;
  api::EvaluateRequest request_;
  api::EvaluateResponse response_;
  TensorReader tensors_;
  FrameReader frames_;
  Evaluation evaluation_;
};

class CloseHandler final : public Handler {
 public:
  explicit CloseHandler(StepEndpoint endpoint) : endpoint_(endpoint) {}

  Message& request() override { return request_; }

  void OnRequest(RpcCall& call) override {
    StepEndpoint::CloseRequest request{
        .model = request_.model(),
        .marks = request_.marks(),
        .reports = reports_.Read(request_.reports()),
        .explore = request_.explore()};
    ViewStrings(request_.sessions(), request.sessions);
    ViewStrings(request_.joints(), request.joints);
    if (request_.has_owner()) request.owner = request_.owner();
    endpoint_.Close(
        call.caller(), std::move(request),
        [this, &call](const absl::StatusOr<Stepper::Closed>& closed) {
          if (closed.ok()) {
            response_.set_closed(closed->sessions);
            WriteReportError(reports_, closed->report_error, response_);
          }
          call.ReplyOrFinish(closed.status(), response_);
        });
  }

 private:
  const StepEndpoint endpoint_;
  api::CloseSessionsRequest request_;
  api::CloseSessionsResponse response_;
  ReportReader reports_;
};

class DescribePortsHandler final : public Handler {
 public:
  explicit DescribePortsHandler(StepEndpoint endpoint) : endpoint_(endpoint) {}

  Message& request() override { return request_; }

  void OnRequest(RpcCall& call) override {
    call.ReplyOrFinish(Describe(call.caller()), response_);
  }

 private:
  absl::Status Describe(const Caller& caller) {
    ASSIGN_OR_RETURN(const auto snapshot,
                     endpoint_.Find(caller, request_.model()));
    ASSIGN_OR_RETURN(const VersionPtr version,
                     snapshot->Find(request_.version()));
    response_.set_version(version->number());
    response_.set_control_period(version->interface().control_period);
    response_.set_chunk(version->interface().chunk);
    response_.set_observation_history(version->interface().observation_history);
    WritePorts(*version, *response_.mutable_inputs(),
               *response_.mutable_outputs());
    return absl::OkStatus();
  }

  const StepEndpoint endpoint_;
  api::DescribePortsRequest request_;
  api::DescribePortsResponse response_;
};

}  // namespace

void AddInferenceService(Router& router, Dispatcher& dispatcher) {
  const StepEndpoint endpoint(dispatcher);
  router.Add("reflex.v1.Inference.Evaluate", [endpoint] {
    return std::make_unique<EvaluateHandler>(endpoint);
  });
  router.Add("reflex.v1.Inference.EvaluateStep", [endpoint] {
    return std::make_unique<StepHandler>(endpoint, /*streaming=*/false);
  });
  router.Add("reflex.v1.Inference.StreamSteps", [endpoint] {
    return std::make_unique<StepHandler>(endpoint, /*streaming=*/true);
  });
  router.Add("reflex.v1.Inference.CloseSessions",
             [endpoint] { return std::make_unique<CloseHandler>(endpoint); });
  router.Add("reflex.v1.Inference.DescribePorts", [endpoint] {
    return std::make_unique<DescribePortsHandler>(endpoint);
  });
}

}  // namespace reflexd
