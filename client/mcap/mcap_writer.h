#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/string_view.h"

namespace reflexd::mcap {

// Makes an MCAP file of Protobuf messages that share one schema. The file has
// the chunks, indexes and summary by which viewers seek. For one thread.
class Writer {
 public:
  using Labels = std::map<std::string, std::string>;

  // The format numbers channels in 16 bits.
  static constexpr size_t kMaxChannels = 65535;

  // `descriptors` is a serialized FileDescriptorSet that defines `type`.
  Writer(absl::string_view type, absl::string_view descriptors);

  void AddMetadata(absl::string_view name, const Labels& labels);
  // Channels are numbered from 0, in the order in which they are added.
  void AddChannel(absl::string_view topic, const Labels& labels);
  // `time` is in Unix nanoseconds, and is never before the last message's.
  void AddMessage(size_t channel, uint64_t time, absl::string_view message);

  std::string Finish() &&;

 private:
  // The messages of a chunk, or of the file.
  struct Span {
    uint64_t messages = 0;
    uint64_t first_time = 0;
    uint64_t last_time = 0;

    void Add(uint64_t time) {
      if (messages++ == 0) first_time = time;
      last_time = time;
    }
  };

  void FinishChunk();
  std::string StatisticsRecord() const;

  std::string file_;
  Span all_;
  std::vector<uint64_t> channel_messages_;
  uint32_t chunks_ = 0;
  uint32_t metadata_records_ = 0;

  std::string chunk_;
  Span in_chunk_;
  // For each channel in the chunk, the times and places of its messages.
  std::map<uint16_t, std::string> message_indexes_;

  // The summary's records, by opcode, since each kind must lie together.
  std::map<uint8_t, std::string> summary_;
};

}  // namespace reflexd::mcap
