/* A hub turns one rank's bell into work: it knows which end each ticket stands for, and which
 * pollers want to hear of it.
 *
 * A poller finds ready ends among many at a cost that does not depend on the idle ones. Its hot
 * members are polled in turn. One that stays idle is armed and dropped, until its ticket is rung.
 * Wait sets, any-source ends and the background tasks are all pollers. One thread at a time runs a
 * poller; any thread may wake a member.
 */
#ifndef SMI_PROGRESS_HUB_H
#define SMI_PROGRESS_HUB_H

#include "host/board.h"
#include "progress/end.h"

struct poller {
    _Atomic(struct member *) woken;
    struct list hot;
    size_t hot_count;
    struct end *parent; /* woken with any member, or NULL */
    int descriptor;     /* an eventfd that is readable unless all members are cold, or -1 */
    _Atomic bool signalled;
    uint32_t vain_waits; /* on a wait set: those that have ended with no end ready */
};

struct hub {
    struct board *board;
    struct board_slot *slot;
    int rank;        /* on the board */
    int local_count; /* of ranks there */
    int *locals;     /* their ranks in the world, or NULL if those are the same */
    struct net *net; /* to the others, or NULL */
    /* Or NULL. Gives false if news from the net may have to wait for the service thread's tick. */
    bool (*before_sleep)(struct hub *hub);
    bool (*has_delivered_all)(struct hub *hub); /* or NULL; false while packets may be under way */
    _Atomic uint32_t far_gone;                  /* peers that the net has seen go */
    int socket;                                 /* sends and receives the service threads' kicks */
    uint64_t spin_ns;
    bool crowded;                          /* there are more ranks than CPUs */
    void (*collect_mail)(struct hub *hub); /* called with the mutex held */
    /* Called now and then while the listed ends get nowhere. `stalled_ns` is how long a thread has
     * been waiting for them with no timeout, or 0. */
    void (*on_delay)(struct hub *hub, wait_lister *list_ends, void *subject, uint64_t stalled_ns);
    _Atomic bool mail_is_stuck;     /* for want of memory, so it is news until it is collected */
    _Atomic(smi_wait_fn *) on_wait; /* the program's, or NULL */
    void *on_wait_context;
    _Atomic uint32_t gone_seen;
    const smi_comm *world;       /* only to be compared */
    _Atomic bool interrupted;    /* for good */
    _Atomic unsigned slow_waits; /* those in progress that have outlasted their first polls */

    _Atomic bool stirred; /* items have moved in the background or for a set, since a sweep */
    _Atomic unsigned tasks;
    _Atomic unsigned device_work; /* transfers that a GPU may move on by itself */
    _Atomic unsigned attendants;  /* waiting threads that are running the tasks */
    struct lock runner;           /* held to run `background` */
    struct poller background;
    struct workers *workers; /* or NULL; set once, under the mutex */

    /* For all that is rare. It is taken after an end's lock, never before. */
    pthread_mutex_t mutex;
    struct list stalls;            /* of struct wait */
    _Atomic uint32_t stall_serial; /* changes with those, and when anything else has moved */
    struct end **by_ticket;        /* chains through `same_ticket` */
    uint32_t tickets_given;
};

smi_status hub_init(struct hub *hub);
void hub_destroy(struct hub *hub);

/* With the mutex held. Gives a new, zeroed end its ticket, for good. */
void hub_enrol(struct hub *hub, struct end *end);
/* With the mutex held. Makes the end hot wherever it is a member. */
void hub_wake(struct end *end);

/* Where a rank of the world is on the board, or -1. */
int hub_place(const struct hub *hub, int rank);

static inline uint32_t hub_gone(struct hub *hub)
{
    return atomic_load(&hub->board->header->gone) + atomic_load(&hub->far_gone);
}

static inline bool hub_has_news(struct hub *hub)
{
    return LOAD_RELAXED(&hub->slot->summary) || LOAD_RELAXED(&hub->slot->mail) ||
           LOAD_RELAXED(&hub->mail_is_stuck) || hub_gone(hub) != LOAD_RELAXED(&hub->gone_seen);
}

static inline void hub_stir(struct hub *hub, bool moved)
{
    if (moved && !LOAD_RELAXED(&hub->stirred))
        STORE_RELAXED(&hub->stirred, true);
}

/* Takes the mutex, and wakes the ends that the bell, the mail and departures concern. */
void hub_dispatch(struct hub *hub);

void poller_init(struct poller *poller, struct end *parent);
void member_wake(struct member *member);
/* With the hub's mutex held; removing needs the right to run the poller too. */
void poller_add(struct poller *poller, struct member *member);
void poller_remove(struct member *member);
/* For the thread that runs the poller. Gives a hot member the next turn. */
void poller_prefer(struct member *member);
void poller_signal(struct poller *poller);

/* Says whether a member is ready. If it is not and `arm` is set, its ticket must be rung later. */
typedef bool member_probe(struct member *member, bool arm);

/* The next ready member, which then goes to the back; NULL if none. With `arm`, NULL means that all
 * are cold, and that the bell will ring for any change. */
struct member *poller_next(struct hub *hub, struct poller *poller, bool arm, member_probe *probe);

#endif
