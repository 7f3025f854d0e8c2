#include "ucx/ucx.h"

#include <stdlib.h>

struct smi_line {
    struct ucx *ucx;
    ucp_ep_h endpoint;
    int peer;
    void *close_request;          /* while UCX is closing the endpoint */
    struct smi_line *next_closed; /* UCX may report its failure until the worker goes */
};

static void on_failure(void *argument, ucp_ep_h endpoint, ucs_status_t status)
{
    const struct smi_line *line = argument;
    (void)endpoint;
    line->ucx->events->broken(line->ucx->events->context, line->peer, cause_of(line->ucx, status));
}

smi_status ucx_dial(void *state, int peer, const void *address, size_t bytes,
                    struct smi_line **result, char *route, size_t route_size)
{
    struct ucx *ucx = state;
    struct smi_line *line = malloc(sizeof *line);
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS |
                                            UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                                            UCP_EP_PARAM_FIELD_ERR_HANDLER,
                              .address = address,
                              .err_mode = UCP_ERR_HANDLING_MODE_PEER,
                              .err_handler = {on_failure, line}};
    (void)bytes;
    if (!line)
        return ucx->host->fail(SMI_ERR_NO_MEMORY, "out of memory");
    *line = (struct smi_line){.ucx = ucx, .peer = peer};
    worker_enter(ucx);
    bool starved = !sockets_suffice(&ucx->sockets);
    ucs_status_t status =
        starved ? UCS_ERR_NO_MEMORY : ucp_ep_create(ucx->worker, &params, &line->endpoint);
    if (status == UCS_OK)
        describe_route(line->endpoint, route, route_size);
    else if (status != UCS_ERR_NO_MEMORY) /* UCX's status does not tell a shortage */
        starved = !sockets_suffice(&ucx->sockets);
    worker_leave(ucx);
    if (status != UCS_OK) {
        free(line);
        return ucx->host->fail(
            starved || status == UCS_ERR_NO_MEMORY ? SMI_ERR_NO_MEMORY : SMI_ERR_UNSUPPORTED,
            "UCX, over %s: %s", ucx->devices,
            starved ? "out of descriptors (see ulimit -n)" : cause_of(ucx, status));
    }
    *result = line;
    return SMI_OK;
}

static ucp_request_param_t then_call(ucp_send_nbx_callback_t callback, void *user_data,
                                     uint32_t flags)
{
    return (ucp_request_param_t){.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK |
                                                 UCP_OP_ATTR_FIELD_USER_DATA |
                                                 UCP_OP_ATTR_FIELD_FLAGS,
                                 .cb.send = callback,
                                 .user_data = user_data,
                                 .flags = flags};
}

/* Gives true unless the errand goes on. */
static bool conclude(struct smi_line *line, struct errand *errand, ucs_status_ptr_t request)
{
    worker_leave(line->ucx);
    if (UCS_PTR_IS_PTR(request))
        return false;
    if (request)
        on_failure(line, NULL, UCS_PTR_STATUS(request));
    if (errand)
        errand_free(errand);
    return true;
}

static void join(unsigned char *whole, const void *header, size_t header_bytes, const void *payload,
                 size_t bytes)
{
    memcpy(whole, header, header_bytes);
    if (bytes)
        memcpy(whole + header_bytes, payload, bytes);
}

bool ucx_send(struct smi_line *line, const void *header, const void *payload, size_t bytes,
              void *cookie, struct smi_sending how)
{
    size_t header_bytes = how.header_bytes;
    enum smi_message_kind kind = how.kind;
    static const ucp_request_param_t at_once = {.op_attr_mask = UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL};
    unsigned char whole[SHORT_BYTES];
    size_t total = header_bytes + bytes;
    worker_enter(line->ucx);
    if (kind != SMI_MESSAGE_BULK && total <= sizeof whole) {
        join(whole, header, header_bytes, payload, bytes);
        if (!ucp_tag_send_nbx(line->endpoint, whole, total, header_bytes, &at_once))
            return conclude(line, NULL, NULL);
    }
    struct errand *errand =
        errand_create(line->ucx, cookie, kind == SMI_MESSAGE_EARLY ? total : header_bytes);
    ucp_request_param_t params = then_call(errand_finish, errand, 0);
    if (!errand)
        return conclude(line, NULL, UCS_STATUS_PTR(UCS_ERR_NO_MEMORY));
    if (kind == SMI_MESSAGE_EARLY) {
        join(errand->bytes, header, header_bytes, payload, bytes);
        return conclude(line, errand,
                        ucp_tag_send_nbx(line->endpoint, errand->bytes, total,
                                         EARLY_TAG | header_bytes, &params));
    }
    params.flags = kind == SMI_MESSAGE_BULK ? UCP_AM_SEND_FLAG_RNDV : UCP_AM_SEND_FLAG_EAGER;
    memcpy(errand->bytes, header, header_bytes);
    return conclude(line, errand,
                    ucp_am_send_nbx(line->endpoint, MESSAGE_ID, errand->bytes, header_bytes,
                                    payload, bytes, &params));
}

static void on_closed(void *request, ucs_status_t status, void *user_data)
{
    struct smi_line *line = user_data;
    (void)status;
    line->ucx->closing--;
    line->endpoint = line->close_request = NULL;
    if (request)
        ucp_request_free(request);
}

void ucx_hang_up(struct smi_line *line, bool gently, uint64_t silent_ns)
{
    struct ucx *ucx = line->ucx;
    ucp_request_param_t params = then_call(on_closed, line, gently ? 0 : UCP_EP_CLOSE_FLAG_FORCE);
    worker_enter(ucx);
    if (silent_ns)
        sockets_shut_stuck(&ucx->sockets, silent_ns / 2);
    line->next_closed = ucx->closed_lines;
    ucx->closed_lines = line;
    ucx->closing++;
    ucs_status_ptr_t request = ucp_ep_close_nbx(line->endpoint, &params);
    if (UCS_PTR_IS_PTR(request))
        line->close_request = request;
    else
        on_closed(NULL, UCS_OK, line);
    worker_leave(ucx);
}

void lines_abandon(struct ucx *ucx)
{
    for (struct smi_line *line = ucx->closed_lines; line; line = line->next_closed)
        if (line->close_request)
            ucp_request_free(line->close_request);
}

void lines_free(struct ucx *ucx)
{
    for (struct smi_line *next; ucx->closed_lines; ucx->closed_lines = next) {
        next = ucx->closed_lines->next_closed;
        free(ucx->closed_lines);
    }
}
