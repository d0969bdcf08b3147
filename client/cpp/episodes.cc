#include "client/cpp/episodes.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <random>
#include <utility>

#include "absl/status/status.h"

namespace reflexd::client {
namespace {

using reflex::v1::EvaluateStepRequest;
using reflex::v1::EvaluateStepResponse;

// docs/api.md gives the format of a state with a log, and its limits.
struct LogHeader {
  std::array<char, 4> magic = {'R', 'X', 'L', 1};
  uint32_t steps = 0;
  uint32_t token_bytes = 0;
  uint32_t first_mark = 0;
  uint32_t last_mark = 0;
};
constexpr size_t kMaxLoggedSteps = 64;
constexpr size_t kMaxLogOfRow = size_t{16} << 10;
constexpr size_t kMaxLogOfRequest = size_t{2} << 20;

// So that an earlier program's first step does not pass for this one's.
uint32_t RandomMark() {
  thread_local std::minstd_rand random{std::random_device()()};
  return random();
}

// Walks a reply's tokens and refusals, which come in the order of their rows.
class ReplyRows {
 public:
  explicit ReplyRows(const EvaluateStepResponse& reply)
      : reply_(reply),
        due_(reply.due_states()),
        due_count_(std::min(due_.rows_size(), due_.states_size())) {}

  // Ask both once for each row, in order.
  bool IsRefused(uint32_t row) {
    if (errors_ == reply_.row_errors_size() ||
        reply_.row_errors(errors_).row() != row)
      return false;
    return reply_.row_errors(errors_++).code() != 0;
  }
  const std::string* TokenOf(uint32_t row) {
    if (static_cast<int>(row) < reply_.states_size())
      return &reply_.states(static_cast<int>(row));
    if (tokens_ == due_count_ || due_.rows(tokens_) != row) return nullptr;
    return &due_.states(tokens_++);
  }

  bool has_seen_all() const {
    return errors_ == reply_.row_errors_size() && tokens_ == due_count_;
  }

