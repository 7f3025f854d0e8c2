/* Delivery for a process that exits without smi_finalize(). */
#ifndef SMI_WORLD_EXIT_H
#define SMI_WORLD_EXIT_H

#include "world/instance.h"

/* For each world that is handed to the user. */
void exit_prepare(struct instance *instance);

#endif
