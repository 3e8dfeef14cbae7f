// Collecting a thread's calls, and launching or dropping them when its outermost group ends.
#include "nccl/groups.h"

#include <utility>

namespace stand_in {
namespace {

struct Group {
  std::vector<Collective> collectives;
  std::vector<Message> messages;
};

thread_local int depth = 0;
thread_local Group pending;

void launch_unless_in_a_group() {
  if (depth > 0) return;
  Group group = std::exchange(pending, {});
  for (Collective& collective : group.collectives) {
    collective.comm->launch(collective.stream, std::move(collective.run));
  }
  launch_together(group.messages);
}

}  // namespace

void submit(Collective collective) {
  pending.collectives.push_back(std::move(collective));
  launch_unless_in_a_group();
}

void submit(const Message& message) {
  pending.messages.push_back(message);
  launch_unless_in_a_group();
}

}  // namespace stand_in

using namespace stand_in;

ncclResult_t ncclGroupStart() {
  depth++;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  if (depth == 0) return ncclInvalidUsage;
  depth--;
  launch_unless_in_a_group();
  return ncclSuccess;
}

// dist._time_estimator ends its group with this. NCCL then launches nothing, and connects no messages.
ncclResult_t ncclGroupSimulateEnd(ncclSimInfo_t* simulation) {
  constexpr float kMicrosecondsPerCall = 10;
  if (depth == 0) return ncclInvalidUsage;
  if (--depth > 0) return ncclSuccess;
  const Group dropped = std::exchange(pending, {});
  if (simulation) {
    simulation->estimatedTime = kMicrosecondsPerCall * (dropped.collectives.size() + dropped.messages.size());
  }
  return ncclSuccess;
}
