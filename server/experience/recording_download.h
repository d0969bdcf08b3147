#pragma once

#include <functional>
#include <string>
#include <vector>

#include "server/experience/recording.h"

namespace reflexd {

// A recording on its way out, as the arrays that training.proto lists. Used by
// one thread at a time.
class RecordingDownload {
 public:
  RecordingDownload(const Recordings& recordings, const Catalog& catalog,
                    MemoryBudget& transfers)
      : recordings_(recordings), catalog_(catalog), share_(transfers) {}

  // Fills in the next message, or returns false after the last.
  absl::StatusOr<bool> Next(const api::DownloadRecordingRequest& request,
                            api::DownloadRecordingResponse& message);

 private:
  // A place in the arrays. Padding has no step.
  struct Cell {
    const RecordedStep* step = nullptr;
    int32_t session = -1;
    int32_t state_index = -1;
    int32_t final_index = -1;
  };

  // The rows of some arrays.
  struct Table {
    Shape shape;
    std::vector<Cell> cells;
  };

  struct Column {
    std::string name;
    const Table* table;
    Shape row_shape;
    api::DataType dtype;
    std::function<void(const Cell&, std::string&)> append;
  };

  absl::Status Start(const api::DownloadRecordingRequest& request,
                     api::DownloadRecordingResponse& first);
  void LayOutByTime();
  void LayOutInColumns();
  void FillTables();

  void AddColumn(Column column);
  // A row that has too few values, or no step, is filled up with zeros.
  void AddFloats(
      const std::string& name, const Table& table, const Shape& shape,
      const std::function<absl::Span<const float>(const RecordedStep&)>&
          values);
  void AddPorts(const std::string& prefix, const Table& table,
                const std::vector<RecordedPorts::Port>& ports,
                absl::Span<const float> RecordedStep::*values);
  template <typename Number>
  void AddNumbers(const char* name, const Table& table,
                  Number (*number)(const Cell&));
  void AddFacts();
  void AddNoise();
  void AddOutcomes(const std::string& action_output);
  void AddStates();

  void FillPiece(api::Tensor& piece);

  const Recordings& recordings_;
  const Catalog& catalog_;
  MemoryBudget::Share share_;
  Recording recording_;
  Table rows_;
  Table finals_;
  Table states_;
  std::vector<Column> arrays_;
  // What has been sent.
  size_t array_ = 0;
  size_t cell_ = 0;
  std::string unsent_;  // Of the cells before `cell_`.
  size_t session_ = 0;
};

}  // namespace reflexd
