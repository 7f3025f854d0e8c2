#include "ucx/line.h"
#include "ucx/ucx.h"

#include <stdlib.h>

static void on_sent(void *request, ucs_status_t status, void *user_data)
{
    struct errand *errand = user_data;
    errand->line->recalled -= errand->copy != NULL;
    errand_finish(request, status, errand);
}

static ucs_status_ptr_t start(struct errand *errand)
{
    struct smi_line *line = errand->line;
    size_t header_bytes = errand->how.header_bytes;
    ucp_request_param_t params = {.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK |
                                                  UCP_OP_ATTR_FIELD_USER_DATA |
                                                  UCP_OP_ATTR_FIELD_FLAGS,
                                  .cb.send = on_sent,
                                  .user_data = errand};
    if (errand->how.kind == SMI_MESSAGE_EARLY)
        return ucp_tag_send_nbx(line->endpoint, errand->bytes, header_bytes + errand->payload_bytes,
                                EARLY_TAG | header_bytes, &params);
    params.flags =
        errand->how.kind == SMI_MESSAGE_BULK ? UCP_AM_SEND_FLAG_RNDV : UCP_AM_SEND_FLAG_EAGER;
    if (!errand->movable)
        return ucp_am_send_nbx(line->endpoint, MESSAGE_ID, errand->bytes, header_bytes,
                               errand->source, errand->payload_bytes, &params);
    params.op_attr_mask |= UCP_OP_ATTR_FIELD_DATATYPE;
    params.datatype = line->ucx->movable_type;
    return ucp_am_send_nbx(line->endpoint, MOVABLE_ID, errand->bytes, header_bytes, errand, 1,
                           &params);
}

/* Gives UCS_INPROGRESS if UCX has taken the errand, and UCS_ERR_NO_MEMORY if it may later. */
static ucs_status_t hand_over(struct errand *errand)
{
    ucs_status_ptr_t request = start(errand);
    ucs_status_t status = UCS_PTR_IS_PTR(request) ? UCS_INPROGRESS : UCS_PTR_STATUS(request);
    errand->started = status == UCS_INPROGRESS;
    errand->line->recalled += errand->started && errand->copy;
    if (UCS_STATUS_IS_ERR(status) && status != UCS_ERR_NO_MEMORY)
        line_break(errand->line, status);
    return status;
}

/* ---- The pending queue ---- */

static void pending_add(struct smi_line *line, struct errand *errand)
{
    if (!line->pending) {
        line->pending_end = &line->pending;
        line->next_pending = line->ucx->pending_lines;
        line->ucx->pending_lines = line;
    }
    *line->pending_end = errand;
    line->pending_end = &errand->next_pending;
}

/* Gives false if the message has to stay. */
static bool send_oldest(struct smi_line *line)
{
    struct errand *errand = line->pending;
    ucs_status_t status = hand_over(errand);
    if (status == UCS_ERR_NO_MEMORY)
        return false;
    line->pending = errand->next_pending;
    if (status != UCS_INPROGRESS)
        errand_finish(NULL, status, errand);
    return true;
}

bool pending_is_due(const struct ucx *ucx)
{
    const struct smi_line *line = ucx->pending_lines;
    while (line && line->recalled)
        line = line->next_pending;
    return line;
}

void pending_send(struct ucx *ucx)
{
    for (struct smi_line **link = &ucx->pending_lines, *line; (line = *link);) {
        while (line->pending && !line->recalled && send_oldest(line))
            continue;
        if (line->pending)
            link = &line->next_pending;
        else
            *link = line->next_pending;
    }
}

void pending_end(struct smi_line *line, bool gently)
{
    struct smi_line **link = &line->ucx->pending_lines;
    if (!line->pending)
        return;
    while (*link != line)
        link = &(*link)->next_pending;
    *link = line->next_pending;
    while (gently && line->pending && send_oldest(line))
        continue;
    for (struct errand *errand; (errand = line->pending);) {
        line->pending = errand->next_pending;
        errand_finish(NULL, UCS_ERR_CANCELED, errand);
    }
}

/* ---- Sending ---- */

static void join(unsigned char *whole, const void *header, size_t header_bytes, const void *payload,
                 size_t bytes)
{
    memcpy(whole, header, header_bytes);
    if (bytes)
        memcpy(whole + header_bytes, payload, bytes);
}

/* Gives whether it has gone. */
static bool send_short(struct smi_line *line, const void *header, size_t header_bytes,
                       const void *payload, size_t bytes)
{
    static const ucp_request_param_t at_once = {.op_attr_mask = UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL};
    unsigned char whole[SHORT_BYTES];
    if (header_bytes + bytes > sizeof whole)
        return false;
    join(whole, header, header_bytes, payload, bytes);
    return !ucp_tag_send_nbx(line->endpoint, whole, header_bytes + bytes, header_bytes, &at_once);
}

/* Gives true unless an errand goes on. */
static bool send_message(struct smi_line *line, const void *header, const void *payload,
                         size_t bytes, void *cookie, struct smi_sending how)
{
    bool waits = line->pending || line->recalled;
    if (!waits && how.kind != SMI_MESSAGE_BULK &&
        send_short(line, header, how.header_bytes, payload, bytes))
        return true;
    size_t copied = how.kind == SMI_MESSAGE_EARLY ? bytes : 0;
    struct errand *errand = errand_create(line->ucx, cookie, how.header_bytes + copied);
    if (!errand) {
        line_break(line, UCS_ERR_NO_MEMORY);
        return true;
    }
    errand->line = line;
    errand->how = how;
    errand->source = payload;
    errand->payload_bytes = bytes;
    errand->movable = how.kind == SMI_MESSAGE_BULK && line->over_tcp;
    join(errand->bytes, header, how.header_bytes, payload, copied);
    ucs_status_t status = waits ? UCS_ERR_NO_MEMORY : hand_over(errand);
    if (status == UCS_ERR_NO_MEMORY)
        pending_add(line, errand);
    if (status == UCS_ERR_NO_MEMORY || status == UCS_INPROGRESS)
        return false;
    errand_free(errand);
    return true;
}

bool ucx_send(struct smi_line *line, const void *header, const void *payload, size_t bytes,
              void *cookie, struct smi_sending how)
{
    worker_enter(line->ucx);
    bool finished = send_message(line, header, payload, bytes, cookie, how);
    worker_leave(line->ucx);
    return finished;
}

bool ucx_recall(void *state, void *cookie)
{
    const struct ucx *ucx = state;
    for (struct errand *errand = ucx->errands; errand; errand = errand->next) {
        if (errand->cookie != cookie || errand->copy)
            continue;
        if (!errand->movable || !(errand->copy = malloc(errand->payload_bytes)))
            return false;
        errand->source = memcpy(errand->copy, errand->source, errand->payload_bytes);
        errand->line->recalled += errand->started;
    }
    return true;
}
