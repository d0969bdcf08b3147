#pragma once

#include <cstdint>
#include <string>

#include "core/train/dataset.h"
#include "server/lifecycle/catalog.h"

namespace reflexd {

inline constexpr size_t kMaxDatasets = 1000;
inline constexpr size_t kMaxArrays = 1024;

// Joins the pieces of named arrays, within a share of the training memory.
class ArrayCollector {
 public:
  explicit ArrayCollector(MemoryBudget::Share& share) : share_(share) {}

  absl::Status Add(const InputTensor& piece);
  // Refuses an array that is not whole.
  absl::StatusOr<Arrays> Finish() &&;

 private:
  MemoryBudget::Share& share_;
  Arrays arrays_;
};

// One batch that came in one message. An array of a model without state may
// leave its shape out.
absl::StatusOr<Arrays> ArraysOfBatch(absl::Span<const InputTensor> tensors,
                                     const Graph& graph, const Loss& loss,
                                     MemoryBudget::Share& share);

std::string DigestOf(const Arrays& arrays);

// "<prefix>-" and twelve random hex digits.
std::string RandomId(const char* prefix);

// The uploaded datasets. Thread-safe, and slow.
class Datasets {
 public:
  explicit Datasets(Store& store) : store_(store) {}

  // Sent again with its `request_id`, the same data gets the same dataset.
  absl::StatusOr<api::Dataset> Add(const Arrays& arrays,
                                   const std::string& request_id = "");
  absl::StatusOr<api::Dataset> Find(const std::string& id) const;
  absl::StatusOr<std::vector<api::Dataset>> List() const;
  absl::StatusOr<Arrays> Read(const std::string& id,
                              MemoryBudget::Share& share) const;
  absl::Status Remove(const std::string& id, const RequestKey& key = {});

 private:
  Store& store_;
};

// Fills each of `parts`, in order, from an object's data.
absl::Status ReadObjectData(Store& store, const ObjectKey& key,
                            absl::Span<const absl::Span<char>> parts);

template <typename T>
absl::Span<char> BytesOf(T& values) {
  return {reinterpret_cast<char*>(values.data()),
          values.size() * sizeof(values[0])};
}

template <typename T>
absl::string_view ViewOfBytes(const T& values) {
  return {reinterpret_cast<const char*>(values.data()),
          values.size() * sizeof(values[0])};
}

}  // namespace reflexd
