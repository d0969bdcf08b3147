#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "core/graph/tensor.h"
#include "server/lifecycle/catalog.h"

namespace reflexd {

// Numbers in the type that they were sent in, since a float would round step
// numbers and times.
struct UploadedArray {
  Shape shape;
  api::DataType dtype = api::DATA_TYPE_FLOAT32;
  std::string bytes;

  double Real(int64_t index) const;
  // -1 for a value that is no whole number.
  int64_t Integer(int64_t index) const;
  // Fills `values` with the elements from number `first` on.
  void Read(int64_t first, absl::Span<float> values) const;
};

// Takes memory for a replay, or says how to need less.
absl::Status TakeReplayMemory(MemoryBudget::Share& share, int64_t bytes);

// Joins the pieces of named arrays, within a share of memory.
class UploadedArrays {
 public:
  explicit UploadedArrays(MemoryBudget::Share& share) : share_(share) {}

  absl::Status Add(const api::Tensor& piece);
  absl::Status CheckWhole() const;
  // Null if there is none.
  const UploadedArray* Find(const std::string& name) const;

 private:
  absl::StatusOr<UploadedArray> Start(const api::Tensor& piece);

  MemoryBudget::Share& share_;
  std::map<std::string, UploadedArray> arrays_;
};

}  // namespace reflexd
