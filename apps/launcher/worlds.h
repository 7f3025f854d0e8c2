/* The job's boards. smirun makes a new one each time the ranks initialise, hands it out, and writes
 * into it what only their parent can know: that a rank ended without ever joining. */
#ifndef SMIRUN_WORLDS_H
#define SMIRUN_WORLDS_H

#include "base/list.h"

#include <smi/smi.h>

struct worlds {
    const char *name;
    int size;
    int listener;
    struct list rounds; /* oldest first */
    bool exited[SMI_MAX_HOST_RANKS];
};

smi_status worlds_open(struct worlds *worlds, const char *name, int size);
smi_status worlds_answer(struct worlds *worlds); /* the ranks that are asking; does not wait */

/* Gives the rank whose loss had failed a call of this one, or -1. */
int worlds_note_exit(struct worlds *worlds, int rank);

/* Twice a second: tells of ranks that are late to join. True once a rank has reported a deadlock.
 */
bool worlds_inspect(struct worlds *worlds, uint64_t now_ns);

#endif
