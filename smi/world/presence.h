/* What a rank does for its world on the service thread: it holds its life, answers its bell and
 * notes, moves background tasks, watches the next rank for its death, probes, and hands its
 * counters to smi-top.
 */
#ifndef SMI_WORLD_PRESENCE_H
#define SMI_WORLD_PRESENCE_H

#include "host/life.h"
#include "progress/service.h"
#include "stream/stream.h"

struct presence {
    struct world *world; /* NULL unless the rank's slot is held */
    struct life_hold hold;
    struct service_client client;
    struct service_source bell, stats, successor;
    int watched; /* the rank behind `successor` */
    uint32_t gone_seen;
    uint64_t sweep_ns;
};

/* Takes the rank's slot on the world's board. SMI_ERR_BUSY, unexplained, if it is or was taken. */
smi_status presence_enter(struct presence *presence, struct world *world);
void presence_start_serving(struct presence *presence);   /* once the world is complete */
void presence_stop_serving(struct presence *presence);    /* no other thread touches an end after */
void presence_declare_leaving(struct presence *presence); /* to the ranks of this host */
void presence_leave(struct presence *presence);

#endif
