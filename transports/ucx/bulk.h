/* Bulk payloads whose memory can change while they are under way. Over TCP, UCX copies them in any
 * case, and with a generic datatype it lets this module do that. Over RDMA a device has the
 * address, so payloads there are plain memory and cannot move. */
#ifndef SMI_UCX_BULK_H
#define SMI_UCX_BULK_H

#include "ucx/errand.h"

/* Its one element is an errand, and stands for that errand's payload. */
ucs_status_t bulk_create_datatype(ucp_datatype_t *datatype);

bool ucx_redirect(void *state, void *cookie, const void *from, void *to);

#endif
