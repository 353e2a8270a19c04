// Runs a block: each warp in turn, until all of its lanes have reached a barrier or the end, or sleep.
#pragma once

#include "races.h"
#include "traffic.h"

namespace emu {

static Thread& lane_of(Machine& m, u32 lane) { return m.threads[m.thread / WARP * WARP + lane]; }

static void wait(Machine& m, Site site) {
  settle_overwrite(m);
  Thread& thread = m.threads[m.thread];
  thread.site = site;
  thread.fiber.switch_to(m.scheduler);
}

static void thread_body() { current->entry(current->operands); }

void exit_thread() {
  Machine& m = *current;
  m.threads[m.thread].exited = true;
  m.free_seats[m.free_count++] = m.seat;
  wait(m, 0);
}

void stop_kernel(const char* why) { fail(*current, Fault::assertion, 0, format("stops the kernel: %s", why), {}); }

static void resume(Machine& m, u32 number) {
  Thread& thread = m.threads[number];
  spend(m, 6);
  if (!thread.started) thread.seat = m.free_seats[--m.free_count];
  m.thread = number;
  m.lane_bit = 1u << number % WARP;
  m.seat = thread.seat;
  m.stack = m.stacks + m.seat * m.stack_bytes;
  if (!thread.started) thread.fiber.start(m.stack, m.stack_bytes, thread_body);
  thread.started = true;
  m.scheduler.switch_to(thread.fiber);
}

// The earliest in the code go first, so that lanes which skipped a branch wait for those which took it.
static void answer_active_mask(Machine& m) {
  Site earliest = ~0u;
  EACH_LANE(lane, m.asking_mask) if (lane_of(m, lane).site < earliest) earliest = lane_of(m, lane).site;
  EACH_LANE(lane, m.asking_mask) m.ready |= u32(lane_of(m, lane).site == earliest) << lane;
  EACH_LANE(lane, m.ready) lane_of(m, lane).taken = m.ready;
  m.asking_mask &= ~m.ready;
}

[[noreturn]] static void fail_meeting(Machine& m) {
  m.thread = m.thread / WARP * WARP + __builtin_ctz(m.meeting);
  const Thread& thread = m.threads[m.thread];
  u32 absent = 0;
  EACH_LANE(lane, thread.mask & m.present) {
    const Thread& other = lane_of(m, lane);
    if (!(m.meeting >> lane & 1) || other.mask != thread.mask || other.meeting != thread.meeting) absent |= 1u << lane;
  }
  const Thread& other = lane_of(m, __builtin_ctz(absent));
  fail(m, Fault::divergent_barrier, thread.site, format("waits for the lanes of mask 0x%08x", thread.mask),
       format(", but lane %d %s", __builtin_ctz(absent),
              other.exited ? "has exited" : "waits at another instruction, or with another mask"),
       other.site);
}

static void run_warp(Machine& m, u32 first, u32 lanes = ~0u) {
  Warp& warp = m.warps[first / WARP];
  u32 count = m.thread_count - first;
  m.present = count < WARP ? (1u << count) - 1 : ~0u;
  m.ready = m.present & lanes;
  m.meeting = warp.meeting;
  warp.sleeping &= ~lanes;
  m.warp_start = ++m.clock;
  while (m.ready) {
    u32 lane = __builtin_ctz(m.ready);
    m.ready &= m.ready - 1;
    resume(m, first + lane);
    if (!m.ready && m.asking_mask) answer_active_mask(m);
  }
  if (m.meeting && !warp.sleeping) fail_meeting(m);
  warp.meeting = m.meeting;
  count_logged(m);
}

// Until no thread waits at an mbarrier.
static void wake_sleepers(Machine& m) {
  for (bool moved = true; moved;) {
    moved = false;
    for (u32 first = 0; first < m.thread_count; first += WARP) {
      u32 due = 0;
      EACH_LANE(lane, m.warps[first / WARP].sleeping) {
        const Thread& thread = m.threads[first + lane];
        due |= u32(thread.awaited->phase % 2 != thread.parity) << lane;
      }
      if (due) run_warp(m, first, due);
      moved |= due != 0;
    }
  }
  for (u32 first = 0; first < m.thread_count; first += WARP) {
    EACH_LANE(lane, m.warps[first / WARP].sleeping) {
      const Thread& thread = m.threads[m.thread = first + lane];
      const Mbarrier& stuck = *thread.awaited;
      fail(m, Fault::deadlock, thread.site, format("waits for phase %u of an mbarrier", stuck.phase),
           format(", which lacks %u arrivals and %lld B, and no thread can go on", stuck.missing, stuck.bytes));
    }
  }
}

// What a barrier means to the instructions that run apart from their threads.
static void join_warps(Machine& m) {
  for (u32 number = 0; number < warp_count(m); ++number) {
    const Warp &warp = m.warps[number], &leader = m.warps[number - number % GROUP_WARPS];
    if (warp.digest == leader.digest) continue;
    m.thread = number * WARP;
    fail(m, Fault::divergent_barrier, warp.last_product, format("has not started the same wgmma"),
         format(" as the first warp of its warpgroup"), leader.last_product);
  }
  for (u32 number = 0; number < m.thread_count; ++number) m.threads[number].fenced_for_all = m.threads[number].fenced;
  if (!m.mbarrier_count) return;
  for (u32 number = 1; number < warp_count(m); ++number) m.warps[0].seen.join(m.warps[number].seen);
  for (u32 number = 1; number < warp_count(m); ++number) m.warps[number].seen = m.warps[0].seen;
}

// False once all threads have exited.
static bool all_at_one_barrier(Machine& m) {
  u32 waiting = 0;
  while (waiting < m.thread_count && m.threads[waiting].exited) ++waiting;
  if (waiting == m.thread_count) return false;
  for (u32 number = 0; number < m.thread_count; ++number) {
    const Thread& other = m.threads[number];
    if (other.site == m.threads[waiting].site) continue;
    m.thread = waiting;
    fail(m, Fault::divergent_barrier, m.threads[waiting].site, format("waits at __syncthreads"),
         format(", but %s %s", position("thread", number, m.block).text,
                other.exited ? "has exited" : "waits at another one"),
         other.site);
  }
  return true;
}

static void run_block(Machine& m) {
  make_room(m, m.block_starts, m.block_capacity, m.block_number);
  m.block_starts[m.block_number] = m.block_start = ++m.clock;
  for (u32 number = 0; number < m.thread_count; ++number) m.threads[number].started = m.threads[number].exited = false;
  m.mbarrier_count = 0;
  for (Warp* warp = m.warps; warp < m.warps + warp_count(m); ++warp) {
    warp->seen = {};
    warp->digest = warp->fenced = warp->last_product = warp->group_count = warp->groups_finished = 0;
  }
  for (bool waiting = true; waiting;) {
    m.barrier_time = ++m.clock;
    m.tally = m.votes;
    m.votes = 0;
    for (u32 first = 0; first < m.thread_count; first += WARP) run_warp(m, first);
    wake_sleepers(m);
    // A barrier that some threads skip also leaves memory unwritten, and is then the cause.
    Finding unset_read = m.unset_read;
    m.unset_read.kind = Fault::none;
    waiting = all_at_one_barrier(m);
    m.unset_read = unset_read;
    report_unset_read(m);
    join_warps(m);
  }
  for (Thread* thread = m.threads; thread < m.threads + m.thread_count; ++thread)
    while (thread->copy_count) end_flight(thread->copies[--thread->copy_count]);
}

u32 coordinate(Index index, int axis) {
  Machine& m = *current;
  switch (index) {
    case Index::thread:
      return along(axis, m.thread, m.block);
    case Index::block:
      return along(axis, m.block_number, m.grid);
    case Index::block_size:
      return m.block[axis];
    default:
      return m.grid[axis];
  }
}

int barrier(Tally tally, int predicate) {
  Machine& m = *current;
  m.votes += predicate != 0;
  wait(m, CALLER(m));
  return tally == Tally::all ? m.tally == m.thread_count : tally == Tally::any ? m.tally != 0 : m.tally;
}

u32 active_mask() {
  Machine& m = *current;
  m.asking_mask |= m.lane_bit;
  wait(m, CALLER(m));
  return m.threads[m.thread].taken;
}

}  // namespace emu
