#include "server/learning/demonstrations.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "core/base/give_way.h"
#include "core/base/status.h"
#include "core/base/text.h"
#include "core/learn/settings.h"
#include "core/train/dataset.h"

namespace reflexd {
namespace {

// Apart from the ids that a TransitionBuilder gives.
constexpr uint64_t kFirstDemonstrator = uint64_t{1} << 62;

// An array as rows of equal size. One that is not there has no values.
struct RowArray {
  absl::Span<const float> values;
  int64_t size = 1;

  int64_t rows() const { return std::ssize(values) / size; }
  absl::Span<const float> Row(int64_t row) const {
    return values.subspan(row * size, size);
  }
  float Or(int64_t row, float otherwise) const {
    return values.empty() ? otherwise : values[row];
  }
};

class DemonstratedRows {
 public:
  DemonstratedRows(const Arrays& arrays, const Graph& policy)
      : arrays_(arrays), policy_(policy) {}

  absl::Status Bind(size_t action_port) {
    const auto rewards = arrays_.find(RowArrayName(policy_, "reward"));
    if (rewards == arrays_.end()) return Missing("reward");
    rows_ = std::ssize(rewards->second.values);
    for (const auto& [name, array] : {std::pair{"reward", &reward_},
                                      {"session", &session_},
                                      {"started", &started_},
                                      {"gap", &gap_},
                                      {"reported", &reported_},
                                      {"terminated", &terminated_},
                                      {"truncated", &truncated_},
                                      {"mask", &mask_},
                                      {"final_index", &final_index_},
                                      {"state_index", &state_index_}}) {
      ASSIGN_OR_RETURN(*array, Find(RowArrayName(policy_, name), 1, rows_));
    }
    const Port& action = policy_.outputs()[action_port];
    const std::string executed = RowArrayName(policy_, "executed");
    ASSIGN_OR_RETURN(action_,
                     Find(arrays_.contains(executed) ? executed : action.name,
                          policy_.size(action.value), rows_));
    if (action_.values.empty()) return Missing(executed);
    for (const Port& port : policy_.inputs()) {
      const int64_t size = policy_.size(port.value);
      ASSIGN_OR_RETURN(inputs_.emplace_back(), Find(port.name, size, rows_));
      if (inputs_.back().values.empty()) return Missing(port.name);
      ASSIGN_OR_RETURN(
          finals_.emplace_back(),
          Find(RowArrayName(policy_, "final_" + port.name), size, {}));
      RETURN_IF_ERROR(CheckPointsInto(final_index_, finals_.back()));
    }
    int64_t state_size = 0;
    for (const auto& state : policy_.states())
      state_size += policy_.size(state.current);
    if (state_size == 0) {
      state_index_ = {};
    } else {
      ASSIGN_OR_RETURN(states_,
                       Find(RowArrayName(policy_, "states"), state_size, {}));
      RETURN_IF_ERROR(CheckPointsInto(state_index_, states_));
    }
    for (const float reward : reward_.values) {
      if (const absl::Status status = learn::CheckReward(reward); !status.ok())
        return absl::InvalidArgumentError(status.message());
    }
    return absl::OkStatus();
  }

  // In both layouts, a session's rows are in the order of their places.
  std::map<float, std::vector<int64_t>> BySession() const {
    std::map<float, std::vector<int64_t>> sessions;
    for (int64_t row = 0; row < rows_; ++row) {
      if (mask_.Or(row, 1) != 0) sessions[session_.Or(row, 0)].push_back(row);
    }
    return sessions;
  }

