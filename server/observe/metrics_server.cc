#include "server/observe/metrics_server.h"

#include <poll.h>
#include <pthread.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <list>
#include <optional>
#include <thread>
#include <utility>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "core/base/mutex.h"
#include "server/observe/scrape.h"

namespace reflexd {
namespace {

constexpr size_t kMaxExchanges = 64;
constexpr size_t kMaxHeadBytes = size_t{16} * 1024;

std::string HttpReply(absl::string_view status, absl::string_view body) {
  return absl::StrFormat(
      "HTTP/1.1 %s\r\n"
      "Content-Type: text/plain; version=0.0.4; charset=utf-8\r\n"
      "Content-Length: %d\r\n"
      "Connection: close\r\n\r\n%s",
      status, body.size(), body);
}

// One request and its reply. It owns the socket.
class HttpExchange {
 public:
  explicit HttpExchange(int socket) : socket_(socket) {}
  ~HttpExchange() { close(socket_); }
  HttpExchange(const HttpExchange&) = delete;

  bool is_replying() const { return !reply_.empty(); }
  pollfd awaited() const {
    return {socket_, static_cast<int16_t>(is_replying() ? POLLOUT : POLLIN), 0};
  }

  // Does what needs no waiting. Returns whether there is more to do.
  bool Advance(const std::function<absl::string_view()>& metrics) {
    if (!is_replying()) {
      std::array<char, kMaxHeadBytes> buffer;
      const ssize_t count = recv(socket_, buffer.data(), buffer.size(), 0);
      if (count <= 0) return count < 0 && errno == EAGAIN;
      head_.append(buffer.data(), count);
      if (!absl::StrContains(head_, "\n\r\n") &&
          !absl::StrContains(head_, "\n\n")) {
        return head_.size() < kMaxHeadBytes;
      }
      reply_ = AsksForMetrics()
                   ? HttpReply("200 OK", metrics())
                   : HttpReply("404 Not Found", "Ask for GET /metrics.\n");
    }
    const ssize_t count = send(socket_, reply_.data() + sent_,
                               reply_.size() - sent_, MSG_NOSIGNAL);
    if (count < 0) return errno == EAGAIN;
    sent_ += count;
    return sent_ < reply_.size();
  }

 private:
  bool AsksForMetrics() const {
    return absl::StartsWith(head_, "GET /metrics ") ||
           absl::StartsWith(head_, "GET /metrics?") ||
           absl::StartsWith(head_, "GET /metrics/");
  }

  const int socket_;
  std::string head_;
  std::string reply_;
  size_t sent_ = 0;
};

class PollingServer final : public MetricsServer {
 public:
  PollingServer(int wake, std::function<void(MetricSink&)> collect)
      : wake_(wake), collect_(std::move(collect)), thread_([this] { Run(); }) {}

  ~PollingServer() override {
    stopping_ = true;
    eventfd_write(wake_, 1);
    thread_.join();
    close(wake_);
  }

  void Serve(int connection) override {
    const MutexLock lock(mutex_);
    arrived_.emplace_back(connection);
    eventfd_write(wake_, 1);
  }

 private:
  void Run() {
    pthread_setname_np(pthread_self(), "reflexd-metrics");
    std::list<HttpExchange> exchanges;  // Oldest first.
    while (!stopping_) {
      std::vector<pollfd> awaited = {{wake_, POLLIN, 0}};
      for (const HttpExchange& each : exchanges)
        awaited.push_back(each.awaited());
      poll(awaited.data(), awaited.size(), -1);
      eventfd_t unused = 0;
      eventfd_read(wake_, &unused);
      {
        const MutexLock lock(mutex_);
        exchanges.splice(exchanges.end(), arrived_);
      }
      Advance(exchanges);
    }
  }

  void Advance(std::list<HttpExchange>& exchanges) const {
    std::optional<std::string> text;  // Requests that come together share it.
    const std::function<absl::string_view()> metrics = [&] {
      if (!text) text = ScrapeText(collect_);
      return absl::string_view(*text);
    };
    size_t kept = 0;
    for (auto next = exchanges.begin(); next != exchanges.end();) {
      if (!next->Advance(metrics)) {
        next = exchanges.erase(next);
        continue;
      }
      ++next;
      if (++kept <= kMaxExchanges) continue;
      // The oldest that has not finished asking gives way, or else the oldest.
      const auto asking = std::find_if(
          exchanges.begin(), next,
          [](const HttpExchange& each) { return !each.is_replying(); });
      exchanges.erase(asking == next ? exchanges.begin() : asking);
    }
  }

  const int wake_;
  const std::function<void(MetricSink&)> collect_;
  Mutex mutex_;
  std::list<HttpExchange> arrived_ ABSL_GUARDED_BY(mutex_);
  std::atomic<bool> stopping_ = false;
  std::thread thread_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<MetricsServer>> MetricsServer::Start(
    std::function<void(MetricSink&)> collect) {
  const int wake = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
  if (wake < 0) return absl::ErrnoToStatus(errno, "cannot serve metrics");
  return std::make_unique<PollingServer>(wake, std::move(collect));
}

}  // namespace reflexd
