// A stream is a thread that runs tasks in order. A task that never ends holds up all that follow it.
#pragma once

#include <cuda_runtime_api.h>

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>

namespace stand_in {

using Task = std::function<void()>;
struct Graph;
class Stream;

// A point in a stream's work: all that was enqueued up to some moment.
struct Mark {
  const Stream* stream = nullptr;
  long tasks_before = 0;

  bool is_reached() const;
};

class Stream {
 public:
  // The special handles, such as 0, mean the current device's default stream.
  static Stream& of(cudaStream_t handle);

  explicit Stream(int device) : device(device) {}

  // Returns at once, unless the queue is full. During a capture, the task goes to the graph and does not run.
  void enqueue(Task task);
  // For a task that cannot block. If the stream is idle, the caller runs it, which saves waking a thread.
  void run_or_enqueue(Task task);
  void synchronize() const;

  Mark end() const { return {this, enqueued_}; }
  long finished() const { return finished_; }

  const int device;
  std::atomic<Graph*> capture{nullptr};

 private:
  [[noreturn]] void run_tasks();

  std::mutex mutex_;
  std::condition_variable has_tasks_;
  std::deque<Task> queue_;
  std::atomic<long> enqueued_{0}, finished_{0};
};

}  // namespace stand_in
