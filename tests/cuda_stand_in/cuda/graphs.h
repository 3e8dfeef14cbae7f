// A graph is the list of tasks that its streams were given during a capture. A launch enqueues them again.
#pragma once

#include <vector>

#include "cuda/streams.h"

namespace stand_in {

struct Graph {
  // From now until the capture ends, that stream's tasks come here.
  void include(Stream& stream);

  unsigned long long id = 0;
  cudaStreamCaptureMode mode = cudaStreamCaptureModeGlobal;
  std::atomic<bool> is_invalidated{false};
  std::vector<Stream*> streams;
  std::vector<Task> tasks;
};

// A process captures one graph at a time.
Graph* capture_in_progress();

// A capture in global mode forbids some calls in every thread that has not opted out. Such a call fails, and
// makes the capture fail too.
bool permit_unsafe_call();

}  // namespace stand_in
