/* The way to one peer. */
#ifndef SMI_UCX_LINE_H
#define SMI_UCX_LINE_H

#include "ucx/errand.h"

struct smi_line {
    struct ucx *ucx;
    ucp_ep_h endpoint;
    int peer;
    bool over_tcp;

    /* Messages that UCX has not been given yet, oldest first. They wait for recalled payloads, or
     * for UCX to have memory. */
    struct errand *pending, **pending_end;
    unsigned recalled;             /* payloads of that kind that UCX is sending */
    struct smi_line *next_pending; /* in the worker's list, while it has such messages */

    void *close_request;          /* while UCX is closing the endpoint */
    struct smi_line *next_closed; /* UCX may report its failure until the worker goes */
};

/* ---- line.c ---- */

smi_status ucx_dial(void *state, int peer, const void *address, size_t bytes,
                    struct smi_line **line, char *route, size_t route_size);
void ucx_hang_up(struct smi_line *line, bool gently, uint64_t silent_ns);
void line_break(const struct smi_line *line, ucs_status_t status);
/* Stops waiting for endpoints to close. UCX aborts if a worker goes while that is waited for. */
void lines_abandon(struct ucx *ucx);
void lines_free(struct ucx *ucx);

/* ---- send.c ---- */

bool ucx_send(struct smi_line *line, const void *header, const void *payload, size_t bytes,
              void *cookie, struct smi_sending how);
bool ucx_recall(void *state, void *cookie);
bool pending_is_due(const struct ucx *ucx);
void pending_send(struct ucx *ucx);
void pending_end(struct smi_line *line, bool gently); /* sends a line's at once, or drops them */

#endif
