#pragma once

#include <condition_variable>
#include <memory>
#include <mutex>
#include <vector>

#include "client/cpp/call_queue.h"
#include "client/cpp/transport.h"
#include "client/load/load.h"
#include "client/load/schedule.h"
#include "reflex/v1/inference.pb.h"

namespace reflexd {

// Drives some of a run's streams, with the parts that a Session is made of. So
// they send marks, log their steps, resend and use shared memory as it does.
// But they take any reply for an answer, so that other servers can be measured.
class LoadWorker {
 public:
  explicit LoadWorker(const LoadOptions& options);
  ~LoadWorker();

  // `index` is the stream's place in the whole run; add them in order.
  void AddStream(int index, std::shared_ptr<client::Transport> transport,
                 reflex::v1::EvaluateStepRequest request);

  // Returns when every stream has ended. Call it once.
  void Run(const LoadSchedule& schedule);

  // Adds the counts of a finished run.
  void AddTo(LoadReport& report) const;

 private:
  using Time = LoadSchedule::Time;
  struct Stream;

  void PollStreams();
  void HandleEvents(bool has_pacer);
  // gRPC rounds its timers up to a millisecond, which is longer than a step. So
  // at a fixed rate a second thread sleeps until each tick and sends it.
  void Pace();

  // These need `mutex_`.
  // Does what the clock asks for, and returns when it will next ask.
  Time Tend(Time now);
  Time next_tick() const;
  void Sweep(Time now);
  void Send(Stream& stream, Time due, Time now);
  void Start(Stream& stream, Time due, Time now);
  void Begin(Stream& stream, Time now);
  // Returns whether a message was answered or given up.
  bool Advance(Stream& stream, Time now);
  void OnEnd(Stream& stream, const absl::Status& status, Time now);
  void End(Stream& stream);
  void SweepAt(Time time);
  void RecordWait(const Stream& stream, Time now);

  const LoadOptions& options_;
  LoadSchedule schedule_;
  client::CallQueue queue_;

  std::mutex mutex_;  // Guards the streams' contents and all that follows.
  std::condition_variable pacer_;
  std::vector<std::unique_ptr<Stream>> streams_;
  int live_streams_ = 0;
  int64_t ticks_done_ = 0;  // Of all streams, in their order.
  Time sweep_at_ = Time::max();
  int64_t on_time_ = 0;
  LoadReport tally_;
};

}  // namespace reflexd
