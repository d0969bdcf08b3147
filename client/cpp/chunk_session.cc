#include "reflexd/chunk_session.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <future>
#include <thread>
#include <utility>

#include "client/cpp/call_queue.h"
#include "client/cpp/chunk_schedule.h"
#include "client/cpp/input_history.h"
#include "reflexd/session.h"

namespace reflexd::client {
namespace {

// The background polls, so that a reset need not wait for a reply.
constexpr std::chrono::microseconds kBetweenPolls(500);
constexpr double kHighestRate = 1e6;

double SecondsAt(Deadline time) {
  return std::chrono::duration<double>(time.time_since_epoch()).count();
}

}  // namespace

struct ChunkReply {
  absl::StatusOr<Chunk> chunk;
  Deadline arrived = Deadline::clock::now();
};

// While `pending_` is valid, `session_` belongs to its thread.
class ChunkSession::Impl {
 public:
  Impl(const Client& client, std::string model, std::string id,
       std::optional<double> rate, const ChunkOptions& options)
      : schedule(rate, options.blend, 0),
        client_(client),
        model_(std::move(model)),
        rate_(rate),
        options_(options),
        session_(client, model_, {std::move(id)},
                 {.timeout = options.timeout,
                  .version = options.version,
                  .joints = options.joints,
                  .seed = options.seed}) {
    session_.AskForChunks(options.output);
  }
  ~Impl() { StopAsking(); }

  absl::StatusOr<absl::Span<const float>> Step(
      const std::vector<Input>& inputs) {
    const Deadline deadline = After(options_.timeout);
    if (!schedule.started()) {
      if (absl::Status status = StartEpisode(deadline); !status.ok())
        return status;
    }
    const Deadline now = Deadline::clock::now();
    if (pending_.valid() &&
        pending_.wait_for(std::chrono::seconds(0)) == std::future_status::ready)
      Take(pending_.get());
    const absl::StatusOr<int64_t> ticks = schedule.Advance(SecondsAt(now));
    if (!ticks.ok()) return ticks.status();
    history_.Add(inputs, *ticks);
    if (schedule.WantsChunk()) {
      absl::StatusOr<KeptInputs> joined = history_.Join();
      if (!joined.ok()) {
        NoteBadInput();
        return joined.status();
      }
      Ask(*std::move(joined), now, deadline);
    }
    return schedule.Action();
  }

  void Reset() {
    stopping_ = true;
    schedule = ChunkSchedule(rate_, options_.blend, 0);
  }

  absl::Status Close() {
    Reset();
    StopAsking();
    return session_.Close();
  }

  ChunkSchedule schedule;

 private:
  absl::Status StartEpisode(Deadline deadline) {
    if (rate_ && !(*rate_ > 0 && *rate_ <= kHighestRate)) {
      return absl::InvalidArgumentError(
          "the rate must be a number of ticks a second, above 0 and up to 1e6");
    }
    StopAsking();
    if (!history_ticks_) {
      reflex::v1::DescribePortsRequest request;
      request.set_model(model_);
      request.set_version(options_.version);
      const auto ports = client_.Unary<reflex::v1::DescribePortsResponse>(
          request, {.timeout = deadline - Deadline::clock::now(),
                    .routing_key = session_.routing_key()});
      if (!ports.ok()) return ports.status();
      history_ticks_ = ports->observation_history();
    }
    session_.Reset();
    history_ = InputHistory(*history_ticks_);
    schedule = ChunkSchedule(rate_, options_.blend, *history_ticks_);
    return absl::OkStatus();
  }

  void Ask(KeptInputs inputs, Deadline now, Deadline deadline) {
    schedule.Ask(SecondsAt(now));
    if (schedule.waits())
      return Take(Read(session_.StepInputs(Borrow(inputs), deadline).status()));
    const std::chrono::duration<double> patience(schedule.patience());
    if (patience < deadline - now)
      deadline = now + std::chrono::ceil<Deadline::duration>(patience);
    pending_ = std::async(std::launch::async,
                          [this, inputs = std::move(inputs), deadline] {
                            return Read(StepUnlessStopped(inputs, deadline));
                          });
  }

