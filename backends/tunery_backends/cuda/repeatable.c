// Runs NVRTC on a heap whose addresses are the same at every run.
// Usage: repeatable LIBNVRTC LIBNVRTC_BUILTINS OPTION... < source > cubin
#include <dlfcn.h>
#include <errno.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

// Far from where Linux puts a program, its libraries or its stack, even with 39-bit addresses.
#define HEAP ((char *)(1ULL << 36))
// What is allocated before the compile, such as paths, differs between machines, and stays below this.
#define START (HEAP + (1 << 26))
#define STEP (1 << 24)

// A block's size is a power of two. Its header lies just before what the caller gets.
struct header { char *block; size_t power; };
static char *next = HEAP, *end = HEAP, *spare[64], busy;

void *memalign(size_t alignment, size_t size) {
  if (alignment < sizeof(struct header)) alignment = sizeof(struct header);
  if ((size | alignment) >> 40) return NULL;
  size_t power = 64 - __builtin_clzll(size + alignment);
  while (__atomic_test_and_set(&busy, __ATOMIC_ACQUIRE)) {}
  char *block = spare[power];
  if (block) {
    spare[power] = *(char **)block;
  } else {
    block = next;
    for (next += 1ULL << power; end < next; end += STEP)
      if (mmap(end, STEP, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) != end) _exit(ENOMEM);
  }
  __atomic_clear(&busy, __ATOMIC_RELEASE);
  struct header *given = (struct header *)(((uintptr_t)block + alignment) & -alignment);
  given[-1] = (struct header){block, power};
  return given;
}

void free(void *given) {
  if (!given) return;
  struct header own = ((struct header *)given)[-1];
  if (own.block < START) return;
  while (__atomic_test_and_set(&busy, __ATOMIC_ACQUIRE)) {}
  *(char **)own.block = spare[own.power];
  spare[own.power] = own.block;
  __atomic_clear(&busy, __ATOMIC_RELEASE);
}

size_t malloc_usable_size(void *given) {
  if (!given) return 0;
  struct header own = ((struct header *)given)[-1];
  return own.block + (1ULL << own.power) - (char *)given;
}

void *malloc(size_t size) { return memalign(0, size); }
void *aligned_alloc(size_t alignment, size_t size) { return memalign(alignment, size); }
int posix_memalign(void **made, size_t alignment, size_t size) {
  return (*made = memalign(alignment, size)) ? 0 : ENOMEM;
}

void *calloc(size_t count, size_t size) {
  void *made = __builtin_mul_overflow(count, size, &size) ? NULL : memalign(0, size);
  return made ? memset(made, 0, size) : NULL;
}

void *realloc(void *old, size_t size) {
  size_t had = malloc_usable_size(old);
  if (old && size <= had) return old;
  void *made = memalign(0, size);
  if (made && old) memcpy(made, old, had), free(old);
  return made;
}

// NVRTC keeps a copy, whose length would move all that follows.
char *getcwd(char *buffer, size_t size) { return buffer ? strcpy(buffer, "/") : strdup("/"); }

#define CALL(name, ...) ((int (*)(__VA_ARGS__))dlsym(nvrtc, "nvrtc" #name))

int main(int count, char **arguments) {
  void *nvrtc = dlopen(arguments[2], RTLD_NOW) ? dlopen(arguments[1], RTLD_NOW) : NULL, *program;
  if (!nvrtc) return fputs(dlerror(), stderr), 1;
  next = end = START;
  char *source = NULL;
  size_t size = 0;
  if (getdelim(&source, &size, 0, stdin) < 0) return 1;
  if (CALL(CreateProgram, void **, char *, char *, int, void *, void *)(&program, source, "kernel.cu", 0, 0, 0))
    return 1;
  if (CALL(CompileProgram, void *, int, char **)(program, count - 3, arguments + 3)) {
    CALL(GetProgramLogSize, void *, size_t *)(program, &size);
    char *log = calloc(1, size + 1);
    CALL(GetProgramLog, void *, char *)(program, log);
    return fputs(log, stderr), 1;
  }
  CALL(GetCUBINSize, void *, size_t *)(program, &size);
  char *cubin = malloc(size);
  if (CALL(GetCUBIN, void *, char *)(program, cubin)) return 1;
  return fwrite(cubin, 1, size, stdout) != size || fflush(stdout);
}
