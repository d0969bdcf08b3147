#pragma once

// Handlers for methods that may wait, and so cannot run on the thread that
// carries robots' steps.

#include <functional>
#include <memory>
#include <optional>
#include <utility>

#include "server/services/services.h"
#include "server/transport/call.h"

namespace reflexd {

// Runs `task` on the queue, in the caller's name. A flood of calls is refused,
// not stored. Calls with the same `key`, such as a model's name, take turns.
inline void PostCall(WorkQueue& queue, RpcCall& call,
                     std::function<void()> task, const std::string& key = "") {
  constexpr int64_t kBytesPerCall = 16 * 1024;
  auto share = std::make_shared<MemoryBudget::Share>(queue.room());
  if (!share->Grow(kBytesPerCall + static_cast<int64_t>(call.exchange_bytes()))
           .ok()) {
    return call.Finish(absl::ResourceExhaustedError(
        "too many such calls are waiting; send fewer at once"));
  }
  Author author = call.author();
  author.is_person = true;
  queue.Post(key, [share = std::move(share), task = std::move(task),
                   author = std::move(author)] {
    const ActingAs acting(author);
    task();
  });
}

// Streams what a Source, such as Download, produces, as fast as it is read.
template <typename Source, typename Request, typename Response>
class SourceHandler final : public Handler {
 public:
  // `needs` are the arguments of the Source's constructor.
  template <typename... Needs>
  explicit SourceHandler(WorkQueue& queue, Needs&... needs)
      : queue_(queue), source_(std::in_place, needs...) {}

  Message& request() override { return request_; }
  void OnRequest(RpcCall& call) override { OnSent(call); }

  void OnSent(RpcCall& call) override {
    PostCall(queue_, call, [this, &call] {
      response_.Clear();
      const absl::StatusOr<bool> more = source_->Next(request_, response_);
      if (more.value_or(false)) return call.Reply(response_);
      source_.reset();
      call.Finish(more.status());
    });
  }

 private:
  WorkQueue& queue_;
  std::optional<Source> source_;
  Request request_;
  Response response_;
};

}  // namespace reflexd