  absl::Status StepUnlessStopped(const KeptInputs& inputs, Deadline deadline) {
    session_.SendInputs(Borrow(inputs), deadline);
    while (!stopping_) {
      if (const auto end = session_.Poll()) return end->status();
      std::this_thread::sleep_for(kBetweenPolls);
    }
    return absl::CancelledError();
  }

  void StopAsking() {
    stopping_ = true;
    if (pending_.valid()) pending_.get();
    stopping_ = false;
  }

  ChunkReply Read(const absl::Status& end) const {
    if (!end.ok()) return {end};
    const reflex::v1::ChunkTerms* terms = session_.chunk_terms();
    if (terms == nullptr) {
      return {absl::UnimplementedError(
          "the server cannot serve chunks; upgrade it")};
    }
    const absl::Status misfit = absl::InternalError(
        "the chunk does not fit its terms; check that the server is reflexd");
    if (terms->output() >= session_.outputs().size()) return {misfit};
    const Output& output = session_.outputs()[terms->output()];
    const int64_t played = terms->actions();
    if (output.shape.size() < 2 || played < 1 || played > output.shape[1])
      return {misfit};
    const int64_t size = std::ssize(output.values) / output.shape[1];
    const auto fits = [size](int given) { return given == 0 || given == size; };
    if (size == 0 || !fits(terms->max_action_change_size()) ||
        !fits(terms->action_min_size()) ||
        terms->action_min_size() != terms->action_max_size())
      return {misfit};
    const auto first = output.values.begin();
    return {Chunk{{first, first + played * size},
                  size,
                  session_.info(0).version,
                  *terms}};
  }

  void Take(ChunkReply reply) {
    if (reply.chunk.ok())
      return schedule.Accept(*std::move(reply.chunk), SecondsAt(reply.arrived));
    const absl::Status& error = reply.chunk.status();
    // The model's ports may have changed.
    if (absl::IsInvalidArgument(error)) history_ticks_.reset();
    if (absl::IsInvalidArgument(error) || absl::IsOutOfRange(error))
      NoteBadInput();
    schedule.Fail(error);
  }

  // A simulator's tick stands still, so a bad one would never leave the
  // history.
  void NoteBadInput() {
    if (!rate_) history_.Forget();
  }

  const Client client_;
  const std::string model_;
  const std::optional<double> rate_;
  const ChunkOptions options_;
  VectorSession session_;
  std::optional<int64_t> history_ticks_;  // Once the server has been asked.
  InputHistory history_{0};
  std::atomic<bool> stopping_ = false;
  std::future<ChunkReply> pending_;
};

ChunkSession::ChunkSession(const Client& client, std::string model,
                           std::string id, std::optional<double> rate,
                           const ChunkOptions& options)
    : impl_(std::make_unique<Impl>(client, std::move(model), std::move(id),
                                   rate, options)) {}
ChunkSession::ChunkSession(ChunkSession&&) noexcept = default;
ChunkSession& ChunkSession::operator=(ChunkSession&&) noexcept = default;
ChunkSession::~ChunkSession() = default;

absl::StatusOr<absl::Span<const float>> ChunkSession::Step(
    absl::Span<const float> observation) {
  return impl_->Step({Input{.values = observation}});
}

absl::StatusOr<absl::Span<const float>> ChunkSession::StepInputs(
    const std::vector<Input>& inputs) {
  return impl_->Step(inputs);
}

void ChunkSession::Reset() { impl_->Reset(); }

absl::Status ChunkSession::Close() { return impl_->Close(); }

ChunkInfo ChunkSession::info() const {
  const ChunkSchedule& schedule = impl_->schedule;
  return {.tick = schedule.tick(),
          .actions_left = schedule.actions_left(),
          .delay = std::chrono::duration<double>(schedule.delay()),
          .version = schedule.version(),
          .clamped = schedule.clamped()};
}

}  // namespace reflexd::client
