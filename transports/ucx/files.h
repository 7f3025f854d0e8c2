/* UCX's descriptors other than sockets. All are close-on-exec, and none is 0, 1 or 2. */
#ifndef SMI_UCX_FILES_H
#define SMI_UCX_FILES_H

#include "ucx/hooks.h"

extern const struct hook file_hooks[];

/* Occupies those of descriptors 0 to 2 that are closed, with ones that cannot be read or written.
 * Gives a bit for each. */
unsigned stdio_plug(void);
/* Frees them again. Gives a descriptor that was made meanwhile, or -1, moved if need be. */
int stdio_unplug(unsigned plugs, int descriptor);

#endif