 private:
  const EvaluateStepResponse& reply_;
  const reflex::v1::DueStates& due_;
  const int due_count_;
  int errors_ = 0;
  int tokens_ = 0;
};

}  // namespace

Episodes::Episodes(size_t rows) : rows_(rows) {
  for (Row& row : rows_) row.mark = RandomMark();
}

void Episodes::Reset() {
  for (Row& row : rows_) row.wants_reset = true;
}

void Episodes::Begin() {
  for (Row& row : rows_) {
    if (!std::exchange(row.wants_reset, false)) continue;
    row.state.clear();
    row.logged_steps = 0;
  }
}

void Episodes::WriteTo(EvaluateStepRequest& request) const {
  const int size = static_cast<int>(rows_.size());
  request.mutable_steps()->Resize(size, 0);
  request.mutable_marks()->Resize(size, 0);
  uint64_t* number = request.mutable_steps()->mutable_data();
  uint32_t* mark = request.mutable_marks()->mutable_data();
  bool resets = false;
  bool states = false;
  uint32_t logged_steps = 0;
  for (const Row& row : rows_) {
    *number++ = row.number;
    *mark++ = row.mark;
    resets |= row.state.empty();
    states |= !row.server_has_state && !row.state.empty();
    logged_steps = std::max(logged_steps, row.logged_steps);
  }
  request.set_return_states(true);
  request.set_logged_steps(logged_steps);
  request.clear_resets();
  request.clear_states();
  if (!resets && !states) return;
  for (const Row& row : rows_) {
    if (resets) request.add_resets(row.state.empty());
    if (!states) continue;
    std::string& state = *request.add_states();
    if (row.server_has_state || row.state.empty()) continue;
    state.assign(row.state, row.logged_steps == 0 ? sizeof(LogHeader) : 0);
  }
}

void Episodes::ReserveIn(EvaluateStepRequest& request) const {
  request.mutable_resets()->Reserve(static_cast<int>(rows_.size()));
  request.clear_states();
  for (const Row& row : rows_)
    request.add_states()->reserve(row.state.capacity());
}

bool Episodes::OnRefusal(const reflex::v1::StepError& error) {
  const bool lost =
      error.code() == static_cast<int>(absl::StatusCode::kNotFound);
  if (!lost && !error.has_expected_step()) return false;
  Row& row = rows_[error.row()];
  const bool changes = (row.server_has_state && !row.state.empty()) ||
                       error.expected_step() > row.number;
  row.server_has_state = false;
  row.number = std::max(row.number, error.expected_step());
  return changes;
}

void Episodes::OnNewStream() {
  for (Row& row : rows_) row.server_has_state = false;
}

bool Episodes::IsAnsweredBy(const EvaluateStepResponse& reply) const {
  const int size = static_cast<int>(rows_.size());
  if (reply.steps_size() != size) return false;
  const bool has_marks = reply.marks_size() == size;
  ReplyRows walk(reply);
  for (int i = 0; i < size; ++i) {
    const std::string* token = walk.TokenOf(i);
    if (walk.IsRefused(i)) continue;
    const Row& row = rows_[i];
    const bool can_log =
        has_marks && !row.state.empty() && row.logged_steps < kMaxLoggedSteps;
    if (reply.steps(i) != row.number ||
        (token == nullptr ? !can_log : token->empty()))
      return false;
  }
  return walk.has_seen_all();
}

void Episodes::Commit(const EvaluateStepRequest& request,
                      const EvaluateStepResponse& reply) {
  inputs_.clear();
  size_t input_bytes = 0;
  for (const reflex::v1::Tensor& input : request.inputs()) {
    inputs_.push_back(&input);
    input_bytes += (input.values_size() + input.raw().size()) * sizeof(float) /
                   rows_.size();
  }
  std::ranges::sort(inputs_, {}, &reflex::v1::Tensor::name);

  const bool has_marks = reply.marks_size() == std::ssize(rows_);
  ReplyRows walk(reply);
  for (uint32_t i = 0; i < rows_.size(); ++i) {
    Row& row = rows_[i];
    const std::string* token = walk.TokenOf(i);
    if (walk.IsRefused(i)) {
      row.Abandon();
      continue;
    }
    ++row.number;
    row.server_has_state = has_marks;
    if (has_marks) row.mark = reply.marks(static_cast<int>(i));
    token != nullptr ? KeepToken(row, *token, input_bytes) : Log(i);
  }
}

void Episodes::KeepToken(Row& row, const std::string& token,
                         size_t input_bytes) const {
  // With room for the longest log, and for the statistics that a later token
  // may carry, so that no later step allocates.
  if (row.state.capacity() < sizeof(LogHeader) + token.size()) {
    row.state.reserve(sizeof(LogHeader) + token.size() + 2 * input_bytes +
                      std::min({kMaxLoggedSteps * input_bytes, kMaxLogOfRow,
                                kMaxLogOfRequest / rows_.size()}));
  }
  const LogHeader header{.token_bytes = static_cast<uint32_t>(token.size()),
                         .first_mark = row.mark};
  row.state.assign(reinterpret_cast<const char*>(&header), sizeof(header));
  row.state.append(token);
  row.logged_steps = 0;
}

void Episodes::Log(size_t index) {
  Row& row = rows_[index];
  if (row.state.empty()) return;  // Only the load generator allows for this.
  for (const reflex::v1::Tensor* input : inputs_) {
    const size_t size = input->values_size() / rows_.size();
    row.state.append(
        reinterpret_cast<const char*>(input->values().data() + index * size),
        size * sizeof(float));
    const size_t pixels = input->raw().size() / rows_.size();
    for (size_t i = index * pixels; i < (index + 1) * pixels; ++i) {
      const float value = static_cast<uint8_t>(input->raw()[i]);
      row.state.append(reinterpret_cast<const char*>(&value), sizeof(value));
    }
  }
  ++row.logged_steps;
  char* const header = row.state.data();
  std::memcpy(header + offsetof(LogHeader, steps), &row.logged_steps, 4);
  std::memcpy(header + offsetof(LogHeader, last_mark), &row.mark, 4);
}

void Episodes::Abandon() {
  for (Row& row : rows_) row.Abandon();
}

}  // namespace reflexd::client
