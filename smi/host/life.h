/* Which ranks of a board are still there.
 *
 * The truth is in the board: a rank says when it leaves, and the kernel marks a robust futex that
 * its service thread owns when it dies or execs. That needs no descriptor, holds across process id
 * namespaces, and is fooled by neither a stopped process nor a forked child. It wakes nobody,
 * though. So each rank also watches the next one through a pidfd and declares its death, as smirun
 * does, and in case that watcher is stopped, every sleeper sweeps a few times a second.
 *
 * Where the kernel refuses robust futexes, a sweep tests whether the rank's bell socket is still
 * bound instead. */
#ifndef SMI_HOST_LIFE_H
#define SMI_HOST_LIFE_H

#include "host/board.h"

#include <linux/futex.h>

#define SWEEP_INTERVAL_NS (250 * MILLISECOND_NS)

/* [gone] What the rank published before it went is visible after this gives true. */
static inline bool life_ended(struct board_life *life)
{
    return LOAD_ACQUIRE(&life->state) > RANK_PRESENT ||
           (LOAD_ACQUIRE(&life->owner) & FUTEX_OWNER_DIED);
}

/* "has died" or "has left". */
const char *life_fate(const struct board *board, int rank);

/* Notes that a call of this rank failed for the loss of `peer`, so that smirun blames the cause. */
void life_note_loss(struct board_slot *slot, int peer);
int life_last_loss(const struct board *board, int rank); /* the latest so noted, or -1 */

/* Asks that `rank` be rung when `peer` goes. */
void life_depend(const struct board *board, int rank, int peer);
/* Records that a rank has gone, unless that is known, and tells those who care. */
void life_declare(const struct board *board, int socket, int rank, enum rank_state state);
/* Declares the deaths that the kernel has marked, or that a closed socket shows. */
void life_sweep(const struct board *board, int socket);
/* The nearest rank after (step 1) or before (step -1) this one that has not gone, or -1. */
int life_neighbour(const struct board *board, int rank, int step);

uint64_t pid_namespace(void);
int open_pidfd(pid_t pid);

/* The calling thread becomes the one whose death is the process's. */
void life_bind_thread(void);

struct life_hold {
    struct list node;
    struct board_life *life;
};

/* Ties a life to that thread, unless it is taken, and unties it. The caller serialises these four
 * calls. */
bool life_hold(struct life_hold *hold, struct board_life *life);
void life_note_bell(struct life_hold *hold); /* once the rank's bell socket is bound */
void life_release(struct life_hold *hold);

#endif
