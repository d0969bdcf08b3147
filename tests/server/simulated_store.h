#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "tests/server/serving_rig.h"

namespace reflexd {

// What replicas share about the sessions of one model and owner, in memory. It
// answers on the thread that asks. test_session_safety.py has the real store.
class SimulatedStore {
 public:
  class Replica final : public SessionSource {
   public:
    Replica(SimulatedStore& store, int name) : store_(store), name_(name) {}
    void Fetch(FetchRequest request) override;

   private:
    friend class SimulatedStore;
    SimulatedStore& store_;
    const int name_;
  };

  explicit SimulatedStore(FakeClock& clock) : clock_(clock) {}

  std::unique_ptr<Replica> NewReplica() {
    return std::make_unique<Replica>(*this, ++replicas_);
  }
  // `from` is null for rows of a backup.
  void Save(const std::vector<SessionImage>& images, const Replica* from);
  void ForgetSaved() { saved_.clear(); }

  bool tracks_holders = true;

 private:
  struct Holder {
    int replica = 0;
    TimePoint changed_hands = TimePoint::min();
  };

  FakeClock& clock_;
  int replicas_ = 0;
  std::map<std::string, SessionImage> saved_;
  std::map<std::string, Holder> holders_;
};

}  // namespace reflexd
