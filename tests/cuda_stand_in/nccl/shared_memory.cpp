// Shared memory is a memfd, which the other ranks open through /proc.
#include "nccl/shared_memory.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>

#include "support.h"

namespace stand_in {
namespace {

[[noreturn]] void give_up_on(const std::string& action) {
  give_up("cannot " + action + " a communicator's shared memory: " + std::strerror(errno));
}

}  // namespace

Address create_shared_memory() {
  const int descriptor = memfd_create("nccl-stand-in", MFD_CLOEXEC);
  struct stat file;
  if (descriptor < 0 || ftruncate(descriptor, sizeof(SharedMemory)) != 0 || fstat(descriptor, &file) != 0) {
    give_up_on("create");
  }
  return {getpid(), descriptor, file.st_ino};
}

SharedMemory* map_shared_memory(const Address& address) {
  const auto path = "/proc/" + std::to_string(address.pid) + "/fd/" + std::to_string(address.descriptor);
  struct stat file;
  if (stat(path.c_str(), &file) != 0 || file.st_ino != address.inode) return nullptr;  // numbers are reused
  const int descriptor = open(path.c_str(), O_RDWR | O_CLOEXEC);
  if (descriptor < 0 && errno == ENOENT) return nullptr;
  if (descriptor < 0) give_up_on("open");
  void* memory = mmap(nullptr, sizeof(SharedMemory), PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
  if (memory == MAP_FAILED) give_up_on("map");
  close(descriptor);
  madvise(memory, sizeof(SharedMemory), MADV_DONTDUMP);  // a core dump would touch every page
  return static_cast<SharedMemory*>(memory);
}

void withdraw(const Address& address) {
  if (address.pid == getpid()) close(address.descriptor);
}

}  // namespace stand_in
