/* An engine runs the collective channels of one port of a communicator, one after another, as a
 * background task. The user's ends are streams from the rank to itself, whose other ends are the
 * engine's own legs. A rank that would only pipe items to or from one peer gets that leg as its end
 * instead, provided that the engine is idle.
 *
 * Engines are recycled but not freed before their world is, like the ends that they begin with. A
 * port that loses its engine leaves its serial number in the ledger. */
#ifndef SMI_COLLECTIVE_ENGINE_H
#define SMI_COLLECTIVE_ENGINE_H

#include "collective/flow.h"
#include "collective/group.h"

struct pending {
    struct list node;
    struct order order;
};

/* What it needs once it has had work. */
struct run {
    bool begun;
    struct outcome outcome;
    struct flow flow;
};

struct engine {
    struct driver driver;

    /* Its occupant's. */
    uint64_t serial;              /* of the next channel */
    struct stream *users_ends[2]; /* receiver and sender, of the latest */

    /* Under the driver's lock while it has a task. */
    struct list queue; /* of pending; the first is running */
    struct list spares;
    _Atomic size_t queued;     /* any thread reads it */
    _Atomic uint64_t finished; /* it has nothing more to do for serial numbers below this */
    struct run *run;
    struct backing backing;

    struct group *group;
    struct map_node by_port;
    struct list node;
    struct engine *older; /* of all that its world has made */
};

/* Gives the port's engine to one thread, until it sets `open_ends`; or SMI_ERR_BUSY. */
smi_status engine_occupy(struct group *group, int port, struct engine **engine);

static inline struct engine *engine_of(struct list *node)
{
    return CONTAINER_OF(node, struct engine, node);
}

static inline bool engine_idle(struct engine *engine)
{
    return !end_shared(&engine->driver.end);
}

/* Waits until fewer than `most` collectives are queued. Gives an unexplained timeout or interrupt.
 * `interrupts` is the baseline. */
smi_status engine_await(struct engine *engine, size_t most, uint64_t timeout_ns,
                        uint32_t interrupts);

/* Between enter and leave. Lets the engine buffer what a slow rank has not taken, since this rank
 * wants to leave. */
void engine_hurry(struct engine *engine);

/* For the occupant. The first makes sure that the second cannot fail; false without memory. */
bool engine_prepare(struct engine *engine);
void engine_start(struct engine *engine, const struct order *order);

/* ---- With the hub's mutex held, or no other thread left ---- */

struct engine *engine_find(struct group *group, int port); /* or NULL */
bool engine_is_vacant(struct engine *engine);              /* idle, with no end open */
/* The rank has nothing more to do for the port's serial numbers below this. */
uint64_t engine_finished(struct group *group, int port);
bool engines_idle(struct group *group);
void engines_retire(struct group *group);
void engines_destroy(struct list *spares);

#endif
