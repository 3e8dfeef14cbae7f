// Forming, splitting and ending communicators, and launching calls on them.
#include "nccl/communicator.h"

#include <algorithm>
#include <cstring>
#include <string_view>
#include <vector>

#include "cuda/devices.h"

using namespace stand_in;

namespace {

std::atomic<const char*> last_error{""};

bool are_links_broken() {
  const char* setting = std::getenv("STAND_IN_BROKEN_LINKS");
  return setting && std::string_view(setting) == "1";
}

// Ranks with different NCCL_HOSTIDs count as being on different machines, and so may share a GPU.
size_t this_host() {
  const char* name = std::getenv("NCCL_HOSTID");
  return std::hash<std::string_view>()(name ? name : "");
}

bool has_duplicate_gpu(const Communicator& comm) {
  for (int rank = 0; rank < comm.size; rank++) {
    for (int earlier = 0; earlier < rank; earlier++) {
      const Member &one = comm.member(rank), &other = comm.member(earlier);
      if (one.host == other.host && one.gpu == other.gpu) return true;
    }
  }
  return false;
}

// Blocks until every rank has come.
ncclResult_t join(Communicator& comm, Address address, size_t host, int gpu) {
  comm.shared = map_shared_memory(address);
  if (!comm.shared) {
    comm.wait_until([] { return false; });  // the first rank has died or given up
    return ncclInternalError;
  }
  comm.self().host = host;
  comm.self().gpu = gpu;
  comm.self().has_joined = true;
  const bool all_came = comm.wait_for_every_member([](const Member& member) { return member.has_joined.load(); });
  if (comm.rank == 0) withdraw(address);
  if (!all_came) return ncclInternalError;
  if (has_duplicate_gpu(comm)) {
    last_error = "Multiple Ranks are using the same GPU/Partition.";
    return ncclInvalidUsage;
  }
  return ncclSuccess;
}

// Blocks until every rank of the parent has asked for the split. Returns their requests, or none after an abort.
std::vector<SplitRequest> exchange(Communicator& parent, const SplitRequest& own) {
  const long number = parent.self().splits_requested + 1;
  parent.self().split_requests[number % 2] = own;
  parent.self().splits_requested = number;
  std::vector<SplitRequest> requests;
  if (parent.wait_for_every_member([&](const Member& member) { return member.splits_requested >= number; })) {
    for (int rank = 0; rank < parent.size; rank++) {
      requests.push_back(parent.member(rank).split_requests[number % 2]);
    }
  }
  return requests;
}

// The parent's ranks that asked for this color, in the order of their new ranks.
std::vector<int> ranks_with_color(const std::vector<SplitRequest>& requests, int color) {
  std::vector<int> ranks;
  for (size_t rank = 0; rank < requests.size(); rank++) {
    if (requests[rank].color == color) ranks.push_back(rank);
  }
  std::stable_sort(ranks.begin(), ranks.end(), [&](int a, int b) { return requests[a].key < requests[b].key; });
  return ranks;
}

}  // namespace

void ncclComm::launch(cudaStream_t handle, Task call) {
  if (size > 1 && are_links_broken()) call = [this] { wait_until([] { return false; }); };
  Stream& stream = Stream::of(handle);
  if (stream.capture) {  // a graph may be replayed at any time, so its calls take no turn
    stream.enqueue([this, call] {
      if (!is_aborted) call();
    });
    return;
  }
  const bool cannot_block = size == 1 && is_idle();
  Task in_turn = [this, call = std::move(call), turn = calls_launched_++] {
    if (wait_until([&] { return calls_ended_ >= turn; })) call();
    calls_ended_++;
  };
  if (cannot_block) {
    stream.run_or_enqueue(std::move(in_turn));
  } else {
    stream.enqueue(std::move(in_turn));
  }
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  const Address address = create_shared_memory();
  *id = {};
  std::memcpy(id->internal, &address, sizeof address);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* result, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  if (size > kMaxRanks) {
    give_up("a communicator of " + std::to_string(size) + " ranks is past the limit of " +
            std::to_string(kMaxRanks));
  }
  if (rank < 0 || rank >= size) return ncclInvalidArgument;
  Address address;
  std::memcpy(&address, id.internal, sizeof address);
  Communicator* comm = *result = new Communicator(rank, size);
  const size_t host = this_host();
  const int gpu = gpu_of(current_device());
  if (!config || config->blocking != 0) return join(*comm, address, host, gpu);
  comm->state = ncclInProgress;
  std::thread([=] { comm->state = join(*comm, address, host, gpu); }).detach();
  return ncclInProgress;
}

ncclResult_t ncclCommInitRank(ncclComm_t* result, int size, ncclUniqueId id, int rank) {
  return ncclCommInitRankConfig(result, size, id, rank, nullptr);
}

// Blocks every rank of the parent, also one that joins nothing, and also if the parent is non-blocking.
ncclResult_t ncclCommSplit(ncclComm_t parent, int color, int key, ncclComm_t* result, ncclConfig_t*) {
  *result = nullptr;
  const Address offered = create_shared_memory();
  const auto requests = exchange(*parent, {color, key, offered});
  if (requests.empty() || color < 0) {
    withdraw(offered);
    return requests.empty() ? ncclInternalError : ncclSuccess;
  }
  const auto ranks = ranks_with_color(requests, color);
  const int new_rank = std::find(ranks.begin(), ranks.end(), parent->rank) - ranks.begin();
  if (new_rank != 0) withdraw(offered);
  *result = new Communicator(new_rank, ranks.size());
  return join(**result, requests[ranks.front()].memory, parent->self().host, parent->self().gpu);
}

// Cancels this rank's calls. Its peers are not told.
ncclResult_t ncclCommAbort(ncclComm_t comm) {
  if (comm) comm->is_aborted = true;
  return ncclSuccess;
}

ncclResult_t ncclCommRevoke(ncclComm_t comm, int /*flags*/) { return ncclCommAbort(comm); }

// Waits for this rank's calls, but not for its peers.
ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  spin_until([comm] { return comm->is_idle() || comm->is_aborted; });
  return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) { return comm ? ncclCommFinalize(comm) : ncclSuccess; }

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  *state = comm ? comm->state.load() : ncclSuccess;
  return ncclSuccess;
}

ncclResult_t ncclCommCount(const ncclComm_t comm, int* size) {
  *size = comm->size;
  return ncclSuccess;
}

ncclResult_t ncclCommUserRank(const ncclComm_t comm, int* rank) {
  *rank = comm->rank;
  return ncclSuccess;
}

// Registering a buffer only makes NCCL faster.
ncclResult_t ncclCommRegister(const ncclComm_t, void* buffer, size_t /*bytes*/, void** handle) {
  *handle = buffer;
  return ncclSuccess;
}

ncclResult_t ncclCommDeregister(const ncclComm_t, void* /*handle*/) { return ncclSuccess; }

ncclResult_t ncclGetVersion(int* version) {
  *version = NCCL_VERSION_CODE;
  return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t) { return "an error of the NCCL stand-in"; }
const char* ncclGetLastError(ncclComm_t) { return last_error; }
