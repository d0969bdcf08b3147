#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "core/learn/algorithm.h"
#include "server/learning/exploration_stream.h"

namespace reflexd {

// A learner's dealings with the other replicas: it reads their steps, gives
// them its weights, and divides each round among the replicas whose simulators
// could fill it alone. While the database is out of reach, the learner goes on
// with the steps of its own replica. Not thread-safe.
class ReplicaExchange {
 public:
  // `store` and `reader` must outlive it.
  ReplicaExchange(Store& store, ExplorationReader& reader, const api::Job& job)
      : store_(store), reader_(reader), job_(job.id()), model_(job.model()) {}

  // When Read and Share next have something to do.
  TimePoint due() const { return read_due_; }
  // Visits the other replicas' new steps, if it is time to look.
  absl::Status Read(const ExplorationReader::Visitor& visit);
  // Says that this many of the round's steps came from this replica, and
  // whether they used up its allowance.
  void NoteOwnSteps(int64_t steps, bool spent);

  // Writes the weights and the others' allowance if that is due, and returns
  // this replica's. `wanted` is what the round lacks.
  int64_t Share(const learn::Algorithm& algorithm, int64_t wanted);

 private:
  // The replicas whose simulators have lately used up their allowances.
  int64_t BusyOthers(TimePoint now) const;
  void Write(const learn::Algorithm& algorithm, int64_t allowance);

  Store& store_;
  ExplorationReader& reader_;
  const std::string job_;
  const std::string model_;

  TimePoint read_due_;
  std::map<std::string, TimePoint> busy_until_;  // By replica.
  TimePoint own_busy_until_;

  // Of the round that is being gathered.
  std::optional<uint64_t> revision_;
  int64_t round_steps_ = 0;
  int64_t own_steps_ = 0;
  TimePoint round_began_;

  bool has_news_ = true;  // For the others.
  int64_t others_allowance_ = 0;
  TimePoint written_at_;
  Duration writing_took_{};
};

}  // namespace reflexd
