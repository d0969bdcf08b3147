#include "server/transport/shared_door.h"

#include <pthread.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/timerfd.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <utility>

#include "absl/types/span.h"

namespace reflexd {
namespace {

// How long a sleeping call's request may wait while others are polled.
constexpr std::chrono::microseconds kBetweenSystemCalls(20);
// Waking ahead of robots may take this share of a core, and no more.
constexpr int kOneInForWakingAhead = 4;

thread_local const SharedDoor* current_door = nullptr;

}  // namespace

absl::StatusOr<std::unique_ptr<SharedDoor>> SharedDoor::Start(
    const SharedCallContext& context, Duration spin) {
  const Descriptors made{epoll_create1(EPOLL_CLOEXEC),
                         eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK),
                         timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC)};
  // These two report each new event once, so they need not be read.
  epoll_event once{.events = EPOLLIN | EPOLLET, .data = {.ptr = nullptr}};
  if (epoll_ctl(made.epoll, EPOLL_CTL_ADD, made.wake, &once) == 0 &&
      epoll_ctl(made.epoll, EPOLL_CTL_ADD, made.timer, &once) == 0)
    return std::unique_ptr<SharedDoor>(new SharedDoor(context, spin, made));
  const int error = errno;
  for (const int descriptor : {made.epoll, made.wake, made.timer})
    close(descriptor);
  return absl::ErrnoToStatus(error, "cannot wait for shared memory");
}

SharedDoor::SharedDoor(const SharedCallContext& context, Duration spin,
                       Descriptors descriptors)
    : context_(context),
      spin_(spin),
      descriptors_(descriptors),
      thread_([this] { Run(); }) {}

void SharedDoor::Refuse() {
  Post([this] {
    stopping_ = true;
    for (const auto& [call, watched] : calls_) {
      if (watched->state == Watched::kBusy) continue;
      watched->call.End();
      Poll(*watched, TimePoint::min());
    }
  });
}

SharedDoor::~SharedDoor() {
  Refuse();
  thread_.join();
  const MutexLock lock(mutex_);  // The last call's thread may still hold it.
  close(descriptors_.epoll);
  close(descriptors_.wake);
  close(descriptors_.timer);
}

bool SharedDoor::IsAskedFor(int socket) {
  char byte = 0;
  return recv(socket, &byte, 1, MSG_PEEK | MSG_DONTWAIT) == 1 &&
         byte == shared_memory::kFirstByte;
}

void SharedDoor::Serve(int socket) {
  Post([this, socket] {
    auto watched = std::make_unique<Watched>(*this, socket);
    epoll_event event{.events = EPOLLIN, .data = {.ptr = watched.get()}};
    if (!stopping_ &&
        epoll_ctl(descriptors_.epoll, EPOLL_CTL_ADD, socket, &event) == 0)
      calls_[&watched->call].swap(watched);
  });
}

bool SharedDoor::IsCurrentThread() const { return current_door == this; }

void SharedDoor::AfterReading(std::function<void()> task) {
  postponed_.push_back(std::move(task));
}

void SharedDoor::Resume(SharedCall& call, TimePoint now) {
  if (IsCurrentThread()) return OnAnswered(*calls_.at(&call), now);
  Post([this, &call, now] { OnAnswered(*calls_.at(&call), now); });
}

void SharedDoor::Post(std::function<void()> task) {
  const MutexLock lock(mutex_);
  posted_.push_back(std::move(task));
  if (posted_.size() == 1) eventfd_write(descriptors_.wake, 1);
}

void SharedDoor::Run() {
  current_door = this;
  pthread_setname_np(pthread_self(), "reflexd-shared");
  TimePoint events_due;
  while (!stopping_ || !calls_.empty()) {
    // Reading the clock takes longer than a look at a few mailboxes.
    for (int looks = 0; !StartRequests() && looks < 16 && !polled_.empty();
         looks += static_cast<int>(polled_.size()))
      shared_memory::Relax();
    const TimePoint now = Clock().Now();
    const auto is_worth_polling = [now](const Watched* watched) {
      return watched->IsWorthPolling(now);
    };
    if (now < events_due && std::ranges::any_of(polled_, is_worth_polling))
      continue;
    Prune(now);
    if (stopping_ && calls_.empty()) break;
    HandleEvents(/*may_sleep=*/polled_.empty());
    events_due = Clock().Now() + kBetweenSystemCalls;
  }
  stopped_ = true;
}

