#include "server/open_inference/infer_handler.h"

#include <algorithm>
#include <optional>
#include <random>

#include "absl/strings/match.h"
#include "core/base/entropy.h"
#include "core/base/status.h"
#include "core/base/text.h"
#include "server/models/evaluation.h"
#include "server/open_inference/parameters.h"
#include "server/open_inference/tensors.h"

namespace reflexd::open_inference {
namespace {

constexpr char kClamped[] = "clamped";  // A response's parameter.

// A client that left the batch axis out gets none back.
absl::Span<const int64_t> LeadingAxesFor(const InputTensor& input,
                                         const Graph& graph,
                                         const Shape& bound) {
  const auto port = std::ranges::find(graph.inputs(), input.name, &Port::name);
  const Shape& row = graph.shape(
      (port == graph.inputs().end() ? graph.inputs()[0] : *port).value);
  return input.shape.size() > row.size() ? absl::MakeConstSpan(bound)
                                         : absl::Span<const int64_t>();
}

// Triton's clients use their ids again and start each sequence at step 0, so a
// fixed key would repeat the noise in every episode.
uint64_t NoiseKeyFor(const Parameters& parameters,
                     absl::Span<const InputTensor> inputs) {
  if (parameters.noise_key) return *parameters.noise_key;
  if (!parameters.step) {
    thread_local std::mt19937_64 random(FreshBits());
    return random();
  }
  // A numbered step may be sent again, and must then draw the same.
  Fingerprint all;
  for (const InputTensor& input : inputs)
    all += Fingerprint::OfValues(input.values);
  return all.low;
}

class InferHandler final : public Handler {
 public:
  InferHandler(StepEndpoint endpoint, Statistics& statistics, bool streaming)
      : endpoint_(endpoint), statistics_(statistics), streaming_(streaming) {}

  Message& request() override { return buffers_->request; }

  void OnRequest(RpcCall& call) override {
    const absl::Status status = Submit(call);
    if (!status.ok()) Refuse(call, status);
  }

  void OnBadRequest(RpcCall& call, absl::Status why) override {
    buffers_->request.Clear();
    Refuse(call, why);
  }

  void FreeBuffers() override { buffers_.emplace(); }

 private:
  struct Buffers {
    inference::ModelInferRequest request;
    inference::ModelStreamInferResponse
        reply;  // A single call sends the inner one.
    Parameters parameters;
    InputReader reader;
    StepJob job;  // An evaluation borrows its request and its outputs.
  };

  absl::Status Submit(RpcCall& call) {
    const inference::ModelInferRequest& message = buffers_->request;
    Parameters& parameters = buffers_->parameters;
    StepRequest& request = buffers_->job.request;
    passage_.arrived = call.arrived();
    ASSIGN_OR_RETURN(snapshot_,
                     endpoint_.Find(call.caller(), message.model_name()));
    const absl::Status read = parameters.Read(message, passage_.arrived);
    ASSIGN_OR_RETURN(request.version, ParseVersion(message.model_version()));
    ASSIGN_OR_RETURN(asked_, snapshot_->Find(request.version));
    RETURN_IF_ERROR(read);
    RETURN_IF_ERROR(buffers_->reader.Read(message, request.inputs));
    RETURN_IF_ERROR(ReadOutputNames(message, request.outputs));
    request.explore = parameters.explore;
    request.noise_key = NoiseKeyFor(parameters, request.inputs);
    request.deadline = std::min(parameters.deadline, call.deadline());
    return parameters.sequence.empty() ? SubmitEvaluation(call, *snapshot_)
                                       : SubmitStep(call, *snapshot_);
  }

  absl::Status SubmitEvaluation(RpcCall& call, const ModelSnapshot& snapshot) {
    if (asked_->recurrent() || snapshot.bounds_change()) {
      return Invalid(
          "model '%s' has %s, so a request must give a sequence_id that is "
          "not 0 or empty",
          snapshot.name,
          asked_->recurrent() ? "state" : "the guard max-action-change");
    }
    const StepRequest& request = buffers_->job.request;
    RETURN_IF_ERROR(CheckOutputNames(*asked_, request.outputs));
    ASSIGN_OR_RETURN(evaluation_,
                     Evaluation::Prepare(snapshot, request.version,
                                         request.inputs, request.noise_key));
    passage_.queued = Clock().Now();
    return endpoint_.Evaluate(
        call.caller(), evaluation_, request.deadline, call, [this, &call] {
          const absl::Status status = Evaluate(call);
          GuardSet clamped = 0;
          for (const GuardSet row : evaluation_.clamped()) clamped |= row;
          status.ok()
              ? Answer(call, asked_, evaluation_.leading_axes(), clamped)
              : Refuse(call, status);
          return status.ok();
        });
  }

  absl::Status Evaluate(const RpcCall& call) {
    StepJob& job = buffers_->job;
    passage_.began = Clock().Now();
    if (passage_.began > job.request.deadline) {
      return absl::DeadlineExceededError(
          "the request's timeout passed before it could run");
    }
    passage_.rows = passage_.batch_rows =
        ElementCount(evaluation_.leading_axes());
    const std::vector<PlannedPort>& ports = asked_->plan().outputs;
    job.result.outputs.resize(ports.size());
    absl::InlinedVector<float*, 8> outputs;
    for (size_t i = 0; i < ports.size(); ++i) {
      job.result.outputs[i].resize(passage_.rows * ports[i].size);
      outputs.push_back(job.result.outputs[i].data());
    }
    return evaluation_.Run(outputs, [&call] {
      return call.cancelled() ? absl::CancelledError("cancelled")
                              : absl::OkStatus();
    });
  }

