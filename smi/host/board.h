/* A process's handle on a board (see layout.h). Having no name, the file goes with its last holder,
 * so nothing is left behind however a job ends. */
#ifndef SMI_HOST_BOARD_H
#define SMI_HOST_BOARD_H

#include "base/list.h"
#include "base/map.h"
#include "base/os.h"
#include "host/layout.h"

#include <pthread.h>
#include <sys/types.h>

/* Ranks that are threads of one process share the handle, and so see a region at one address. */
struct board {
    int descriptor;
    int size; /* our own copies: the header could be overwritten */
    uint64_t id;
    struct board_header *header;
    struct board_life *lives;
    struct board_slot *slots;
    size_t bytes; /* of those three */

    pthread_mutex_t mutex; /* guards `mappings` */
    struct map mappings;

    struct list node;
    ino_t inode;
    _Atomic unsigned users;
    _Atomic unsigned stalled_threads; /* of this process, in waits of any of those ranks */
};

smi_status board_create(const char *name, int size, bool launched, struct board **board);

/* Takes over the descriptor. Refuses another wire version, or a size other than `size` unless that
 * is 0, and then leaves a complaint for the ranks that are waiting. */
smi_status board_open(int descriptor, int size, struct board **board);
void board_close(struct board *board);
void board_complain(int descriptor, enum complaint kind, uint32_t value);

/* Makes a range real, so that shortage is an error here and not SIGBUS later. */
smi_status board_reserve(int descriptor, uint64_t offset, uint64_t bytes);

/* A forked child is no rank: it must not keep its parent's boards open. */
void boards_lock(void);
void boards_unlock(void);
void boards_forget(void);

#endif
