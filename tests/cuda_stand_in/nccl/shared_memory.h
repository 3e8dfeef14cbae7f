// The memory that a communicator's ranks share. It has no name in any folder, so it goes with the last process
// that uses it, however that ends. It starts as zeros, and only the pages that are touched take up room.
#pragma once

#include <sys/types.h>

#include <atomic>
#include <cstddef>

namespace stand_in {

constexpr int kMaxRanks = 8;
constexpr size_t kMaxBytesPerCollective = 64 << 20;

// Where other processes find the memory: an open file of the process that made it. A ncclUniqueId holds one.
struct Address {
  pid_t pid;
  int descriptor;
  ino_t inode;
};

// One direction between two ranks. A send that fits in its slots ends without a receive, as in NCCL.
struct Channel {
  static constexpr int kSlots = 8;
  struct Slot {
    size_t bytes;
    char data[64 << 10];
  };

  std::atomic<bool> has_sender, has_receiver;
  std::atomic<long> slots_written, slots_read;
  Slot slots[kSlots];
};

struct SplitRequest {
  int color, key;
  Address memory;  // for the new communicator, should this rank become its first
};

// What one rank tells the others. It fills in the plain fields, and then sets the atomic that follows them.
struct Member {
  size_t host;
  int gpu;
  std::atomic<bool> has_joined;

  SplitRequest split_requests[2];  // used in turn: a rank can be one split ahead of another
  std::atomic<long> splits_requested;

  std::atomic<long> signature;
  alignas(16) char contribution[kMaxBytesPerCollective];
  std::atomic<long> collectives_entered, collectives_left;
};

struct SharedMemory {
  Member members[kMaxRanks];
  Channel channels[kMaxRanks][kMaxRanks];  // by sender, then by receiver
};

Address create_shared_memory();
// Null if the process that made it is gone.
SharedMemory* map_shared_memory(const Address& address);
// Closes the file, if this process made it. Those who have mapped the memory keep it.
void withdraw(const Address& address);

}  // namespace stand_in
