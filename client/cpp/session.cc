#include "reflexd/session.h"

#include <algorithm>

#include "client/cpp/episode.h"
#include "client/cpp/step_stream.h"
#include "client/cpp/tensors.h"

namespace reflexd::client {
namespace {

// A step takes at most three rounds, unless others are using its sessions.
constexpr int kMaxRounds = 16;

absl::Status RowStatus(const reflex::v1::StepError& error) {
  return {static_cast<absl::StatusCode>(error.code()), error.message()};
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
        stream_(client.transport_, routing_key) {
    request_.set_model(std::move(model));
    request_.set_version(options.version);
    for (std::string& id : ids) request_.add_sessions(std::move(id));
    request_.set_return_states(true);
    // So that one reply tells what is wrong with every row. Rows that ran in a
    // step that then fails are taken back by their tokens.
    request_.set_partial(true);
  }

  absl::StatusOr<absl::Span<const float>> Step(
      absl::Span<const Input> inputs, std::optional<Deadline> deadline) {
    WriteInputs(inputs, *request_.mutable_inputs());
    const Deadline due =
        deadline ? std::clamp(*deadline, After({}), After(kLongestWait))
                 : After(options_.timeout);
    absl::Status status = Run(due);
    // This thread may have been held up while the reply waited for it.
    if (status.ok() && Deadline::clock::now() > due) {
      status = absl::DeadlineExceededError(
          "the step missed its deadline: its reply was read too late");
    }
    if (!status.ok()) {
      for (Episode& episode : episodes) episode.Abandon();
      return status;
    }
    Commit();
    return absl::MakeConstSpan(outputs.front().values);
  }

  absl::Status Close() {
    stream_.Drop();
    for (Episode& episode : episodes) episode.Reset();
    reflex::v1::CloseSessionsRequest request;
    request.set_model(request_.model());
    *request.mutable_sessions() = request_.sessions();
    constexpr std::chrono::nanoseconds kLeastWait = std::chrono::seconds(5);
    return client_
        .Unary<reflex::v1::CloseSessionsResponse>(
            request, {.timeout = std::max(options_.timeout, kLeastWait),
                      .routing_key = routing_key})
        .status();
  }

  const std::string routing_key;
  std::vector<Episode> episodes;
  std::vector<RowInfo> rows;
  std::vector<Output> outputs;

 private:
  // Sends the step until `reply_` is final. A row that has already run goes
  // again unchanged, and gets its stored reply.
  absl::Status Run(Deadline deadline) {
    for (int round = 1;;) {
      request_.clear_steps();
      request_.clear_resets();
      request_.clear_marks();
      request_.clear_states();
      for (const Episode& episode : episodes) episode.AddTo(request_);
      absl::Status status = stream_.Exchange(request_, reply_, deadline);
      if (absl::IsUnavailable(status)) {
        for (Episode& episode : episodes) episode.OnNewStream();
        continue;
      }
      if (!status.ok()) return status;
      if (!ReplyFits()) {
        stream_.Drop();
        return absl::InternalError(
            "the reply does not fit the step; check that the server is "
            "reflexd");
      }
      bool again = false;
      for (const reflex::v1::StepError& error : reply_.row_errors()) {
        if (round < kMaxRounds && episodes[error.row()].OnRefusal(error)) {
          again = true;
        } else if (!options_.partial) {
          return RowStatus(error);
        }
      }
      if (!again) return absl::OkStatus();
      ++round;
    }
  }

  bool ReplyFits() const {
    const int size = request_.sessions_size();
    if (reply_.outputs().empty() || reply_.steps_size() != size ||
        reply_.versions_size() != size || reply_.revisions_size() != size ||
        reply_.started_size() != size || reply_.states_size() != size) {
      return false;
    }
    auto error = reply_.row_errors().begin();
    for (int row = 0; row < size; ++row) {
      if (error != reply_.row_errors().end() &&
          error->row() == static_cast<uint32_t>(row)) {
        if (RowStatus(*error++).ok()) return false;
      } else if (reply_.steps(row) != request_.steps(row) ||
                 reply_.states(row).empty()) {
        return false;
      }
    }
    return error == reply_.row_errors().end();
  }

  void Commit() {
    ReadOutputs(reply_.outputs(), outputs);
    const int size = request_.sessions_size();
    for (int row = 0; row < size; ++row) {
      rows[row] = {.step = request_.steps(row),
                   .version = reply_.versions(row),
                   .revision = reply_.revisions(row),
                   .started = reply_.started(row)};
    }
    for (const reflex::v1::StepError& error : reply_.row_errors()) {
      rows[error.row()].status = RowStatus(error);
    }
    for (int row = 0; row < size; ++row) {
      const uint32_t mark = row < reply_.marks_size() ? reply_.marks(row) : 0;
      rows[row].status.ok()
          ? episodes[row].Commit(*reply_.mutable_states(row), mark)
          : episodes[row].Abandon();
    }
  }

  const Client client_;
  const SessionOptions options_;
  StepStream stream_;
  reflex::v1::EvaluateStepRequest request_;
  reflex::v1::EvaluateStepResponse reply_;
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
  return impl_->Step({Input{.values = observations}}, deadline);
}

absl::StatusOr<absl::Span<const float>> VectorSession::StepInputs(
    const std::vector<Input>& inputs, std::optional<Deadline> deadline) {
  return impl_->Step(inputs, deadline);
}

void VectorSession::Reset() {
  for (Episode& episode : impl_->episodes) episode.Reset();
}

void VectorSession::Reset(size_t row) { impl_->episodes.at(row).Reset(); }

absl::Status VectorSession::Close() { return impl_->Close(); }

size_t VectorSession::size() const { return impl_->rows.size(); }

const std::vector<Output>& VectorSession::outputs() const {
  return impl_->outputs;
}

const RowInfo& VectorSession::info(size_t row) const {
  return impl_->rows.at(row);
}

const std::string& VectorSession::routing_key() const {
  return impl_->routing_key;
}

Session::Session(const Client& client, std::string model, std::string id,
                 const SessionOptions& options)
    : rows_(client, std::move(model), {std::move(id)},
            {.timeout = options.timeout, .version = options.version}) {}

}  // namespace reflexd::client