  absl::StatusOr<int64_t> Play(
      uint64_t robot, absl::Span<const int64_t> rows,
      absl::FunctionRef<absl::Status(const learn::Transition&)> take) {
    int64_t taken = 0;
    bool follows = false;
    for (size_t i = 0; i < rows.size(); ++i) {
      const int64_t row = rows[i];
      if (reported_.Or(row, 1) == 0) {
        follows = false;
        continue;
      }
      const bool is_first = i == 0 || Ends(rows[i - 1]);
      const bool goes_on = !Ends(row) && i + 1 < rows.size() &&
                           started_.Or(rows[i + 1], 0) == 0 &&
                           gap_.Or(rows[i + 1], 0) == 0;
      const auto final = static_cast<int64_t>(final_index_.Or(row, -1));
      const auto state = static_cast<int64_t>(state_index_.Or(row, -1));
      Join(inputs_, row, observation_);
      next_.clear();
      if (goes_on) Join(inputs_, rows[i + 1], next_);
      if (Ends(row) && final >= 0) Join(finals_, final, next_);
      const bool terminated = terminated_.Or(row, 0) != 0;
      RETURN_IF_ERROR(take(
          {.robot = robot,
           .follows = follows,
           .starts_episode = started_.Or(row, is_first ? 1 : 0) != 0,
           .state = state < 0 ? absl::Span<const float>() : states_.Row(state),
           .observation = observation_,
           .next_observation = next_,
           .action = action_.Row(row),
           .reward = reward_.values[row],
           .terminated = terminated,
           .truncated = !goes_on && !terminated,
           .demonstrated = true}));
      follows = goes_on;
      if (++taken % 64 == 0) GiveWay();
    }
    return taken;
  }

 private:
  static absl::Status Missing(const std::string& name) {
    return Invalid(
        "there is no array %s; give a recording of robots that report, as "
        "`reflexctl recording` writes it",
        Quote(name));
  }

  static absl::Status CheckPointsInto(const RowArray& indices,
                                      const RowArray& table) {
    for (const double index : indices.values) {
      if (index >= -1 && index < static_cast<double>(table.rows())) continue;
      return Invalid(
          "an index of %g points beyond the final observations or the states; "
          "give the recording whole",
          index);
    }
    return absl::OkStatus();
  }

  static void Join(const std::vector<RowArray>& ports, int64_t row,
                   std::vector<float>& joined) {
    joined.clear();
    for (const RowArray& port : ports)
      joined.insert(joined.end(), port.Row(row).begin(), port.Row(row).end());
  }

  absl::StatusOr<RowArray> Find(const std::string& name, int64_t size,
                                std::optional<int64_t> rows) const {
    const auto found = arrays_.find(name);
    if (found == arrays_.end()) return RowArray{{}, size};
    const RowArray array{found->second.values, size};
    if (std::ssize(array.values) != rows.value_or(array.rows()) * size) {
      return Invalid(
          "array %s has the shape %s, which is not %d rows of %d values; "
          "record "
          "a policy with the same ports",
          Quote(name), ShapeText(found->second.shape),
          rows.value_or(array.rows()), size);
    }
    if (std::ranges::all_of(array.values,
                            [](float x) { return std::isfinite(x); }))
      return array;
    return Invalid("array %s is not finite", Quote(name));
  }

  bool Ends(int64_t row) const {
    return terminated_.Or(row, 0) != 0 || truncated_.Or(row, 0) != 0;
  }

  const Arrays& arrays_;
  const Graph& policy_;
  int64_t rows_ = 0;
  std::vector<RowArray> inputs_;
  std::vector<RowArray> finals_;
  RowArray action_, reward_, terminated_, truncated_, final_index_;
  RowArray session_, started_, gap_, reported_, mask_;
  RowArray states_, state_index_;
  std::vector<float> observation_;
  std::vector<float> next_;
};

}  // namespace

absl::StatusOr<int64_t> ReadDemonstrations(
    const Arrays& recording, const Graph& policy, size_t action_port,
    absl::FunctionRef<absl::Status(const learn::Transition&)> take) {
  DemonstratedRows rows(recording, policy);
  RETURN_IF_ERROR(rows.Bind(action_port));
  int64_t count = 0;
  uint64_t robot = kFirstDemonstrator;
  for (const auto& [session, own] : rows.BySession()) {
    ASSIGN_OR_RETURN(const int64_t taken, rows.Play(robot++, own, take));
    count += taken;
  }
  if (count > 0) return count;
  return Invalid("no step has a report; record robots that report rewards");
}

}  // namespace reflexd
