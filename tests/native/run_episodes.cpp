// Runs an episode kernel: run_episodes LIBRARY MEMORY ADDRESS GROUPS.
// The file MEMORY is mapped at ADDRESS. It begins with the job, whose pointers lead into it.
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>

int main(int, char** arguments) {
  void* library = dlopen(arguments[1], RTLD_NOW);
  if (!library) return fprintf(stderr, "%s\n", dlerror()), 1;
  const auto play =
      reinterpret_cast<void (*)(const void*, int64_t)>(dlsym(library, "zogx_episodes"));

  const int file = open(arguments[2], O_RDWR);
  void* job = reinterpret_cast<void*>(atoll(arguments[3]));
  if (mmap(job, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0) != job) {
    return perror("the memory is not at its address"), 1;
  }
  for (int64_t group = 0; group < atoll(arguments[4]); ++group) play(job, group);
}
