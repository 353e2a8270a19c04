// Runs a kernel's parallel loops on the threads of an OpenMP runtime that the process has already.

#include <stdint.h>

typedef struct { void* barrier; int32_t tasks; } Team;
typedef int (*Task)(int task, Team* team, void* closure);
typedef struct { Task task; void* closure; int failed; } Launch;

// Whoever loads this file fills them in.
void (*GOMP_parallel_)(void (*body)(void*), void* data, unsigned threads, unsigned flags);
int (*omp_get_thread_num_)(void);
int (*omp_get_num_threads_)(void);
void (*TVMFFIErrorSetRaisedFromCStr_)(const char* kind, const char* message);

static void one_task(void* data) {
  Launch* launch = data;
  Team team = {0, omp_get_num_threads_()};
  if (launch->task(omp_get_thread_num_(), &team, launch->closure)) {
    __atomic_store_n(&launch->failed, 1, __ATOMIC_RELAXED);
  }
}

int parallel_launch(Task task, void* closure, int tasks) {
  Launch launch = {task, closure, 0};
  GOMP_parallel_(one_task, &launch, tasks, 0);
  // A task's own error stays in its thread. Index checks raise only once the loop has ended.
  if (launch.failed) TVMFFIErrorSetRaisedFromCStr_("MemoryError", "a kernel's thread got no scratch memory");
  return -launch.failed;
}
