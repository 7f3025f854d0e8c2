/* What a communicator keeps for its collectives. */
#ifndef SMI_COLLECTIVE_GROUP_H
#define SMI_COLLECTIVE_GROUP_H

#include "collective/kernels.h"
#include "collective/tree.h"
#include "stream/stream.h"

struct group {
    struct smi_comm lanes[1 << LANE_BITS]; /* the first is the user's, unless it is a world */
    const struct fold_kernels *kernels;
    struct hosts hosts;
    _Atomic bool knows_hosts;
    uint64_t serial; /* of the next collective on whole buffers */
    struct groups *all;

    /* Under the hub's mutex. */
    struct map engines; /* by port */
    struct list engine_list;
    struct list node, among_freed;

    struct seat seats[];
};

/* Those of a world. Under the hub's mutex. */
struct groups {
    struct list list;
    struct list freed; /* those of the list that the user has freed; they are still needed */
    struct list spare_engines;
    uint32_t contexts_given;
};

/* Gives the world's communicator its group. */
smi_status groups_init(struct groups *groups, struct world *world);
/* A world finds out which ranks share a host only when a collective first needs to know. */
smi_status group_learn_hosts(struct group *group);
void groups_destroy(struct groups *groups);

#endif
