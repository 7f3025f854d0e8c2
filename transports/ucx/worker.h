/* A UCP worker, and the devices that it and its endpoints use. */
#ifndef SMI_UCX_WORKER_H
#define SMI_UCX_WORKER_H

#include "ucx/log.h"
#include "ucx/sockets.h"

#include <pthread.h>
#include <smi/transport.h>
#include <ucp/api/ucp.h>

#define MOST_BYTES (60 << 10) /* TCP takes that much, with its headers, in one piece */
#define SHORT_BYTES 256       /* with the header */

struct ucx {
    const struct smi_host *host;
    const struct smi_carrier_events *events;
    ucp_context_h context;
    ucp_worker_h worker;
    ucp_datatype_t movable_type; /* or 0 */
    ucp_address_t *address;
    size_t address_bytes;
    int descriptor;
    unsigned idle_arms; /* since there was last progress */
    char devices[96];   /* such as "tcp/eth0, tcp/lo" */
    char complaint[COMPLAINT_BYTES];
    int cancel_state; /* of the thread that is calling */

    struct sockets sockets;
    struct attempt *attempts; /* to connect */

    struct errand *errands;
    struct smi_line *pending_lines, *closed_lines;
    unsigned closing; /* how many of the closed ones UCX is still busy with */

    void *inbox_request; /* for a short message, unless the inbox has been used since */
    bool inbox_used;
    unsigned char inbox[SHORT_BYTES];
};

extern _Thread_local struct ucx *calling; /* the worker that this thread has entered, or NULL */

/* Every call into UCX is made between these two. UCX's system calls are cancellation points, and a
 * thread that ended in one would leave locks held. */
static inline void worker_enter(struct ucx *ucx)
{
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &ucx->cancel_state);
    *ucx->complaint = '\0';
    calling = ucx;
}

static inline void worker_leave(struct ucx *ucx)
{
    calling = NULL;
    pthread_setcancelstate(ucx->cancel_state, NULL);
}

/* Gives SMI_ERR_UNSUPPORTED, and says why in the note, if UCX has no network to use. */
smi_status worker_open(struct ucx *ucx, char *note, size_t note_size);
void worker_close(struct ucx *ucx); /* once it has been entered */

/* Such as "ucx/tcp/eth0". */
void describe_route(ucp_ep_h endpoint, char *route, size_t size);

/* What UCX complained of in this call, or else the status's name. */
static inline const char *cause_of(const struct ucx *ucx, ucs_status_t status)
{
    return *ucx->complaint ? ucx->complaint : ucs_status_string(status);
}

#endif
