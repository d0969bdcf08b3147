// What a Stepper does with its sessions besides stepping them.

#include <algorithm>
#include <thread>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "core/base/status.h"
#include "server/sessions/stepper.h"

namespace reflexd {
namespace {

// Walks over the table let steps in after this many entries.
constexpr size_t kEntriesPerLock = 512;
// Without it, the walker would win the lock straight back.
constexpr std::chrono::microseconds kPause(50);

bool Supersedes(const SessionImage& image, const Session& session) {
  return session.claim == nullptr &&
         (!session.open() || image.last.number > session.last.number);
}

SessionLoad Growth(const SessionImage& image, const Session* session) {
  return SessionLoad::Of(image.version.get()) -
         SessionLoad::Of(session == nullptr ? nullptr : session->version.get());
}

}  // namespace

absl::StatusOr<int64_t> Stepper::Close(
    absl::string_view owner, absl::Span<const absl::string_view> ids) {
  int64_t closed = 0;
  for (size_t first = 0; first < ids.size(); first += kEntriesPerLock) {
    const MutexLock lock(mutex_);
    const Admission admission = AdmissionNow();
    RETURN_IF_ERROR(admission.CheckNotStopped());
    for (const absl::string_view id : ids.subspan(first, kEntriesPerLock)) {
      Session* session = table_.Find({owner, id});
      if (session == nullptr || !session->open()) continue;
      if (admission.RemoveIfExpired(*session)) continue;
      ++closed;
      session->closing = true;
      if (session->claim == nullptr) table_.Remove(*session);
    }
  }
  return closed;
}

absl::StatusOr<SessionPage> Stepper::List(size_t start, size_t count,
                                          bool with_state) {
  SessionPage page;
  for (size_t position = start;;) {
    const MutexLock lock(mutex_);
    const Admission admission = AdmissionNow();
    for (size_t i = 0; i < kEntriesPerLock; ++i, ++position) {
      if (position >= table_.positions()) return page;
      Session& session = table_.at(position);
      if (!session.open() || admission.RemoveIfExpired(session)) continue;
      if (page.sessions.size() == count) {
        page.next = position;
        return page;
      }
      SessionImage& image = page.sessions.emplace_back();
      image.owner = session.owner;
      image.id = session.id;
      image.version = session.version;
      image.last.number = session.last.number;
      image.idle = admission.now - session.last_used;
      if (!with_state) continue;
      image.last = session.last;
      if (!session.version->recurrent()) continue;
      // A step in flight writes the other slot.
      image.state.resize(session.version->plan().state_size());
      RETURN_IF_ERROR(session.version->executable().slab().Read(
          session.slots[0], absl::MakeSpan(image.state)));
    }
  }
}

absl::StatusOr<int64_t> Stepper::Restore(absl::Span<const SessionImage> images,
                                         bool beyond_limit) {
  // Short of a stop, all that can fail comes before the first session changes.
  std::vector<SlotPair> slots(images.size());
  const absl::Cleanup free_unused = [&] {
    for (size_t i = 0; i < images.size(); ++i) {
      images[i].version->executable().slab().Free(slots[i]);
    }
  };
  for (size_t i = 0; i < images.size(); ++i) {
    if (!images[i].version->recurrent()) continue;
    Slab& slab = images[i].version->executable().slab();
    RETURN_IF_ERROR(slab.Allocate(absl::MakeSpan(slots[i])));
    RETURN_IF_ERROR(slab.Write(slots[i][0], images[i].state));
  }

  SessionLoad reserved;
  RETURN_IF_ERROR(ForEachIndex(images.size(), [&](size_t i,
                                                  const Admission& admission) {
    Session* session = admission.table.Find({images[i].owner, images[i].id});
    if (session != nullptr && admission.RemoveIfExpired(*session))
      session = nullptr;
    if (session == nullptr || Supersedes(images[i], *session)) {
      reserved = reserved + Growth(images[i], session);
    }
  }));
  if (beyond_limit) {
    context_.quota.TakeRegardless(reserved);
  } else {
    RETURN_IF_ERROR(context_.quota.Take(reserved));
  }

  int64_t restored = 0;
  const absl::Status status =
      ForEachIndex(images.size(), [&](size_t i, const Admission& admission) {
        const SessionImage& image = images[i];
        Session& session = admission.table.FindOrAdd({image.owner, image.id});
        if (!Supersedes(image, session)) return;
        reserved = reserved - Growth(image, &session);
        admission.table.Assign(session, image.version,
                               std::exchange(slots[i], {}));
        session.last = image.last;
        session.stream = 0;
        session.last_used = admission.now - image.idle;
        ++restored;
      });
  // Some ids came twice, or were stepped meanwhile.
  context_.quota.Return(reserved);
  const MutexLock lock(mutex_);
  oldest_use_ = TimePoint::min();
  ++restores_;
  RETURN_IF_ERROR(status);
  return restored;
}

absl::Status Stepper::ForEachIndex(
    size_t count, absl::FunctionRef<void(size_t, const Admission&)> visit) {
  for (size_t i = 0; i < count;) {
    if (i > 0) std::this_thread::sleep_for(kPause);
    const MutexLock lock(mutex_);
    const Admission admission = AdmissionNow();
    RETURN_IF_ERROR(admission.CheckNotStopped());
    for (const size_t end = std::min(count, i + kEntriesPerLock); i < end; ++i)
      visit(i, admission);
  }
  return absl::OkStatus();
}

int64_t Stepper::open_sessions() const {
  const MutexLock lock(mutex_);
  return table_.size();
}

void Stepper::Sweep() {
  TimePoint oldest = context_.clock.Now();
  std::optional<int64_t> restores;
  for (size_t position = 0;; std::this_thread::sleep_for(kPause)) {
    const MutexLock lock(mutex_);
    const Admission admission = AdmissionNow();
    if (oldest_use_ >= admission.expired_before) return;
    if (!restores) restores = restores_;
    for (size_t i = 0; i < kEntriesPerLock; ++i, ++position) {
      if (position >= table_.positions()) {
        // A session restored meanwhile may be older than any that it saw.
        if (restores == restores_) oldest_use_ = oldest;
        return;
      }
      Session& session = table_.at(position);
      if (!session.open() || admission.RemoveIfExpired(session)) continue;
      oldest = std::min(oldest, session.last_used);
    }
  }
}

}  // namespace reflexd
