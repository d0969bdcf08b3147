#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "server/replay/session_replay.h"

namespace reflexd {

// Sums up how replayed outputs differ from recorded ones, in a response.
class DifferenceTally {
 public:
  // All must outlive it. `request` has the names of all sessions.
  DifferenceTally(const api::ReplayRecordingRequest& request,
                  const UploadedRecording& recording,
                  MemoryBudget::Share& share,
                  api::ReplayRecordingResponse& response)
      : request_(request),
        recording_(recording),
        share_(share),
        response_(response) {}

  // Makes room for what these versions will add.
  absl::Status Start(absl::Span<const VersionReplay* const> versions);

  // A session's steps come together and in order. Returns whether this one
  // differs.
  absl::StatusOr<bool> Add(const UploadedStep& step, const ReplayedStep& result,
                           const VersionReplay& replay);
  void AddSkipped(const UploadedStep& step);

  void Finish();

 private:
  // One value of one step.
  struct Place {
    UploadedStep step;
    const Version* version = nullptr;  // Null for no place.
    size_t port = 0;
    size_t element = 0;
    float recorded = 0;
    float replayed = 0;
    double difference = 0;
  };

  struct Spread {
    double squares = 0;
    int64_t values = 0;
    Place largest;  // Of the values that differ.

    void Offer(const Place& place);
    double RootMeanSquare() const;
  };

  struct Session {
    int64_t steps = 0;
    int64_t different = 0;
    int64_t approximate = 0;
    int64_t refused = 0;
    int64_t skipped = 0;
    Spread spread;
    Place first;

    // Leaves `first` as it is.
    void Add(const Session& other);
  };

  struct OutputTally {
    std::vector<Spread> elements;
    float* returned = nullptr;  // Its values in the response, if it has them.
  };

  absl::Status AddOutput(const Graph& graph, const Port& port);
  float* StartArray(api::Tensor& tensor, const Shape& row_shape) const;
  absl::Status Compare(const UploadedStep& step, const VersionReplay& replay,
                       size_t port, Spread& row);
  void Describe(const Place& place, api::ReplayDifference& message) const;
  void Describe(const Session& session, api::ReplaySummary& message) const;
  void ListElements();

  const api::ReplayRecordingRequest& request_;
  const UploadedRecording& recording_;
  MemoryBudget::Share& share_;
  api::ReplayRecordingResponse& response_;

  std::map<int64_t, Session> sessions_;
  std::map<std::string, OutputTally> outputs_;
  float* differences_ = nullptr;
  std::vector<float> recorded_;
};

}  // namespace reflexd
