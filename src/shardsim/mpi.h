#pragma once

// Public: `attach_mpi`, which makes a Communicator of a program's own MPI_Comm. It is the only
// public header that includes MPI's.
#include "shardsim/comm/mpi_attach.h"
