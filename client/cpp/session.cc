#include "reflexd/session.h"

#include <algorithm>
#include <utility>

#include "client/cpp/episodes.h"
#include "client/cpp/random_ids.h"
#include "client/cpp/reports.h"
#include "client/cpp/step_stream.h"
#include "client/cpp/tensors.h"

namespace reflexd::client {
namespace {

// A step takes at most three rounds, unless others are using its sessions.
constexpr int kMaxRounds = 16;

using Actions = absl::StatusOr<absl::Span<const float>>;

SessionOptions ForOneRobot(SessionOptions options) {
  options.partial = false;
  return options;
}

}  // namespace

class VectorSession::Impl {
 public:
  Impl(const Client& client, std::string model, std::vector<std::string> ids,
       const SessionOptions& options)
      : routing_key(ids.empty() ? "" : ids.front()),
        episodes(ids.size()),
        rows(ids.size()),
        client_(client),
        options_(options),
        reports_(rows.size()),
        stream_(client.transport_, queue_,
                {.routing_key = routing_key,
                 .rows = rows.size(),
                 .may_be_held = options.simulated}) {
    request_.set_model(std::move(model));
    request_.set_version(options.version);
    request_.set_explore(options.explore);
    request_.set_simulated(options.simulated);
    request_.set_noise_key(options.seed ? *options.seed : RandomKey());
    for (std::string& id : ids) request_.add_sessions(std::move(id));
    request_.mutable_joints()->Add(options.joints.begin(),
                                   options.joints.end());
    reply_.mutable_clamped()->Reserve(request_.sessions_size());
    // So that one reply tells what is wrong with every row. Rows that ran in a
    // step that then fails are taken back by their tokens.
    request_.set_partial(true);
  }

  void Send(absl::Span<const Input> inputs, std::optional<Deadline> deadline) {
    const Deadline now = Deadline::clock::now();
    GiveUp();
    WriteInputs(inputs, *request_.mutable_inputs(), *request_.mutable_frames());
    due_ = deadline ? std::clamp(*deadline, now, now + kLongestWait)
                    : now + std::clamp(options_.timeout, {}, kLongestWait);
    episodes.Begin();
    is_stepping_ = true;
    round_ = 1;
    if (stream_.has_leftovers()) TakeEvents();
    BeginRound(now);
    end_ = Advance(now);
  }

  std::optional<Actions> Poll() {
    if (!is_stepping_) {
      return absl::FailedPreconditionError(
          "no step is under way; call Send before Poll");
    }
    if (!end_) {
      TakeEvents();
      end_ = Advance(Deadline::clock::now());
    }
    if (!end_) return std::nullopt;
    return Finish();
  }

  Actions Wait() {
    while (!end_) {
      stream_.Wait();
      end_ = Advance(Deadline::clock::now());
    }
    return Finish();
  }

  bool uses_shared_memory() const { return stream_.uses_shared_memory(); }

  void AskForChunks(const std::string& output) {
    request_.set_chunk_output(output);
  }
  const reflex::v1::ChunkTerms* chunk_terms() const {
    return reply_.has_chunk() ? &reply_.chunk() : nullptr;
  }

  absl::Status Report(const Outcomes& outcomes) {
    if (is_stepping_) {
      return absl::FailedPreconditionError(
          "a step is under way; report before Send, or after Poll has its "
          "result");
    }
    absl::Status status = reports_.Add(
        outcomes, rows,
        outputs.empty() ? absl::Span<const float>() : outputs.front().values,
        request_);
    for (size_t row = 0; row < rows.size() && status.ok(); ++row) {
      if (EndsEpisode(outcomes, row)) episodes.Reset(row);
    }
    return status;
  }

  absl::Status Close() {
    GiveUp();
    stream_.Drop();
    queue_.Drain();
    episodes.Reset();
    reflex::v1::CloseSessionsRequest request;
    request.set_model(request_.model());
    *request.mutable_sessions() = request_.sessions();
    for (size_t row = 0; row < rows.size(); ++row)
      request.add_marks(episodes.mark(row));
    reports_.OnClose();
    *request.mutable_joints() = request_.joints();
    request.set_explore(options_.explore);
    *request.mutable_reports() = request_.reports();
    constexpr std::chrono::nanoseconds kLeastWait = std::chrono::seconds(5);
    const auto reply = client_.Unary<reflex::v1::CloseSessionsResponse>(
        request, {.timeout = std::max(options_.timeout, kLeastWait),
                  .resend = !request.reports().empty(),
                  .routing_key = routing_key});
    if (!reply.ok()) return reply.status();
    request_.clear_reports();
    return FromRefusal(reply->report_error());
  }

  const std::string routing_key;
  Episodes episodes;
  std::vector<RowInfo> rows;
  std::vector<Output> outputs;

 private:
  void GiveUp() {
    if (std::exchange(is_stepping_, false)) episodes.Abandon();
  }

  void TakeEvents() {
    if (!stream_.uses_shared_memory()) queue_.Drain();
  }

  void BeginRound(Deadline now) {
    episodes.WriteTo(request_);
    stream_.Begin(request_, due_, due_, now);
  }

  // Sends the step until `reply_` is final. A row that has already run goes
  // again unchanged, and gets its stored reply.
  std::optional<absl::Status> Advance(Deadline now) {
    while (true) {
      const std::optional<absl::Status> status = stream_.Advance(reply_, now);
      if (!status) return std::nullopt;
      if (absl::IsUnavailable(*status)) {
        episodes.OnNewStream();
      } else if (!status->ok()) {
        return status;
      } else if (std::optional<absl::Status> end = JudgeReply()) {
        return end;
      }
      now = Deadline::clock::now();
      BeginRound(now);
    }
  }

