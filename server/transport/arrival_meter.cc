#include "server/transport/arrival_meter.h"

#include <linux/tcp.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include <algorithm>

namespace reflexd {

void ArrivalMeter::Measure(int descriptor, Duration since_last) {
  // For pings, and for the requests of cancelled calls, which are not
  // delivered.
  constexpr double kForgivenBytesPerSecond = 16 * 1024;
  // This comes first, so that all that it counts has also been received.
  const int64_t delivered = delivered_.exchange(0);
  tcp_info info{};
  socklen_t size = sizeof(info);
  if (getsockopt(descriptor, IPPROTO_TCP, TCP_INFO, &info, &size) != 0) return;
  const auto received = static_cast<int64_t>(info.tcpi_bytes_received);
  const auto forgiven =
      static_cast<int64_t>(kForgivenBytesPerSecond * Seconds(since_last));
  bytes_ = std::max<int64_t>(
      bytes_ + (received - received_) - delivered - forgiven, 0);
  received_ = received;
}

}  // namespace reflexd
