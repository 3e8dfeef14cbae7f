// Moving messages through channels, and the collectives that NCCL makes of messages.
#include "nccl/messages.h"

#include <algorithm>
#include <cstring>
#include <iterator>
#include <set>

#include "nccl/groups.h"
#include "nccl/reductions.h"

namespace stand_in {
namespace {

bool is_send(const Message& message) { return message.direction == Direction::kSend; }

Channel& channel_of(const Message& message) {
  auto& channels = message.comm->shared->channels;
  const int rank = message.comm->rank;
  return is_send(message) ? channels[rank][message.peer] : channels[message.peer][rank];
}

// As in NCCL, the first use of a direction blocks the host until the peer uses it too.
void connect(const std::vector<Message>& messages) {
  for (const Message& message : messages) {
    Channel& channel = channel_of(message);
    (is_send(message) ? channel.has_sender : channel.has_receiver) = true;
  }
  for (const Message& message : messages) {
    const Channel& channel = channel_of(message);
    message.comm->wait_until([&] { return channel.has_sender && channel.has_receiver; });
  }
}

// These two return how many bytes they moved, which is 0 if they must wait for the peer.
size_t write_slot(Channel& channel, const Message& message) {
  if (channel.slots_written - channel.slots_read == Channel::kSlots) return 0;
  Channel::Slot& slot = channel.slots[channel.slots_written % Channel::kSlots];
  const size_t bytes = slot.bytes = std::min(message.bytes, sizeof slot.data);
  std::memcpy(slot.data, message.data, bytes);
  channel.slots_written++;
  return bytes;
}

size_t read_slot(Channel& channel, const Message& message) {
  if (channel.slots_written == channel.slots_read) return 0;
  const Channel::Slot& slot = channel.slots[channel.slots_read % Channel::kSlots];
  const size_t bytes = std::min(message.bytes, slot.bytes);
  std::memcpy(message.data, slot.data, bytes);
  channel.slots_read++;
  return bytes;
}

// Moves a slot of the first unfinished message to and from each peer. Returns whether any could be moved.
bool advance(std::vector<Message>& messages) {
  std::set<std::pair<Direction, int>> served;
  bool has_moved = false;
  for (Message& message : messages) {
    if (message.bytes == 0 || !served.emplace(message.direction, message.peer).second) continue;
    const size_t moved = (is_send(message) ? write_slot : read_slot)(channel_of(message), message);
    message.data += moved;
    message.bytes -= moved;
    has_moved |= moved > 0;
  }
  return has_moved;
}

// Takes a copy, as a graph transfers the same messages again.
void transfer(const Communicator& comm, std::vector<Message> messages) {
  const auto is_unfinished = [](const Message& message) { return message.bytes > 0; };
  while (std::any_of(messages.begin(), messages.end(), is_unfinished)) {
    if (!comm.wait_until([&] { return advance(messages); })) return;
  }
}

ncclResult_t post(Direction direction, const void* data, size_t bytes, int peer, ncclComm_t comm,
                  cudaStream_t stream) {
  if (!comm->has_rank(peer)) return ncclInvalidArgument;
  submit(Message{comm, stream, direction, peer, static_cast<char*>(const_cast<void*>(data)), bytes});
  return ncclSuccess;
}

}  // namespace

void launch_together(const std::vector<Message>& messages) {
  connect(messages);
  std::set<Communicator*> launched;
  for (const Message& first : messages) {
    Communicator* comm = first.comm;
    if (!launched.insert(comm).second) continue;
    std::vector<Message> batch;
    std::copy_if(messages.begin(), messages.end(), std::back_inserter(batch),
                 [comm](const Message& message) { return message.comm == comm; });
    comm->launch(first.stream, [comm, batch] { transfer(*comm, batch); });
  }
}

}  // namespace stand_in

using namespace stand_in;

ncclResult_t ncclSend(const void* data, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return post(Direction::kSend, data, count * size_of(type), peer, comm, stream);
}

ncclResult_t ncclRecv(void* data, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return post(Direction::kReceive, data, count * size_of(type), peer, comm, stream);
}

ncclResult_t ncclAlltoAll(const void* input, void* output, size_t count, ncclDataType_t type, ncclComm_t comm,
                          cudaStream_t stream) {
  const size_t bytes = count * size_of(type);
  ncclGroupStart();
  for (int peer = 0; peer < comm->size; peer++) {
    ncclSend(static_cast<const char*>(input) + peer * bytes, count, type, peer, comm, stream);
    ncclRecv(static_cast<char*>(output) + peer * bytes, count, type, peer, comm, stream);
  }
  return ncclGroupEnd();
}

ncclResult_t ncclGather(const void* input, void* output, size_t count, ncclDataType_t type, int root,
                        ncclComm_t comm, cudaStream_t stream) {
  if (!comm->has_rank(root)) return ncclInvalidArgument;
  const size_t bytes = count * size_of(type);
  ncclGroupStart();
  ncclSend(input, count, type, root, comm, stream);
  if (comm->rank == root) {
    for (int peer = 0; peer < comm->size; peer++) {
      ncclRecv(static_cast<char*>(output) + peer * bytes, count, type, peer, comm, stream);
    }
  }
  return ncclGroupEnd();
}