bool SharedDoor::StartRequests() {
  // As many as make a batch efficient. More would add to the first one's wait.
  constexpr int kMostTogether = 32;
  const auto run_postponed = [this] {
    for (const auto& task : postponed_) task();
    postponed_.clear();
  };
  int started = 0;
  // A batch may answer other calls, which makes the list grow.
  for (size_t i = 0; i < polled_.size(); ++i) {
    Watched& watched = *polled_[i];
    if (watched.state != Watched::kPolled || watched.call.has_ended() ||
        !watched.call.HasRequest())
      continue;
    const TimePoint now = Clock().Now();
    if (std::exchange(last_served_, &watched) != &watched && calls_.size() > 1)
      crowded_until_ = now + std::chrono::milliseconds(200);
    alone_ = now > crowded_until_;
    watched.state = Watched::kBusy;
    if (!expected_.empty()) expected_.erase({watched.expected.from, &watched});
    watched.rhythm.NoteRequest(now);
    watched.call.Start(now);
    if (++started % kMostTogether == 0) run_postponed();
  }
  run_postponed();
  return started > 0;
}

void SharedDoor::OnAnswered(Watched& watched, TimePoint now) {
  if (stopping_) watched.call.End();
  const std::optional<Rhythm::Window> window = watched.rhythm.NoteReply(now);
  const bool at_once = window && window->from <= now;
  Poll(watched, at_once ? window->until : TimePoint::min());
  if (!window || at_once || !MayWakeAhead(*window, now)) return;
  watched.expected = *window;
  expected_.emplace(window->from, &watched);
}

bool SharedDoor::MayWakeAhead(const Rhythm::Window& window, TimePoint now) {
  constexpr std::chrono::milliseconds kLongestDebt(20);
  if (polling_paid_until_ > now + kLongestDebt) return false;
  // The request ends the polling, about `spin_` before the window's end.
  polling_paid_until_ =
      std::max(polling_paid_until_, now) +
      kOneInForWakingAhead * (window.until - spin_ - window.from);
  return true;
}

void SharedDoor::Poll(Watched& watched, TimePoint until) {
  if (watched.state == Watched::kAsleep && watched.call.is_open())
    watched.call.set_sleeping(false);
  watched.state = Watched::kPolled;
  watched.polled_until = until;
  if (!std::exchange(watched.is_listed, true)) polled_.push_back(&watched);
}

void SharedDoor::Prune(TimePoint now) {
  std::erase_if(polled_, [&](Watched* watched) {
    SharedCall& call = watched->call;
    if (watched->state == Watched::kPolled) {
      if (call.has_ended()) {
        expected_.erase({watched->expected.from, watched});
        // A forked child of ours may hold the socket, and so keep it in the
        // set.
        epoll_ctl(descriptors_.epoll, EPOLL_CTL_DEL, watched->socket, nullptr);
        calls_.erase(&call);
        return true;
      }
      if (watched->IsWorthPolling(now)) return false;
      call.set_sleeping(true);
      if (call.HasRequest()) return false;
      watched->state = Watched::kAsleep;
    }
    watched->is_listed = false;
    return true;
  });
}

void SharedDoor::HandleEvents(bool may_sleep) {
  const TimePoint next = expected_.empty() ? kNever : expected_.begin()->first;
  if (may_sleep && next != kNever && std::exchange(timer_, next) != next) {
    const int64_t nanoseconds = next.time_since_epoch().count();
    const itimerspec when{.it_value = {nanoseconds / std::nano::den,
                                       nanoseconds % std::nano::den}};
    timerfd_settime(descriptors_.timer, TFD_TIMER_ABSTIME, &when, nullptr);
  }
  std::array<epoll_event, 64> events;
  const int count = epoll_wait(descriptors_.epoll, events.data(), events.size(),
                               may_sleep ? -1 : 0);
  for (const epoll_event& event :
       absl::MakeSpan(events).first(std::max(count, 0))) {
    auto* const watched = static_cast<Watched*>(event.data.ptr);
    if (watched == nullptr) {
      RunPosted();
      continue;
    }
    SharedCall& call = watched->call;
    call.OnReadable();
    // Its socket would go on reporting the end.
    if (call.has_ended())
      epoll_ctl(descriptors_.epoll, EPOLL_CTL_DEL, watched->socket, nullptr);
    if (watched->state == Watched::kAsleep &&
        (call.has_ended() || call.is_open()))
      Poll(*watched, TimePoint::min());
  }
  if (expected_.empty()) return;
  for (const TimePoint now = Clock().Now();
       !expected_.empty() && expected_.begin()->first <= now;
       expected_.erase(expected_.begin())) {
    Watched& watched = *expected_.begin()->second;
    Poll(watched, watched.expected.until);
  }
}

void SharedDoor::RunPosted() {
  std::vector<std::function<void()>> tasks;
  {
    const MutexLock lock(mutex_);
    tasks.swap(posted_);
  }
  for (const auto& task : tasks) task();
}

}  // namespace reflexd
