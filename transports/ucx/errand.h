/* Operations that UCX may finish later, with whatever has to last until then. */
#ifndef SMI_UCX_ERRAND_H
#define SMI_UCX_ERRAND_H

#include "ucx/worker.h"

struct errand {
    struct errand *next, **link; /* in the worker's list */
    struct ucx *ucx;
    void *cookie;
    size_t payload_bytes;
    bool movable;          /* the payload goes through the datatype of bulk.h */
    unsigned char *target; /* of a bulk payload that is coming; NULL drops it */

    /* For a message that is being sent. */
    struct smi_line *line;
    struct smi_sending how;
    const unsigned char *source;
    void *copy; /* the source, once the payload has been recalled; or NULL */
    struct errand *next_pending;
    bool started;

    unsigned char bytes[]; /* a message's header, and the payload too if it is early */
};

/* With that many `bytes`. NULL only if the host's reserve is used up too. */
struct errand *errand_create(struct ucx *ucx, void *cookie, size_t bytes);
void errand_free(struct errand *errand);
/* A UCX callback that reports to the core and frees the errand. The request may be NULL. */
void errand_finish(void *request, ucs_status_t status, void *errand);

#endif
