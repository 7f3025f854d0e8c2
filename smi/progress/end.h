/* What both kinds of end have, and who may touch it when.
 *
 * An end belongs to the thread that opened it, which takes no lock. While the end has a task or a
 * watched window it is `shared`: other threads may then work on it too, and everyone holds `lock`.
 * Only the owner makes an end shared. Whoever finishes the work clears its bit as the very last
 * access, so an owner that reads 0 is alone. The inline push and pop are outside all this: they
 * touch only the window.
 *
 * Ends are recycled but not freed before their world is, so a stale pointer still leads to an end.
 */
#ifndef SMI_PROGRESS_END_H
#define SMI_PROGRESS_END_H

#include "base/list.h"
#include "base/os.h"

#include <smi/smi.h>

#define SHARED_TASK 1U   /* a posted buffer or a discard moves in the background */
#define SHARED_WINDOW 2U /* the service thread publishes what the inline push writes */

struct end;

/* Calls `visit` with each end that a wait or a task is waiting for. */
typedef void end_visitor(struct end *end, void *context);
typedef void wait_lister(void *subject, end_visitor *visit, void *context);

struct end_ops {
    /* Does what it can of the end's task without waiting, and gives true if there is more. */
    bool (*work)(struct end *end);
    /* Sends what lies before a sender's cursor, and gives true if there was anything. */
    bool (*publish)(struct end *end);
    wait_lister *list_ends; /* of a task that works on other ends, or NULL */
};

/* An end's place in a poller. */
struct member {
    struct list node;          /* among the poller's hot members */
    struct member *next_woken; /* on the way there */
    struct poller *poller;     /* changes under the hub's mutex */
    _Atomic bool hot;          /* it is in one of those two places */
    unsigned idle_polls;
};

struct end {
    _Alignas(64) struct smi_window_ window;
    struct hub *hub;
    const struct end_ops *ops;
    struct lock lock;
    _Atomic unsigned char shared;
    bool locked; /* by the owner */
    /* Set for one step. A step that gives SMI_AGAIN while `arming` has made sure that the ticket
     * will be rung. One that gets anywhere sets `moved`. */
    bool arming, moved;
    bool sending;
    unsigned char lane; /* an enum smi_lane */
    _Atomic bool sleeping;
    uint32_t ticket;
    int peer, port;
    struct board_life *peer_life; /* NULL for any source */
    bool attended; /* a user's thread has done its task's work lately; under the lock */

    /* For autoflush.c. */
    struct keeper *keeper;
    uint32_t listing;
    bool active, recalled;

    /* For worker.c. */
    _Atomic bool runs_user_code; /* its task does; changes under the lock */
    _Atomic unsigned char worker_state;
    struct list in_worker_queue;

    struct member task; /* in the hub's background poller */
    struct member user; /* in a wait set, or among an any-source end's senders */
    struct end *same_ticket;
};

static inline unsigned end_shared(struct end *end)
{
    /* [alone] Pairs with the release in end_unshare(). */
    return LOAD_ACQUIRE(&end->shared);
}

static inline void end_enter(struct end *end)
{
    if (end_shared(end)) {
        lock_acquire(&end->lock);
        end->locked = true;
    }
}

static inline void end_leave(struct end *end)
{
    if (end->locked) {
        end->locked = false;
        lock_release(&end->lock);
    }
}

/* Between enter and leave. */
static inline void end_share(struct end *end, unsigned reason)
{
    if (!end->locked && !end_shared(end)) {
        lock_acquire(&end->lock);
        end->locked = true;
    }
    STORE_RELAXED(&end->shared, (unsigned char)(LOAD_RELAXED(&end->shared) | reason));
}

/* With the lock held. */
static inline void end_unshare(struct end *end, unsigned reason)
{
    /* [alone] Pairs with the acquire in end_shared(). */
    STORE_RELEASE(&end->shared, (unsigned char)(LOAD_RELAXED(&end->shared) & ~reason));
}

#endif
