// The state of one emulated call.
#pragma once

#include <setjmp.h>
#include <stdlib.h>
#include <string.h>

#include "../include/emulator/calls.h"
#include "fiber.h"

namespace emu {

constexpr u32 WARP = 32;
constexpr u32 MAX_THREADS = 1024, MAX_WARPS = MAX_THREADS / WARP;
constexpr u32 GROUP_WARPS = 4, MAX_MBARRIERS = 64, CHUNK_BYTES = 16;

// In the order of the kinds in errors.py.
enum class Fault {
  none, out_of_bounds, misaligned, race, uninitialised, divergent_barrier, deadlock, bad_launch, assertion,
  unsupported, unsampled, out_of_steps, no_memory
};
enum class Space : u8 { unused, local, shared, global };
enum Access { LOAD, STORE, ATOMIC, ACCESS_KINDS };
// Counting on from the plain accesses, in the order of the names in report.py.
enum Instruction { LDMATRIX = ACCESS_KINDS, CP_ASYNC, WMMA_LOAD, WMMA_STORE, INSTRUCTIONS };

// A site is a place in the compiled kernel, as an offset into its library. None is 0.
using Site = u32;

struct Finding {
  Fault kind;
  Site site, other_site;
  char message[600];
};

// The accesses of one kind to one granule that a later access could race with.
struct Record {
  u32 clock;
  u32 lanes;
  u32 warp : 5;
  u32 site : 27;
};

struct Traffic {
  u64 bytes, widths, used_bytes, sector_bytes;
};

// The cp.async that are writing one word of shared memory, and the latest of them.
struct Flight {
  u32 copies, thread;
  Site site;
};

// What wgmma and TMA have done to 16 bytes of shared memory, and when.
struct Chunk {
  u32 copied, mbarrier, phase;
  Site read_site, copy_site;
  bool overwritten;
};

// When a wgmma last took a word of a local array for a sum, and when anything else touched it.
struct Sum {
  u32 started, touched;
  Site site;
};

// For each granule of a buffer, the number of the last block to write it; 0 if none does.
struct Writers {
  u32* numbers;
  u32 shift;

  u32 at(u64 offset) const { return numbers ? numbers[offset >> shift] : 0; }
};

// Of a block in a sample, as in machine.py.
enum class Choice : u8 { skipped, chosen, needed };

// An argument, a workspace or an array.
struct Region {
  char* base;
  u64 bytes;
  // A local array has one copy per seat, this far apart.
  u64 stride;
  Space space;
  bool read_only, starts_unset;
  u8 granule_shift;
  u32 last_launch;
  Record* records[ACCESS_KINDS];
  Flight* flights;
  Chunk* chunks;
  // By warp, and then by chunk: when it last started a wgmma that reads there.
  u32* chunk_reads;
  Sum* sums;
  const char* name;
  Traffic traffic[2];
  // What a survey has found so far. For a sample, the caller's copies, from before and after this launch.
  Writers claims, before, after;
};

// What the lanes of a warp asked for, the n-th time that each passed a site.
struct Request {
  u32 lanes;
  char* address[WARP];
};

struct SiteLog {
  u32 bytes, count, capacity;
  Access access;
  u32 instruction;
  u32 passes[WARP];
  Request* requests;
  SiteLog* next_used;
};

// A store that met another thread's. It is harmless if it leaves these bytes as they were.
struct Overwrite {
  const Region* region;
  char* address;
  u32 contested;
  char before[16];
  Site site;
  Record other;
};

// A cp.async that its thread has not waited for.
struct Copy {
  Region* region;
  u32 offset, bytes, group;
  Site site;
};

// The instructions at which lanes meet. The shuffles follow in their own order, and matrix instructions by site.
enum Meeting { SYNC_WARP, BALLOT, FIRST_SHUFFLE, FIRST_SITE = FIRST_SHUFFLE + 4 };

// What is ordered before a point by way of mbarriers: each warp's work up to a time, and so many phases of each.
struct Seen {
  u32 times[MAX_WARPS], phases[MAX_MBARRIERS];

