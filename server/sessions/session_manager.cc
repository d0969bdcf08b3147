#include "server/sessions/session_manager.h"

#include <algorithm>
#include <thread>
#include <type_traits>

#include "absl/cleanup/cleanup.h"
#include "core/base/status.h"
#include "core/plan/slab_copies.h"
#include "server/sessions/admission.h"

namespace reflexd {
namespace {

constexpr size_t kEntriesPerLock = 512;
// Without it, a walker would win the lock straight back from the steps.
constexpr std::chrono::microseconds kPause(50);

bool Supersedes(const SessionImage& image, const Session& session) {
  return session.claim == nullptr &&
         (!session.open() || image.last.number > session.last.number);
}

SessionLoad Growth(const SessionImage& image, const Session* session) {
  return SessionLoad::Of(image.version.get()) -
         SessionLoad::Of(session == nullptr ? nullptr : session->version.get());
}

// Returns whether it was open.
bool CloseIfOpen(SessionTable& table, TimePoint now, Session& session) {
  if (!session.open() || table.RemoveIfExpired(session, now)) return false;
  table.Close(session);
  return true;
}

}  // namespace

SessionManager::SessionManager(const Options& options)
    : options_(options),
      table_(options.quota, options.ttl),
      oldest_use_(options.clock.Now()) {}

void SessionManager::Admit(const ModelSnapshot& snapshot,
                           std::vector<StepJob*>& jobs, Detours& detours) {
  const MutexLock lock(mutex_);
  const TimePoint now = options_.clock.Now();
  size_t kept = 0;
  for (StepJob* job : jobs) {
    job->result.admitted = now;
    if (job->refused()) {
      // Its detour has failed, and only a batch can answer it.
    } else if (options_.stopped) {
      job->result.refusal = {CheckNotStopped()};
    } else if (auto fetch =
                   options_.has_replicas
                       ? lookup_.RequestFor(table_, snapshot, now, *job)
                       : std::nullopt) {
      detours.fetches.emplace_back(job, *std::move(fetch));
      continue;
    } else if (!reflexd::Admit(table_, snapshot, now, *job)) {
      blocked_.push_back(job);
      continue;
    } else if (AwaitsExplorer(*job)) {
      // A refused job gives back all that its admission took.
      job->result.refusal = {absl::AbortedError("")};
      reflexd::Commit(table_, now, *job);
      detours.to_prepare.push_back(job);
      continue;
    }
    jobs[kept++] = job;
  }
  jobs.resize(kept);
}

void SessionManager::Commit(absl::Span<StepJob* const> jobs,
                            std::vector<StepJob*>& unblocked) {
  const MutexLock lock(mutex_);
  const TimePoint now = options_.clock.Now();
  for (StepJob* job : jobs) reflexd::Commit(table_, now, *job);
  unblocked.insert(unblocked.end(), blocked_.begin(), blocked_.end());
  blocked_.clear();
}

absl::StatusOr<int64_t> SessionManager::Close(
    absl::string_view owner, absl::Span<const absl::string_view> ids,
    absl::Span<Outcomes::Standing> standings) {
  int64_t closed = 0;
  RETURN_IF_ERROR(ForEachIndex(
      ids.size(), [&](SessionTable& table, TimePoint now, size_t i) {
        Session* session = table.Find({owner, ids[i]});
        if (session == nullptr) return;
        if (!standings.empty()) {
          standings[i] = {
              .counted = session->reported,
              .steps_here = session->open() ? session->last.number + 1 : 0,
              .explored = session->last.explored,
              .version = session->version.get(),
              .held = session->version};
        }
        if (CloseIfOpen(table, now, *session)) ++closed;
      }));
  return closed;
}

absl::StatusOr<int64_t> SessionManager::CloseAll(absl::string_view owner) {
  int64_t closed = 0;
  RETURN_IF_ERROR(ForEachIndex(
      positions(), [&](SessionTable& table, TimePoint now, size_t position) {
        Session& session = table.at(position);
        if (session.owner == owner && CloseIfOpen(table, now, session))
          ++closed;
      }));
  return closed;
}

void SessionManager::Sweep() {
  TimePoint oldest = options_.clock.Now();
  {
    const MutexLock lock(mutex_);
    if (!table_.HasExpired(oldest_use_, oldest)) return;
    oldest_use_ = oldest;  // A restore may lower it meanwhile.
  }
  ForEachIndex(positions(), [&](SessionTable& table, TimePoint now,
                                size_t position) {
    Session& session = table.at(position);
    if (session.open() && !table.RemoveIfExpired(session, now))
      oldest = std::min(oldest, session.last_used);
  }).IgnoreError();
  const MutexLock lock(mutex_);
  oldest_use_ = std::min(oldest_use_, oldest);
}

absl::StatusOr<SessionPage> SessionManager::List(size_t start, size_t count,
                                                 bool with_state) {
  // A state must stay where it is while the page grows.
  static_assert(std::is_nothrow_move_constructible_v<SessionImage>);
  SessionPage page;
  for (size_t position = start;;) {
    const MutexLock lock(mutex_);
    const TimePoint now = options_.clock.Now();
    SlabReads reads;
    const size_t end = std::min(position + kEntriesPerLock, table_.positions());
    for (; position < end; ++position) {
      Session& session = table_.at(position);
      if (!session.open() || table_.RemoveIfExpired(session, now)) continue;
      if (page.sessions.size() == count) {
        page.next = position;
        break;
      }
      SessionImage& image = page.sessions.emplace_back();
      image.owner = session.owner;
      image.id = session.id;
      image.version = session.version;
      image.last.number = session.last.number;
      image.idle = now - session.last_used;
      if (!with_state) continue;
      image.last = session.last;
      image.reported = session.reported;
      image.sends_marks = session.arrival.proof == Arrival::Proof::kMark;
      if (!session.version->recurrent()) continue;
      // A step in flight writes the other slot.
      image.state.resize(session.version->plan().state_size());
      reads.Add(session.version->executable().slab(), session.slots[0],
                image.state.data());
    }
    RETURN_IF_ERROR(reads.Run());
    if (page.next || position >= table_.positions()) return page;
  }
}

absl::StatusOr<int64_t> SessionManager::Restore(
    absl::Span<const SessionImage> images, bool beyond_limit) {
  // Short of a stop, all that can fail comes before the first session changes.
  std::vector<SlotPair> slots(images.size());
  const absl::Cleanup free_unused = [&] {
    for (size_t i = 0; i < images.size(); ++i) {
      images[i].version->executable().slab().Free(slots[i]);
    }
  };
  SlabWrites writes;
  for (size_t i = 0; i < images.size(); ++i) {
    if (!images[i].version->recurrent()) continue;
    Slab& slab = images[i].version->executable().slab();
    RETURN_IF_ERROR(slab.Allocate(absl::MakeSpan(slots[i])));
    writes.Add(slab, slots[i][0], images[i].state.data());
  }
  RETURN_IF_ERROR(writes.Run());

  SessionLoad growth;
  RETURN_IF_ERROR(ForEachIndex(
      images.size(), [&](SessionTable& table, TimePoint now, size_t i) {
        Session* session = table.Find({images[i].owner, images[i].id});
        if (session != nullptr && table.RemoveIfExpired(*session, now))
          session = nullptr;
        if (session == nullptr || Supersedes(images[i], *session))
          growth = growth + Growth(images[i], session);
      }));
  if (!beyond_limit) RETURN_IF_ERROR(options_.quota.CheckRoom(growth));

  int64_t restored = 0;
  const absl::Status status = ForEachIndex(
      images.size(), [&](SessionTable& table, TimePoint now, size_t i) {
        const SessionImage& image = images[i];
        Session& session = table.FindOrAdd({image.owner, image.id});
        if (!Supersedes(image, session)) return;
        table.NoteLoss(session);
        table.quota().TakeRegardless(image.owner, Growth(image, &session));
        table.Assign(session, image.version, std::exchange(slots[i], {}));
        session.last = image.last;
        session.reported = image.reported;
        if (image.last.mark == 0) {
          session.last.mark =
              Fingerprint::Of(image.state.data(),
                              image.state.size() * sizeof(float))
                  .mark();
        }
        session.arrival = {.lineage = session.last.mark};
        session.last_used = now - image.idle;
        ++restored;
      });
  const MutexLock lock(mutex_);
  oldest_use_ = TimePoint::min();
  RETURN_IF_ERROR(status);
  return restored;
}

int64_t SessionManager::open() const {
  const MutexLock lock(mutex_);
  return table_.size();
}

int64_t SessionManager::expired() const {
  const MutexLock lock(mutex_);
  return table_.expired();
}

size_t SessionManager::positions() const {
  const MutexLock lock(mutex_);
  return table_.positions();
}

absl::Status SessionManager::CheckNotStopped() const {
  if (!options_.stopped) return absl::OkStatus();
  return absl::UnavailableError(
      "the server is stopping and no session moved; send this again to its "
      "successor");
}

absl::Status SessionManager::ForEachIndex(size_t count, Visitor visit) {
  for (size_t i = 0; i < count;) {
    if (i > 0) std::this_thread::sleep_for(kPause);
    const MutexLock lock(mutex_);
    RETURN_IF_ERROR(CheckNotStopped());
    const TimePoint now = options_.clock.Now();
    for (const size_t end = std::min(count, i + kEntriesPerLock); i < end; ++i)
      visit(table_, now, i);
  }
  return absl::OkStatus();
}

}  // namespace reflexd
