#include "ucx/line.h"

#include <stdlib.h>

void line_break(const struct smi_line *line, ucs_status_t status)
{
    line->ucx->events->broken(line->ucx->events->context, line->peer, cause_of(line->ucx, status));
}

static void on_failure(void *line, ucp_ep_h endpoint, ucs_status_t status)
{
    (void)endpoint;
    line_break(line, status);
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
    line->over_tcp = !strncmp(route, "ucx/tcp/", strlen("ucx/tcp/"));
    *result = line;
    return SMI_OK;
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
    ucp_request_param_t params = {.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK |
                                                  UCP_OP_ATTR_FIELD_USER_DATA |
                                                  UCP_OP_ATTR_FIELD_FLAGS,
                                  .cb.send = on_closed,
                                  .user_data = line,
                                  .flags = gently ? 0 : UCP_EP_CLOSE_FLAG_FORCE};
    worker_enter(ucx);
    pending_end(line, gently);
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
