#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "reflex/v1/inference.pb.h"

namespace reflexd::client {

// The robots' side of the step table: what to send so that each one's step runs
// on the state after the last step whose action it got, and on no other.
// tests/data/client_rules.json states the rules, for every client.
//
// That state is a token and the log of the steps since, and the mark is its
// name. Every request has the mark, which the server checks. The state is left
// out while the server is likely to hold it.
class Episodes {
 public:
  explicit Episodes(size_t rows);

  // From the next step on. Throws std::out_of_range.
  void Reset(size_t row) { rows_.at(row).wants_reset = true; }
  void Reset();

  // Of the last step whose action the robot got.
  uint32_t mark(size_t row) const { return rows_[row].mark; }

  // Each step begins with this, and ends with Commit or Abandon.
  void Begin();
  // Sets the numbers, resets, marks and states, and asks for tokens.
  void WriteTo(reflex::v1::EvaluateStepRequest& request) const;
  // Makes room there for all that WriteTo may ever write.
  void ReserveIn(reflex::v1::EvaluateStepRequest& request) const;

  // A row was refused. Returns whether to send the request again.
  bool OnRefusal(const reflex::v1::StepError& error);
  // The stream broke, and the step will be sent again on another.
  void OnNewStream();

  // Whether `reply` gives each row its step's number and a way to its new
  // state.
  bool IsAnsweredBy(const reflex::v1::EvaluateStepResponse& reply) const;
  // The rows that the reply refuses are abandoned.
  void Commit(const reflex::v1::EvaluateStepRequest& request,
              const reflex::v1::EvaluateStepResponse& reply);
  void Abandon();

 private:
  struct Row {
    void Abandon() {
      ++number;
      server_has_state = false;
    }

    uint64_t number = 0;
    // The log's header, the token and the log. Empty at an episode's start.
    std::string state;
    uint32_t logged_steps = 0;
    uint32_t mark = 0;
    bool server_has_state = false;
    bool wants_reset = false;
  };

  void KeepToken(Row& row, const std::string& token, size_t input_bytes) const;
  void Log(size_t row);

  std::vector<Row> rows_;
  std::vector<const reflex::v1::Tensor*> inputs_;  // By name.
};

}  // namespace reflexd::client
