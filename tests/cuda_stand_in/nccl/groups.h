// Calls between ncclGroupStart and ncclGroupEnd are launched together, at the end. Any other is a group of one.
#pragma once

#include "nccl/communicator.h"
#include "nccl/messages.h"

namespace stand_in {

struct Collective {
  Communicator* comm;
  cudaStream_t stream;
  Task run;
};

void submit(Collective collective);
void submit(const Message& message);

}  // namespace stand_in
