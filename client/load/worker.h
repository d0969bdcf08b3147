#pragma once

#include <grpcpp/completion_queue.h>

#include <condition_variable>
#include <memory>
#include <mutex>
#include <vector>

#include "client/cpp/transport.h"
#include "client/load/load.h"
#include "client/load/schedule.h"
#include "reflex/v1/inference.grpc.pb.h"

namespace reflexd {

// Drives some of a run's streams from one completion queue.
//
// gRPC rounds its timers up to a millisecond, which is longer than a step. So
// at a fixed rate a second thread sleeps until each tick and sends it.
class LoadWorker {
 public:
  explicit LoadWorker(const LoadOptions& options);
  ~LoadWorker();

  // `index` is the stream's place in the whole run; add them in order.
  void AddStream(int index, const client::Link& link,
                 reflex::v1::Inference::Stub& stub,
                 reflex::v1::EvaluateStepRequest request);

  // Returns when every stream has ended. Call it once.
  void Run(const LoadSchedule& schedule);

  // Adds the counts of a finished run.
  void AddTo(LoadReport& report) const;

 private:
  using Time = LoadSchedule::Time;
  struct Stream;
  struct Tag;

  void Pace();
  void HandleEvents();

  // These need `mutex_`.
  void Send(Stream& stream, Time due);
  void OnEvent(const Tag& tag, bool ok);
  void OnReply(Stream& stream, Time now);
  void Continue(Stream& stream, Time now);
  void End(Stream& stream);
  void CountEnded();
  void CancelAll();
  void RecordWait(const Stream& stream, Time now);
  void RecordError(int code, const std::string& message);

  const LoadOptions& options_;
  LoadSchedule schedule_;
  grpc::CompletionQueue queue_;

  std::mutex mutex_;  // Guards the streams' contents and all that follows.
  std::condition_variable all_ended_;
  std::vector<std::unique_ptr<Stream>> streams_;
  int live_streams_ = 0;
  bool sending_ = true;
  int64_t on_time_ = 0;
  LoadReport tally_;
};

}  // namespace reflexd
