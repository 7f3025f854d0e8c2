#include "ucx/connect.h"
#include "ucx/ucx.h"

static void on_landed(void *request, ucs_status_t status, size_t bytes, void *user_data)
{
    (void)bytes;
    errand_finish(request, status, user_data);
}

static void receive_bulk(struct ucx *ucx, void *descriptor, void *to, size_t bytes, void *cookie)
{
    struct errand *errand = errand_create(ucx, cookie, 0);
    ucp_request_param_t params = {.op_attr_mask =
                                      UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA,
                                  .cb.recv_am = on_landed,
                                  .user_data = errand};
    if (!errand) {
        ucx->events->done(ucx->events->context, cookie, "out of memory");
        return;
    }
    ucs_status_ptr_t request = ucp_am_recv_data_nbx(ucx->worker, descriptor, to, bytes, &params);
    if (!UCS_PTR_IS_PTR(request))
        errand_finish(NULL, UCS_PTR_STATUS(request), errand);
}

static ucs_status_t on_message(void *state, const void *header, size_t header_bytes, void *data,
                               size_t bytes, const ucp_am_recv_param_t *params)
{
    struct ucx *ucx = state;
    const struct smi_carrier_events *events = ucx->events;
    void *cookie;
    if (!(params->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV)) {
        events->received(events->context, header, header_bytes, data, bytes);
        return UCS_OK;
    }
    void *to = events->place(events->context, header, header_bytes, bytes, &cookie);
    if (!to)
        return UCS_ERR_REJECTED;
    receive_bulk(ucx, data, to, bytes, cookie);
    return UCS_OK;
}

smi_status ucx_listen(void *state, const struct smi_carrier_events *events, const void **address,
                      size_t *bytes, int *descriptor)
{
    struct ucx *ucx = state;
    ucp_am_handler_param_t params = {
        .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_FLAGS |
                      UCP_AM_HANDLER_PARAM_FIELD_CB | UCP_AM_HANDLER_PARAM_FIELD_ARG,
        .id = MESSAGE_ID,
        .flags = UCP_AM_FLAG_WHOLE_MSG,
        .cb = on_message,
        .arg = ucx};
    ucx->events = events;
    ucx->inbox_used = true;
    *address = ucx->address;
    *bytes = ucx->address_bytes;
    *descriptor = ucx->descriptor;
    worker_enter(ucx);
    ucs_status_t status = ucp_worker_set_am_recv_handler(ucx->worker, &params);
    worker_leave(ucx);
    return status == UCS_OK ? SMI_OK
                            : ucx->host->fail(SMI_ERR_SYSTEM, "UCX: %s", ucs_status_string(status));
}

static void on_tagged(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info,
                      void *state)
{
    struct ucx *ucx = state;
    if (status == UCS_OK && info->sender_tag <= info->length)
        ucx->events->received(ucx->events->context, ucx->inbox, info->sender_tag,
                              ucx->inbox + info->sender_tag, info->length - info->sender_tag);
    ucx->inbox_used = true;
    ucp_request_free(request);
}

/* The inbox is offered again only by the next call, when the answer to its message is on its way.
 */
bool ucx_progress(void *state)
{
    struct ucx *ucx = state;
    ucp_request_param_t params = {.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK |
                                                  UCP_OP_ATTR_FIELD_USER_DATA |
                                                  UCP_OP_ATTR_FLAG_NO_IMM_CMPL,
                                  .cb.recv = on_tagged,
                                  .user_data = ucx};
    bool busy = false;
    worker_enter(ucx);
    sockets_restock(&ucx->sockets);
    if (ucx->attempts)
        attempts_pursue(ucx);
    for (bool first = true; ucx->inbox_used;
         first = false) { /* it is used at once by one that is waiting */
        ucx->inbox_used = false;
        ucx->inbox_request =
            ucp_tag_recv_nbx(ucx->worker, ucx->inbox, sizeof ucx->inbox, 0, 0, &params);
        busy = !first;
        if (!UCS_PTR_IS_PTR(ucx->inbox_request)) {
            ucx->inbox_used = true;
            break;
        }
    }
    busy = busy || ucp_worker_progress(ucx->worker) || ucx->inbox_used;
    worker_leave(ucx);
    return busy;
}
