#include "ucx/ucx.h"
#include "ucx/bulk.h"
#include "ucx/line.h"

#include <poll.h>
#include <stdlib.h>
#include <time.h>

#define CLOSING_POLLS 200 /* of half a millisecond, when the transport stops */
#define IDLE_ARMS 8       /* in a row, before the descriptor is doubted */

/* While a peer has not answered its greeting, UCX's TCP waits for a socket to be writable that
 * already is. A thread that slept on the descriptor would spin, so it has to tick instead. */
static bool wakes_in_vain(struct ucx *ucx)
{
    return ++ucx->idle_arms > IDLE_ARMS &&
           poll(&(struct pollfd){.fd = ucx->descriptor, .events = POLLIN}, 1, 0) > 0;
}

static bool arm(void *state)
{
    struct ucx *ucx = state;
    worker_enter(ucx);
    bool armed = !ucx->attempts && !pending_is_due(ucx) && ucp_worker_arm(ucx->worker) == UCS_OK &&
                 !wakes_in_vain(ucx);
    worker_leave(ucx);
    return armed;
}

static smi_status start(const struct smi_host *host, void **state, char *note, size_t note_size)
{
    struct ucx *ucx = calloc(1, sizeof *ucx);
    if (!ucx)
        return host->fail(SMI_ERR_NO_MEMORY, "out of memory");
    ucx->host = host;
    smi_status status = worker_open(ucx, note, note_size);
    if (status)
        free(ucx);
    else
        *state = ucx;
    return status;
}

static void stop(void *state)
{
    struct ucx *ucx = state;
    worker_enter(ucx);
    for (int polls = 0; ucx->closing && polls < CLOSING_POLLS; polls++)
        if (!ucp_worker_progress(ucx->worker))
            nanosleep(&(struct timespec){.tv_nsec = 500000}, NULL);
    if (ucx->inbox_request && !ucx->inbox_used)
        ucp_request_cancel(ucx->worker, ucx->inbox_request);
    lines_abandon(ucx);
    worker_close(ucx);
    worker_leave(ucx);
    while (ucx->errands)
        errand_free(ucx->errands);
    lines_free(ucx);
    free(ucx);
}

/* A child that kept the connections open would hide this process's death. */
static void disown(void *state)
{
    sockets_close(&((struct ucx *)state)->sockets);
}

static const struct smi_carrier_ops carrier = {.most_bytes = MOST_BYTES,
                                               .bulk = true,
                                               .listen = ucx_listen,
                                               .dial = ucx_dial,
                                               .send = ucx_send,
                                               .progress = ucx_progress,
                                               .arm = arm,
                                               .hang_up = ucx_hang_up,
                                               .disown = disown,
                                               .recall = ucx_recall,
                                               .redirect = ucx_redirect};

const struct smi_transport smi_transport_module = {
    .abi = SMI_TRANSPORT_ABI, .name = "ucx", .start = start, .stop = stop, .carrier = &carrier};