  // Returns nothing if the step needs another round.
  std::optional<absl::Status> JudgeReply() {
    const int size = request_.sessions_size();
    if (reply_.outputs().empty() || reply_.versions_size() != size ||
        reply_.revisions_size() != size || reply_.started_size() != size ||
        !episodes.IsAnsweredBy(reply_)) {
      stream_.Drop();
      return absl::InternalError(
          "the reply does not fit the step; check that the server is reflexd");
    }
    if (!request_.joints().empty() && !reply_.in_joint_order()) {
      return absl::UnimplementedError(
          "the server cannot reorder joints; upgrade it");
    }
    bool again = false;
    for (const reflex::v1::StepError& error : reply_.row_errors()) {
      if (round_ < kMaxRounds && episodes.OnRefusal(error)) {
        again = true;
      } else if (!options_.partial) {
        return FromRefusal(error);
      }
    }
    ++round_;
    return again ? std::nullopt : std::optional(absl::OkStatus());
  }

  Actions Finish() {
    // This thread may have been held up while the reply waited for it.
    if (end_->ok() && Deadline::clock::now() > due_) end_ = read_too_late_;
    if (!end_->ok()) {
      GiveUp();
      return *end_;
    }
    is_stepping_ = false;
    const bool is_first = outputs.empty();
    ReadOutputs(reply_.outputs(), outputs);
    for (int i = 0; i < request_.sessions_size(); ++i) {
      RowInfo& row = rows[i];
      if (!row.status.ok()) row.status = absl::OkStatus();
      row.step = request_.steps(i);
      row.version = reply_.versions(i);
      if (options_.explore && row.version != 0)
        request_.set_last_version(row.version);
      row.revision = reply_.revisions(i);
      row.started = reply_.started(i);
      row.clamped = i < reply_.clamped_size() ? reply_.clamped(i) : 0;
    }
    for (const reflex::v1::StepError& error : reply_.row_errors())
      rows[error.row()].status = FromRefusal(error);
    episodes.Commit(request_, reply_);
    reports_.OnStep(rows, request_);
    if (is_first && uses_shared_memory()) episodes.ReserveIn(request_);
    return absl::MakeConstSpan(outputs.front().values);
  }

  const Client client_;
  const SessionOptions options_;
  const absl::Status read_too_late_ = absl::DeadlineExceededError(
      "the step missed its deadline: its reply was read too late");
  Reports reports_;
  CallQueue queue_;
  StepStream stream_;
  reflex::v1::EvaluateStepRequest request_;
  reflex::v1::EvaluateStepResponse reply_;

  // Of the step that is under way.
  bool is_stepping_ = false;
  Deadline due_;
  int round_ = 0;
  std::optional<absl::Status> end_;
};

VectorSession::VectorSession(const Client& client, std::string model,
                             std::vector<std::string> ids,
                             const SessionOptions& options)
    : impl_(std::make_unique<Impl>(client, std::move(model), std::move(ids),
                                   options)) {}
VectorSession::VectorSession(VectorSession&&) noexcept = default;
VectorSession& VectorSession::operator=(VectorSession&&) noexcept = default;
VectorSession::~VectorSession() = default;

absl::StatusOr<absl::Span<const float>> VectorSession::Step(
    absl::Span<const float> observations, std::optional<Deadline> deadline) {
  Send(observations, deadline);
  return impl_->Wait();
}

absl::StatusOr<absl::Span<const float>> VectorSession::StepInputs(
    const std::vector<Input>& inputs, std::optional<Deadline> deadline) {
  SendInputs(inputs, deadline);
  return impl_->Wait();
}

void VectorSession::Send(absl::Span<const float> observations,
                         std::optional<Deadline> deadline) {
  impl_->Send({Input{.values = observations}}, deadline);
}

void VectorSession::SendInputs(const std::vector<Input>& inputs,
                               std::optional<Deadline> deadline) {
  impl_->Send(inputs, deadline);
}

std::optional<absl::StatusOr<absl::Span<const float>>> VectorSession::Poll() {
  return impl_->Poll();
}

absl::Status VectorSession::Report(const Outcomes& outcomes) {
  return impl_->Report(outcomes);
}

void VectorSession::Reset() { impl_->episodes.Reset(); }

void VectorSession::Reset(size_t row) { impl_->episodes.Reset(row); }

absl::Status VectorSession::Close() { return impl_->Close(); }

size_t VectorSession::size() const { return impl_->rows.size(); }

const std::vector<Output>& VectorSession::outputs() const {
  return impl_->outputs;
}

const RowInfo& VectorSession::info(size_t row) const {
  return impl_->rows.at(row);
}

bool VectorSession::uses_shared_memory() const {
  return impl_->uses_shared_memory();
}

const std::string& VectorSession::routing_key() const {
  return impl_->routing_key;
}

void VectorSession::AskForChunks(const std::string& output) {
  impl_->AskForChunks(output);
}

const reflex::v1::ChunkTerms* VectorSession::chunk_terms() const {
  return impl_->chunk_terms();
}

Session::Session(const Client& client, std::string model, std::string id,
                 const SessionOptions& options)
    : rows_(client, std::move(model), {std::move(id)}, ForOneRobot(options)) {}

absl::Status Session::Report(const Outcome& outcome) {
  const uint8_t terminated = outcome.terminated ? 1 : 0;
  const uint8_t truncated = outcome.truncated ? 1 : 0;
  return rows_.Report({{&outcome.reward, 1},
                       {&terminated, 1},
                       {&truncated, 1},
                       outcome.final_observation,
                       outcome.executed});
}

}  // namespace reflexd::client