  absl::Status SubmitStep(RpcCall& call, const ModelSnapshot& snapshot) {
    const Parameters& parameters = buffers_->parameters;
    if (snapshot.require_steps && !parameters.step && !streaming_) {
      return Invalid(
          "model '%s' requires numbered steps; send each sequence on one "
          "stream, or number its requests with the parameter 'step'",
          snapshot.name);
    }
    StepJob& job = buffers_->job;
    StepRequest& request = job.request;
    request.sessions.assign(1, parameters.sequence);
    request.steps = {};
    if (parameters.step)
      request.steps = absl::MakeConstSpan(&*parameters.step, 1);
    request.resets = absl::MakeConstSpan(&parameters.start, 1);
    request.opens_only_at_reset = true;
    request.closes = parameters.end;
    request.deadline_limits_only_the_wait = true;
    request.channel = call.channel();
    request.order_stands_for_numbers = streaming_;
    job.done = [this, &call] { OnStepped(call); };
    endpoint_.Step(call.caller(), buffers_->request.model_name(), job, call);
    return absl::OkStatus();
  }

  void OnStepped(RpcCall& call) {
    const StepJob& job = buffers_->job;
    const StepResult& result = job.result;
    if (result.refusal.row && absl::IsNotFound(result.refusal.status)) {
      // Triton's code and words, which clients look for.
      return Refuse(
          call,
          Invalid("sequence %s of model '%s' is not open: it ended, expired, "
                  "is on another server or was cut off by a restart; a request "
                  "must specify the START flag to begin it",
                  Quote(job.request.sessions[0]), snapshot_->name));
    }
    if (result.refused()) return Refuse(call, result.refusal.status);
    passage_.queued = result.arrived;
    passage_.began = result.admitted;
    passage_.rows = result.rows[0].runs() ? 1 : 0;
    passage_.batch_rows = result.rows[0].batch_rows;
    Answer(call, result.versions.front(), job.claims.inputs.leading,
           result.rows[0].clamped);
  }

  void Answer(RpcCall& call, const VersionPtr& version,
              const Shape& leading_axes, GuardSet clamped) {
    passage_.computed = Clock().Now();
    const StepJob& job = buffers_->job;
    const Graph& graph = version->graph();
    inference::ModelInferResponse& response = StartResponse();
    response.set_model_name(snapshot_->name);
    response.set_model_version(std::to_string(version->number()));
    if (clamped != 0) {
      (*response.mutable_parameters())[kClamped].set_string_param(
          GuardNames(clamped));
    }
    WriteOutputs(graph, job.request.outputs,
                 LeadingAxesFor(job.request.inputs[0], graph, leading_axes),
                 job.result.outputs, response);
    statistics_.AddSuccess(version, passage_);
    ReleaseModel();
    streaming_ ? call.Reply(buffers_->reply) : call.Reply(response);
  }

  void Refuse(RpcCall& call, const absl::Status& status) {
    const Parameters& parameters = buffers_->parameters;
    if (snapshot_ == nullptr || !parameters.start) {
      return SendRefusal(call, status);
    }
    // Or else the requests behind a failed start would run on the state of the
    // sequence that it was to replace.
    endpoint_.Close(
        call.caller(), {buffers_->request.model_name(), {parameters.sequence}},
        [this, &call, status](const absl::StatusOr<Stepper::Closed>&) {
          SendRefusal(call, status);
        });
  }

  void SendRefusal(RpcCall& call, const absl::Status& status) {
    if (asked_ != nullptr) statistics_.AddFailure(asked_, passage_);
    ReleaseModel();
    if (!streaming_ ||
        absl::EqualsIgnoreCase(call.Header("triton_grpc_error"), "true")) {
      return call.Finish(status);
    }
    StartResponse();
    buffers_->reply.set_error_message(Printable(status.message()));
    call.Reply(buffers_->reply, status.code());
  }

  // Clears field by field, which keeps the memory.
  inference::ModelInferResponse& StartResponse() {
    buffers_->reply.clear_error_message();
    inference::ModelInferResponse& response =
        *buffers_->reply.mutable_infer_response();
    response.clear_model_name();
    response.clear_model_version();
    response.clear_outputs();
    response.clear_raw_output_contents();
    response.set_id(buffers_->request.id());
    if (!response.parameters().empty())
      response.mutable_parameters()->erase(kClamped);
    if (streaming_ && response.parameters().empty()) {
      (*response.mutable_parameters())["triton_final_response"].set_bool_param(
          true);
    }
    return response;
  }

  // An idle stream keeps no weights alive.
  void ReleaseModel() {
    buffers_->job.result.versions.clear();
    evaluation_ = {};
    asked_ = nullptr;
    snapshot_ = nullptr;
  }

  const StepEndpoint endpoint_;
  Statistics& statistics_;
  const bool streaming_;
  std::optional<Buffers> buffers_{std::in_place};

  // Of the request in progress.
  std::shared_ptr<const ModelSnapshot> snapshot_;
  VersionPtr asked_;
  Evaluation evaluation_;
  Passage passage_;
};

}  // namespace

std::unique_ptr<Handler> NewInferHandler(StepEndpoint endpoint,
                                         Statistics& statistics,
                                         bool streaming) {
  return std::make_unique<InferHandler>(endpoint, statistics, streaming);
}

}  // namespace reflexd::open_inference
