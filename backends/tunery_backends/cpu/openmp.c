// Runs a kernel's parallel loops on the threads of an OpenMP runtime that the process has already.

#include <stdint.h>

typedef struct { void* barrier; int32_t tasks; } Team;
typedef int (*Task)(int task, Team* team, void* closure);
typedef struct { Task task; void* closure; int failed; } Launch;

// Whoever loads this file fills them in.
void (*tunery_GOMP_parallel)(void (*body)(void*), void* data, unsigned threads, unsigned flags);
int (*tunery_omp_get_thread_num)(void);
int (*tunery_omp_get_num_threads)(void);
void (*tunery_TVMFFIErrorSetRaisedFromCStr)(const char* kind, const char* message);

static void one_task(void* data) {
  Launch* launch = (Launch*)data;
  Team team = {0, tunery_omp_get_num_threads()};
  if (launch->task(tunery_omp_get_thread_num(), &team, launch->closure)) {
    __atomic_store_n(&launch->failed, 1, __ATOMIC_RELAXED);
  }
}

#ifdef __cplusplus
extern "C"
#endif
int tunery_launch(Task task, void* closure, int tasks) {
  Launch launch = {task, closure, 0};
  tunery_GOMP_parallel(one_task, &launch, tasks, 0);
  // A task's own error stays in its thread. Index checks raise only once the loop has ended.
  if (launch.failed) tunery_TVMFFIErrorSetRaisedFromCStr("MemoryError", "a thread got no scratch memory");
  return -launch.failed;
}
