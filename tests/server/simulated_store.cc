#include "tests/server/simulated_store.h"

namespace reflexd {

void SimulatedStore::Save(const std::vector<SessionImage>& images,
                          const Replica* from) {
  for (const SessionImage& image : images) {
    const auto holder = holders_.find(image.id);
    if (from == nullptr || holder == holders_.end() ||
        holder->second.replica == from->name_)
      saved_[image.id] = image;
  }
}

void SimulatedStore::Replica::Fetch(FetchRequest request) {
  SessionManager& sessions = request.stepper->sessions();
  FakeClock& clock = store_.clock_;
  for (const auto& [id, need] : request.sessions) {
    const auto saved = store_.saved_.extract(std::string(id));
    if (need != Need::kSaved && store_.tracks_holders) {
      Holder& holder = store_.holders_[std::string(id)];
      const bool foreign = holder.replica != 0 && holder.replica != name_;
      if (foreign) Must(sessions.Close("", {id}));
      if (need == Need::kTake || need == Need::kOpen || saved ||
          (need == Need::kKeep && !foreign)) {
        if (foreign && !saved) holder.changed_hands = clock.Now();
        holder.replica = name_;
      }
      if ((need == Need::kOpen || need == Need::kTake) &&
          holder.changed_hands > clock.Now() - kHolderTrust)
        clock.Advance(holder.changed_hands + kHolderTrust - clock.Now());
      if (holder.replica == 0) store_.holders_.erase(std::string(id));
    }
    if (saved) Must(sessions.Restore({saved.mapped()}, true));
  }
  request.then({.confirmed = true});
}

}  // namespace reflexd
