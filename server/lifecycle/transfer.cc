#include "server/lifecycle/transfer.h"

#include <sys/mman.h>

namespace reflexd {

absl::Status MemoryBudget::Share::Grow(int64_t bytes) {
  if (budget_.left_.fetch_sub(bytes) >= bytes) {
    bytes_ += bytes;
    return absl::OkStatus();
  }
  budget_.left_ += bytes;
  return absl::ResourceExhaustedError(
      "too much is being uploaded and downloaded at once; try again when the "
      "others have finished");
}

GrowingBuffer::~GrowingBuffer() {
  if (data_ != nullptr) munmap(data_, capacity_);
}

absl::Status GrowingBuffer::Append(absl::string_view piece) {
  if (size_ + piece.size() > capacity_) {
    // Pages cost nothing until they are written.
    const size_t capacity = 2 * (size_ + piece.size());
    void* grown = data_ == nullptr
                      ? mmap(nullptr, capacity, PROT_READ | PROT_WRITE,
                             MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0)
                      : mremap(data_, capacity_, capacity, MREMAP_MAYMOVE);
    if (grown == MAP_FAILED) {
      return absl::ResourceExhaustedError("out of memory for the upload");
    }
    data_ = static_cast<char*>(grown);
    capacity_ = capacity;
  }
  size_ += piece.copy(data_ + size_, piece.size());
  return absl::OkStatus();
}

}  // namespace reflexd
