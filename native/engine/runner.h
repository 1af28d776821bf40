/* The runner executes a plan: it passes rows of tensors to kernels, on several threads. */

#ifndef EADNET_RUNNER_H
#define EADNET_RUNNER_H

#include <stddef.h>
#include <stdint.h>

#include "abi.h"
#include "cpu.h"
#include "halide.h"
#include "kernels.h"

/* Returns the value of `strip_rows` that suits the working size. */
EADNET_EXPORT int32_t eadnet_get_strip_rows(const struct run_args *args);

/* Returns whether both sides of the output are at least twice those of the working size. Then
   probabilities are computed at the working size, and are resized bilinearly. */
EADNET_EXPORT int eadnet_is_enlarged(const struct run_args *args);

EADNET_EXPORT int64_t eadnet_get_workspace_bytes(const void *plan, const struct run_args *args);

/* `plan` and `workspace` are aligned to ALIGNMENT. A workspace serves one run at a time. */
EADNET_EXPORT void eadnet_run(const eadnet_kernel *kernels, const void *plan,
                              const struct run_args *args, void *workspace);

/* After a run, returns a whole tensor's offset in the workspace and the pitch of a plane's row. */
EADNET_EXPORT void eadnet_locate_tensor(const void *workspace, int32_t tensor_index,
                                        int64_t *offset, int64_t *pitch);

#endif
