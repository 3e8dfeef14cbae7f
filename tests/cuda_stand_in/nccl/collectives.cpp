// In a collective, each rank publishes its input, waits for all the others, and computes its own output.
//
// Calls that differ in kind, root or bytes never end. With NCCL their outcome is undefined, and often a hang.
// Like NCCL, this does not compare data types or reduce operations.
#include <cstring>

#include "nccl/groups.h"
#include "nccl/reductions.h"

using namespace stand_in;

namespace {

enum Kind { kAllReduce, kReduce, kReduceScatter, kBroadcast, kAllGather, kKindCount };

struct Call {
  Kind kind;
  size_t bytes;  // of one rank's contribution
  int root = 0;

  // Equal for two calls if they match.
  long signature() const { return (bytes * kKindCount + kind) * kMaxRanks + root; }
};

using Contribute = std::function<void(void* contribution)>;

void run(const Communicator& comm, Call call, const Contribute& contribute, const Task& compute_output) {
  Member& self = comm.self();
  const long number = self.collectives_entered + 1;
  contribute(self.contribution);
  self.signature = call.signature();
  self.collectives_entered = number;
  const auto is_in_this_call = [&](const Member& member) {
    return member.collectives_entered >= number && member.signature == call.signature();
  };
  if (!comm.wait_for_every_member(is_in_this_call)) return;
  compute_output();
  // The next call overwrites the contribution, so the others must have read it.
  self.collectives_left = number;
  comm.wait_for_every_member([&](const Member& member) { return member.collectives_left >= number; });
}

ncclResult_t issue(ncclComm_t comm, cudaStream_t stream, Call call, Contribute contribute, Task compute_output) {
  if (!comm->has_rank(call.root)) return ncclInvalidArgument;
  if (call.bytes > kMaxBytesPerCollective) {
    give_up("a collective of " + std::to_string(call.bytes) + " bytes a rank is past the limit of " +
            std::to_string(kMaxBytesPerCollective));
  }
  if (call.bytes == 0) return ncclSuccess;  // NCCL drops these too
  submit(Collective{comm, stream, [=] { run(*comm, call, contribute, compute_output); }});
  return ncclSuccess;
}

Contribute copy_of(const void* input, size_t bytes) {
  return [=](void* contribution) { std::memcpy(contribution, input, bytes); };
}

Contribute operand_of(const Reduction& reduction, const void* input, size_t count, ncclDataType_t type) {
  return [=](void* contribution) {
    std::memcpy(contribution, input, count * size_of(type));
    reduction.premultiply(contribution, count);
  };
}

}  // namespace

ncclResult_t ncclAllReduce(const void* input, void* output, size_t count, ncclDataType_t type,
                           ncclRedOp_t operation, ncclComm_t comm, cudaStream_t stream) {
  const Reduction reduction(type, operation);
  const Call call{kAllReduce, count * size_of(type)};
  return issue(comm, stream, call, operand_of(reduction, input, count, type),
               [=] { reduction.combine(*comm, 0, count, output); });
}

ncclResult_t ncclReduce(const void* input, void* output, size_t count, ncclDataType_t type, ncclRedOp_t operation,
                        int root, ncclComm_t comm, cudaStream_t stream) {
  const Reduction reduction(type, operation);
  const Call call{kReduce, count * size_of(type), root};
  return issue(comm, stream, call, operand_of(reduction, input, count, type), [=] {
    if (comm->rank == root) reduction.combine(*comm, 0, count, output);
  });
}

ncclResult_t ncclReduceScatter(const void* input, void* output, size_t output_count, ncclDataType_t type,
                               ncclRedOp_t operation, ncclComm_t comm, cudaStream_t stream) {
  const Reduction reduction(type, operation);
  const size_t input_count = output_count * comm->size;
  const Call call{kReduceScatter, input_count * size_of(type)};
  return issue(comm, stream, call, operand_of(reduction, input, input_count, type),
               [=] { reduction.combine(*comm, comm->rank * output_count, output_count, output); });
}

ncclResult_t ncclBroadcast(const void* input, void* output, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream) {
  const Call call{kBroadcast, count * size_of(type), root};
  const Contribute nothing = [](void*) {};
  return issue(comm, stream, call, comm->rank == root ? copy_of(input, call.bytes) : nothing,
               [=] { std::memcpy(output, comm->member(root).contribution, call.bytes); });
}

ncclResult_t ncclBcast(void* data, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                       cudaStream_t stream) {
  return ncclBroadcast(data, data, count, type, root, comm, stream);
}

ncclResult_t ncclAllGather(const void* input, void* output, size_t count, ncclDataType_t type, ncclComm_t comm,
                           cudaStream_t stream) {
  const Call call{kAllGather, count * size_of(type)};
  return issue(comm, stream, call, copy_of(input, call.bytes), [=] {
    for (int rank = 0; rank < comm->size; rank++) {
      std::memcpy(static_cast<char*>(output) + rank * call.bytes, comm->member(rank).contribution, call.bytes);
    }
  });
}
