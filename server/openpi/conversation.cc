#include "server/openpi/conversation.h"

#include <utility>
#include <vector>

#include "absl/strings/strip.h"
#include "core/base/entropy.h"
#include "core/base/status.h"
#include "core/base/text.h"
#include "server/openpi/observation.h"
#include "server/openpi/replies.h"

namespace reflexd::openpi {
namespace {

absl::StatusOr<std::string> ModelAt(const Dispatcher& dispatcher,
                                    absl::string_view path) {
  absl::ConsumePrefix(&path, "/");
  absl::ConsumeSuffix(&path, "/");
  if (!path.empty()) return std::string(path);
  const auto served = dispatcher.List();
  if (served.size() == 1) return served[0]->model().name();
  if (served.empty())
    return absl::NotFoundError("this server has no model; upload one");
  return Invalid(
      "this server has %d models; name one in the address, as in "
      "ws://HOST:PORT/%s",
      served.size(), served[0]->model().name());
}

Fingerprint SessionIdIn(const Observation& observation) {
  const absl::string_view id = observation.Text("session_id");
  return Fingerprint::Of(id.data(), id.size());
}

}  // namespace

struct Conversation::Buffers {
  Observation observation;
  StepJob job;
};

Conversation::Conversation(Dispatcher& dispatcher, Caller caller,
                           absl::string_view path, uint64_t channel)
    : endpoint_(dispatcher),
      caller_(std::move(caller)),
      model_(ModelAt(dispatcher, path)),
      channel_(channel),
      session_(absl::StrFormat("openpi-%016x", FreshBits())),
      noise_key_(FreshBits()) {}

Conversation::~Conversation() = default;

std::string Conversation::Greeting() {
  const auto pack = [this]() -> absl::StatusOr<std::string> {
    RETURN_IF_ERROR(model_.status());
    ASSIGN_OR_RETURN(const auto snapshot, endpoint_.Find(caller_, *model_));
    return Within("model " + Quote(*model_), PackMetadata(*snapshot));
  };
  absl::StatusOr<std::string> metadata = pack();
  if (metadata.ok()) return *std::move(metadata);
  model_ = metadata.status();
  return PackErrorMetadata(metadata.status());
}

void Conversation::Answer(absl::string_view message, Receiver& receiver,
                          Answered then) {
  began_ = Clock().Now();
  then_ = std::move(then);
  if (buffers_ == nullptr) buffers_ = std::make_unique<Buffers>();
  if (absl::Status status = Handle(message, receiver); !status.ok())
    Finish(std::move(status));
}

absl::Status Conversation::Handle(absl::string_view message,
                                  Receiver& receiver) {
  RETURN_IF_ERROR(model_.status());
  RETURN_IF_ERROR(buffers_->observation.Parse(message));
  const absl::string_view endpoint = buffers_->observation.Text("endpoint");
  if (endpoint.empty() || endpoint == "infer") return Infer(receiver);
  if (endpoint != "reset") {
    return Invalid("there is no endpoint %s; send 'infer' or 'reset'",
                   Quote(endpoint));
  }
  if (!NamesOtherSession()) {
    starts_episode_ = true;
    recurrent_version_.reset();
    state_owner_.reset();
  }
  Finish(Reply{"reset successful", /*is_text=*/true});
  return absl::OkStatus();
}

bool Conversation::NamesOtherSession() const {
  const Observation& observation = buffers_->observation;
  return state_owner_ && !observation.Text("session_id").empty() &&
         *state_owner_ != SessionIdIn(observation);
}

absl::Status Conversation::Infer(Receiver& receiver) {
  if (NamesOtherSession()) {
    return absl::FailedPreconditionError(
        "this connection holds the state of another session_id; reset that "
        "one first, or give each its own connection");
  }
  ASSIGN_OR_RETURN(snapshot_, endpoint_.Find(caller_, *model_));
  RETURN_IF_ERROR(Within("model " + Quote(*model_), ReadInputs(*snapshot_)));
  StepJob& job = buffers_->job;
  StepRequest& request = job.request;
  request.sessions.assign(1, session_);
  request.resets = absl::MakeConstSpan(&starts_episode_, 1);
  // With it, a replica need not ask the others whether the robot has moved.
  request.marks = absl::MakeConstSpan(&mark_, 1);
  request.channel = channel_;
  request.noise_key = noise_key_;
  request.order_stands_for_numbers = true;
  job.done = [this] { Finish(ReplyToStep()); };
  has_submitted_ = true;
  endpoint_.Step(caller_, *model_, job, receiver);
  return absl::OkStatus();
}

absl::Status Conversation::ReadInputs(const ModelSnapshot& snapshot) {
  // An episode with state stays on its version, whose ports may be others.
  read_for_ = recurrent_version_.lock();
  if (read_for_ == nullptr || snapshot.vacated.contains(read_for_->number()))
    read_for_ = snapshot.active;
  RETURN_IF_ERROR(ActionLayout::Of(snapshot, *read_for_).status());
  return buffers_->observation.ReadInputs(*read_for_,
                                          buffers_->job.request.inputs);
}

absl::StatusOr<Reply> Conversation::ReplyToStep() {
  const StepResult& result = buffers_->job.result;
  if (result.refusal.row && absl::IsNotFound(result.refusal.status)) {
    return absl::NotFoundError(
        "this connection's state is gone: it was idle for longer than "
        "--session-ttl, or an operator closed it; connect again to start a new "
        "episode");
  }
  RETURN_IF_ERROR(result.refusal.status);
  const VersionPtr& version = result.versions.front();
  starts_episode_ = false;
  mark_ = result.rows[0].mark;
  recurrent_version_ = version->recurrent() ? version : nullptr;
  if ((version->recurrent() || snapshot_->bounds_change()) &&
      !buffers_->observation.Text("session_id").empty()) {
    state_owner_ = SessionIdIn(buffers_->observation);
  }
  ASSIGN_OR_RETURN(const ActionLayout layout,
                   ActionLayout::Of(*snapshot_, *version));
  return Reply{PackActions(result, layout, Clock().Now() - began_)};
}

void Conversation::Finish(absl::StatusOr<Reply> reply) {
  // An idle connection keeps no weights alive.
  buffers_->job.result.versions.clear();
  read_for_ = nullptr;
  snapshot_ = nullptr;
  std::exchange(then_, nullptr)(std::move(reply));
}

void Conversation::FreeBuffers() { buffers_ = nullptr; }

void Conversation::Close(std::function<void()> then) {
  if (!has_submitted_) return then();
  endpoint_.Close(
      caller_, {*model_, {session_}, {}, absl::MakeConstSpan(&mark_, 1)},
      [then = std::move(then)](const absl::StatusOr<Stepper::Closed>&) {
        then();
      });
}

}  // namespace reflexd::openpi
