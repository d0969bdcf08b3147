#pragma once

#include <functional>
#include <string>
#include <vector>

#include "server/lifecycle/catalog.h"

namespace reflexd {

// A recording on its way out, as a dataset. Used by one thread at a time.
class RecordingDownload {
 public:
  RecordingDownload(const Dispatcher& dispatcher, MemoryBudget& transfers)
      : dispatcher_(dispatcher), share_(transfers) {}

  // Fills in the next message, or returns false after the last.
  absl::StatusOr<bool> Next(const api::DownloadRecordingRequest& request,
                            api::DownloadRecordingResponse& message);

 private:
  // A place in the arrays. Padding has no row.
  struct Cell {
    const Recorder::Row* row = nullptr;
    int64_t session = -1;
    bool reset = false;
  };

  struct Column {
    std::string name;
    Shape row_shape;
    api::DataType dtype;
    std::function<void(const Cell&, std::string&)> append;
  };

  absl::Status Start(const std::string& model);
  void LayOut(bool recurrent);
  void ListArrays(const Recorder::Ports& ports);

  const Dispatcher& dispatcher_;
  MemoryBudget::Share share_;
  Recorder::Rows rows_;
  std::vector<absl::string_view> sessions_;
  Shape leading_;
  std::vector<Cell> cells_;
  std::vector<Column> arrays_;
  // What has been sent.
  size_t array_ = 0;
  size_t cell_ = 0;
  size_t byte_ = 0;  // Of that cell's.
  size_t session_ = 0;
};

}  // namespace reflexd
