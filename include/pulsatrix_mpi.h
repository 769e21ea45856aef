/*
 * Creates a px_collective from an MPI communicator. This header is compiled with your program's
 * MPI, so the library itself does not depend on MPI.
 *
 * MPI is called on the threads that call the model, and finally on the thread that frees the
 * collective or the last model that uses it. Free them before you call MPI_Finalize.
 */
#ifndef PULSATRIX_MPI_H
#define PULSATRIX_MPI_H

#include <mpi.h>
#include <pulsatrix.h>
#include <stdlib.h>
#include <string.h>

static inline px_status px_mpi_status(int code) {
    return code == MPI_SUCCESS ? PX_OK : PX_ERROR_BACKEND;
}

// The collective's three callbacks. `user` points to a communicator, and the size of a bucket
// always fits in an int.
static inline px_status px_mpi_all_reduce(void *user, void *data, size_t count, px_dtype dtype) {
    MPI_Datatype type = dtype == PX_DTYPE_F64 ? MPI_DOUBLE : MPI_FLOAT;
    return px_mpi_status(
        MPI_Allreduce(MPI_IN_PLACE, data, (int)count, type, MPI_SUM, *(MPI_Comm *)user));
}

static inline px_status px_mpi_broadcast(void *user, void *data, size_t bytes) {
    return px_mpi_status(MPI_Bcast(data, (int)bytes, MPI_BYTE, 0, *(MPI_Comm *)user));
}

static inline void px_mpi_release(void *user) {
    int is_finalized = 1;
    MPI_Finalized(&is_finalized);
    if (!is_finalized) MPI_Comm_free((MPI_Comm *)user);
    free(user);
}

// Fills `options` with the default values, and with the rank and size of `communicator`.
static inline px_status px_mpi_options_init(px_collective_options *options, MPI_Comm communicator) {
    int rank = 0, count = 0;
    px_status status = px_collective_options_init(options, sizeof *options);
    if (status == PX_OK) status = px_mpi_status(MPI_Comm_rank(communicator, &rank));
    if (status == PX_OK) status = px_mpi_status(MPI_Comm_size(communicator, &count));
    if (status != PX_OK) return status;
    options->rank = (uint32_t)rank;
    options->rank_count = (uint32_t)count;
    return PX_OK;
}

// Creates a collective that communicates through MPI. All ranks must call this function. `options`
// is NULL, or was initialized by px_mpi_options_init. The collective uses a duplicate of
// `communicator`, on which errors are returned instead of aborting the job. Fails with
// PX_ERROR_BACKEND if an MPI call fails here, and px_last_error does not describe that failure.
static inline px_status px_mpi_create(MPI_Comm communicator, const px_collective_options *options,
                                      px_collective **out) {
    px_collective_options defaults;
    px_status status = px_mpi_options_init(&defaults, communicator);
    if (status != PX_OK) return status;
    MPI_Comm *own = (MPI_Comm *)malloc(sizeof(MPI_Comm));
    if (!own) return PX_ERROR_OUT_OF_MEMORY;
    if (MPI_Comm_dup(communicator, own) != MPI_SUCCESS) {
        free((void *)own);
        return PX_ERROR_BACKEND;
    }
    status = px_mpi_status(MPI_Comm_set_errhandler(*own, MPI_ERRORS_RETURN));
    if (status == PX_OK) {
        status = px_collective_create(px_mpi_all_reduce, px_mpi_broadcast, px_mpi_release,
                                      (void *)own, options ? options : &defaults, out);
    }
    if (status != PX_OK) px_mpi_release((void *)own);
    return status;
}

// Creates an NCCL collective with px_nccl_create, and uses MPI only to distribute the NCCL id. All
// ranks must call this function. `options` and MPI failures are handled as in px_mpi_create.
static inline px_status px_mpi_create_nccl(MPI_Comm communicator, px_device *device,
                                           const px_collective_options *options,
                                           px_collective **out) {
    px_collective_options defaults;
    const px_status status = px_mpi_options_init(&defaults, communicator);
    if (status != PX_OK) return status;
    // Every rank generates an id, so that no rank waits in px_nccl_create for one that lacks NCCL.
    px_nccl_id id;
    memset(&id, 0, sizeof id);
    const px_status own = px_nccl_unique_id(&id);
    int worst = own;
    if (MPI_Allreduce(MPI_IN_PLACE, &worst, 1, MPI_INT, MPI_MAX, communicator) != MPI_SUCCESS ||
        MPI_Bcast(&id, (int)sizeof id, MPI_BYTE, 0, communicator) != MPI_SUCCESS) {
        return PX_ERROR_BACKEND;
    }
    if (worst != PX_OK) return own != PX_OK ? own : worst;
    return px_nccl_create(device, &id, options ? options : &defaults, out);
}

#endif