  void join(const Seen& other) {
    for (u32 i = 0; i < MAX_WARPS; ++i) times[i] = times[i] > other.times[i] ? times[i] : other.times[i];
    for (u32 i = 0; i < MAX_MBARRIERS; ++i) phases[i] = phases[i] > other.phases[i] ? phases[i] : other.phases[i];
  }
};

struct Mbarrier {
  const char* address;
  u32 arrivals, missing, phase;
  i64 bytes;
  Seen arrived, completed;
};

// The times at which a group of wgmma was committed, and waited for.
struct ProductGroup {
  u32 committed, finished;
};

struct Warp {
  // Lanes, kept while other warps run.
  u32 meeting, sleeping;
  Seen seen;
  // Of wgmma: the last fence, the groups, and a digest of all that was started.
  u32 fenced;
  ProductGroup* groups;
  u32 group_count, group_capacity, groups_finished;
  u64 digest;
  Site last_product;
  // Lane i has seen what lane j did before the time synced[i][j].
  u32 synced[WARP][WARP];
};

struct Thread {
  Fiber fiber;
  // Its stack, and its copies of local arrays. Threads that never wait all use the same one.
  u32 seat;
  bool started, exited;
  Site site;
  int meeting;
  u32 mask;
  // What it brings to a meeting, and what it gets there.
  u64 given, source, taken;
  u32 given_words[10];
  const Share* given_shares[3];
  Share taken_share;
  // Oldest first.
  Copy* copies;
  u32 copy_count, copy_capacity, groups;
  // The time of its last proxy fence; of the last before the latest barrier; and of the barrier before the last.
  u32 fenced, fenced_for_all, fenced_barrier;
  const Mbarrier* awaited;
  u32 parity;
  const SumRun *sums, *held;
};

struct Machine {
  // Each region lies in the middle of a slot of its own, so that a stray index doesn't reach the next.
  char* arena;
  u64 slots;
  u32 slot_shift, buffers;
  Region* regions;

  char *stacks, *stack;
  u64 stack_bytes, seat;
  u32 free_seats[MAX_THREADS], free_count;

  char* library;
  void (*entry)(const u64*);
  const u64* operands;
  u32 grid[3], block[3], thread_count;
  u64 block_number, static_shared_bytes, shared_limit;
  u32 thread, lane_bit;
  Thread threads[MAX_THREADS];
  Warp warps[MAX_WARPS];
  Mbarrier mbarriers[MAX_MBARRIERS];
  u32 mbarrier_count;
  Fiber scheduler;
  // Of the running warp.
  u32 present, ready, meeting, asking_mask;
  u32 votes, tally;
  char outgoing_tile[1024];

  // Ticks at each launch, block, barrier, change of warp, __syncwarp, fence and asynchronous step.
  u32 clock, launch_start, block_start, barrier_time, warp_start, last_sync;
  u32* block_starts;
  u64 block_capacity;
  Overwrite overwrite;

  SiteLog **logs, *used_logs;
  u64 log_capacity, worst_conflict[INSTRUCTIONS], conflicts;

  // Only a survey counts each block's bytes, and only a sample has choices.
  u64* claimed_bytes;
  Choice* choices;
  u32 first_number;
  // A step takes about as long as a checked access to a register.
  u64 steps, most_steps;

  Finding fault, unset_read;
  jmp_buf escape;
};

static __thread Machine* current __attribute__((tls_model("initial-exec")));

static inline Warp& own_warp(Machine& m) { return m.warps[m.thread / WARP]; }
static inline u32 warp_count(const Machine& m) { return (m.thread_count + WARP - 1) / WARP; }

#define CALLER(m) Site(static_cast<char*>(__builtin_return_address(0)) - (m).library)
#define EACH_LANE(lane, lanes) \
  for (u32 rest_ = (lanes), lane; rest_ && (lane = __builtin_ctz(rest_), true); rest_ &= rest_ - 1)

}  // namespace emu
