#include "server/training/datasets.h"

#include <algorithm>
#include <ctime>
#include <utility>

#include "core/base/entropy.h"
#include "core/base/sha256.h"
#include "core/base/status.h"
#include "core/base/text.h"
#include "core/graph/builder.h"
#include "server/training/training_settings.h"

namespace reflexd {
namespace {

constexpr char kDatasetKind[] = "dataset";
constexpr int64_t kMaxArrayValues = int64_t{1} << 40;

absl::Status NoSuchDataset(const std::string& id) {
  return absl::NotFoundError(
      absl::StrFormat("there is no dataset %s; upload it again", Quote(id)));
}

// The shape of a port's array for one row, if `name` is a port's.
Shape RowShapeOf(absl::string_view name, const Graph& graph,
                 const std::vector<Loss::Target>& targets) {
  for (const Port& port : graph.inputs()) {
    if (port.name == name) return graph.shape(port.value);
  }
  for (const Loss::Target& target : targets) {
    if (target.name == name) return target.shape;
  }
  return {};
}

}  // namespace

absl::Status ArrayCollector::Add(const InputTensor& piece) {
  const std::string name(piece.name);
  auto found = arrays_.find(name);
  if (found == arrays_.end()) {
    if (name.empty() || std::ssize(name) > kMaxNameBytes) {
      return Invalid("each array needs its port's name, of up to %d bytes",
                     kMaxNameBytes);
    }
    if (arrays_.size() == kMaxArrays)
      return Invalid("there are more than %d arrays", kMaxArrays);
    if (piece.shape.empty())
      return Invalid("array %s needs a shape", Quote(name));
    if (std::ranges::count(piece.shape, 0) > 0) {
      return Invalid("array %s has no rows: its shape is %s", Quote(name),
                     ShapeText(piece.shape));
    }
    // A row may have all the axes that a value can.
    const auto leading = piece.shape.subspan(0, 2);
    ASSIGN_OR_RETURN(const int64_t rows,
                     Within("array " + Quote(name),
                            CheckedElementCount(leading, kMaxArrayValues)));
    ASSIGN_OR_RETURN(
        const int64_t size,
        Within("array " + Quote(name),
               CheckedElementCount(piece.shape.subspan(leading.size()),
                                   kMaxArrayValues / rows)));
    RETURN_IF_ERROR(
        TakeTrainingMemory(share_, rows * size * int64_t{sizeof(float)}));
    found =
        arrays_.emplace(name, Tensor{{piece.shape.begin(), piece.shape.end()}})
            .first;
    found->second.values.reserve(rows * size);
  } else if (!piece.shape.empty()) {
    return Invalid("array %s is given twice; only its first piece has a shape",
                   Quote(name));
  }
  Tensor& array = found->second;
  if (std::ssize(array.values) + std::ssize(piece.values) >
      ElementCount(array.shape)) {
    return Invalid("array %s has more values than its shape %s holds",
                   Quote(name), ShapeText(array.shape));
  }
  const size_t filled = array.values.size();
  array.values.resize(filled + piece.values.size());
  piece.values.CopyTo(array.values.data() + filled);
  return absl::OkStatus();
}

absl::StatusOr<Arrays> ArrayCollector::Finish() && {
  if (arrays_.empty())
    return Invalid("the data has no arrays; send one for each port");
  for (const auto& [name, array] : arrays_) {
    if (std::ssize(array.values) == ElementCount(array.shape)) continue;
    return Invalid("array %s has %d values, too few for its shape %s",
                   Quote(name), array.values.size(), ShapeText(array.shape));
  }
  return std::move(arrays_);
}

absl::StatusOr<Arrays> ArraysOfBatch(absl::Span<const InputTensor> tensors,
                                     const Graph& graph, const Loss& loss,
                                     MemoryBudget::Share& share) {
  ASSIGN_OR_RETURN(const auto targets, loss.TargetsOf(graph));
  const Port& first = graph.inputs()[0];
  const auto leader = std::ranges::find(tensors, absl::string_view(first.name),
                                        &InputTensor::name);
  const int64_t rows = leader == tensors.end() ? 0
                                               : std::ssize(leader->values) /
                                                     graph.size(first.value);
  ArrayCollector collector(share);
  for (InputTensor tensor : tensors) {
    Shape shape = RowShapeOf(tensor.name, graph, targets);
    if (tensor.shape.empty() && graph.states().empty()) {
      const int64_t count = std::ssize(tensor.values);
      shape.insert(shape.begin(), rows);
      // Class numbers have no last axis, and what fits nothing is told so
      // later.
      if (ElementCount(shape) != count) shape.pop_back();
      if (shape.empty() || ElementCount(shape) != count) shape = {count};
      tensor.shape = shape;
    }
    RETURN_IF_ERROR(collector.Add(tensor));
  }
  return std::move(collector).Finish();
}

std::string DigestOf(const Arrays& arrays) {
  Sha256 hash;
  for (const auto& [name, array] : arrays) {
    hash.Update(
        absl::StrFormat("%d:%s%s", name.size(), name, ShapeText(array.shape)));
    hash.Update(ViewOfBytes(array.values));
  }
  return hash.FinishHex();
}

std::string RandomId(const char* prefix) {
  return absl::StrFormat("%s-%012x", prefix, FreshBits() >> 16);
}

absl::StatusOr<api::Dataset> Datasets::Add(const Arrays& arrays,
                                           const std::string& request_id) {
  const RequestKey key{request_id, DigestOf(arrays)};
  api::Dataset dataset;
  ASSIGN_OR_RETURN(const bool applied, WasApplied(store_, key, &dataset));
  if (applied) return dataset;
  ASSIGN_OR_RETURN(const auto held, store_.ReadObjects(kDatasetKind));
  if (held.size() >= kMaxDatasets) {
    return absl::ResourceExhaustedError(absl::StrFormat(
        "the server holds %d datasets, which is the limit; delete some",
        kMaxDatasets));
  }
  dataset.set_id(RandomId("data"));
  dataset.set_sha256(key.sha256);
  dataset.mutable_created()->set_seconds(std::time(nullptr));
  std::vector<absl::string_view> data;
  for (const auto& [name, array] : arrays) {
    api::Tensor& listed = *dataset.add_arrays();
    listed.set_name(name);
    listed.mutable_shape()->Assign(array.shape.begin(), array.shape.end());
    data.push_back(ViewOfBytes(array.values));
    dataset.set_bytes(dataset.bytes() + data.back().size());
  }
  const absl::Status status = store_.PutObject({kDatasetKind, dataset.id()},
                                               dataset.SerializeAsString(),
                                               data, key.ToReceipt(&dataset));
  // The first copy of the request may have been at work on another replica.
  if (status.ok() || WasApplied(store_, key, &dataset).value_or(false))
    return dataset;
  return status;
}

absl::StatusOr<api::Dataset> Datasets::Find(const std::string& id) const {
  const absl::StatusOr<std::string> record =
      store_.ReadObject({kDatasetKind, id});
  if (absl::IsNotFound(record.status())) return NoSuchDataset(id);
  RETURN_IF_ERROR(record.status());
  api::Dataset dataset;
  RETURN_IF_ERROR(ParseRecord(*record, dataset));
  return dataset;
}

absl::StatusOr<std::vector<api::Dataset>> Datasets::List() const {
  ASSIGN_OR_RETURN(const auto records, store_.ReadObjects(kDatasetKind));
  std::vector<api::Dataset> list;
  for (const auto& [id, record] : records)
    RETURN_IF_ERROR(ParseRecord(record, list.emplace_back()));
  std::ranges::stable_sort(
      list, {}, [](const api::Dataset& d) { return d.created().seconds(); });
  return list;
}

absl::StatusOr<Arrays> Datasets::Read(const std::string& id,
                                      MemoryBudget::Share& share) const {
  ASSIGN_OR_RETURN(const api::Dataset dataset, Find(id));
  RETURN_IF_ERROR(
      TakeTrainingMemory(share, static_cast<int64_t>(dataset.bytes())));
  Arrays arrays;
  std::vector<absl::Span<char>> parts;
  for (const api::Tensor& listed : dataset.arrays()) {
    Tensor& array = arrays[listed.name()] =
        Tensor::Filled({listed.shape().begin(), listed.shape().end()}, 0);
    parts.push_back(BytesOf(array.values));
  }
  RETURN_IF_ERROR(ReadObjectData(store_, {kDatasetKind, id}, parts));
  return arrays;
}

absl::Status Datasets::Remove(const std::string& id, const RequestKey& key) {
  RETURN_IF_ERROR(Find(id).status());
  return store_.RemoveObject({kDatasetKind, id}, key.ToReceipt());
}

absl::Status ReadObjectData(Store& store, const ObjectKey& key,
                            absl::Span<const absl::Span<char>> parts) {
  std::string chunk;
  absl::string_view unread;
  int64_t index = 0;
  for (absl::Span<char> part : parts) {
    while (!part.empty()) {
      if (unread.empty()) {
        ASSIGN_OR_RETURN(
            chunk, Within(absl::StrFormat("%s %s", key.kind, Quote(key.id)),
                          store.ReadObjectChunk(key, index++)));
        unread = chunk;
      }
      const size_t count = unread.copy(part.data(), part.size());
      unread.remove_prefix(count);
      part.remove_prefix(count);
    }
  }
  return absl::OkStatus();
}

}  // namespace reflexd
