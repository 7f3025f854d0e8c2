#include "ucx/errand.h"

#include <stdlib.h>

struct errand *errand_create(struct ucx *ucx, void *cookie, size_t bytes)
{
    struct errand *errand = ucx->host->reserve_malloc(sizeof *errand + bytes);
    if (!errand)
        return NULL;
    *errand =
        (struct errand){.next = ucx->errands, .link = &ucx->errands, .ucx = ucx, .cookie = cookie};
    if (errand->next)
        errand->next->link = &errand->next;
    return ucx->errands = errand;
}

void errand_free(struct errand *errand)
{
    *errand->link = errand->next;
    if (errand->next)
        errand->next->link = errand->link;
    free(errand->copy);
    errand->ucx->host->reserve_free(errand);
}

void errand_finish(void *request, ucs_status_t status, void *user_data)
{
    struct errand *errand = user_data;
    const struct smi_carrier_events *events = errand->ucx->events;
    if (errand->cookie)
        events->done(events->context, errand->cookie,
                     status == UCS_OK ? NULL : cause_of(errand->ucx, status));
    errand_free(errand);
    if (request)
        ucp_request_free(request);
}
