// Sends and receives. They match by their order in a channel, and have no tags.
#pragma once

#include <vector>

#include "nccl/communicator.h"

namespace stand_in {

enum class Direction { kSend, kReceive };

struct Message {
  Communicator* comm;
  cudaStream_t stream;
  Direction direction;
  int peer;
  // The part that has yet to be transferred.
  char* data;
  size_t bytes;
};

// A group's messages on one communicator advance side by side, so their order among peers does not matter.
void launch_together(const std::vector<Message>& messages);

}  // namespace stand_in
