#pragma once

#include <functional>

// A stand-in for the part of NCCL's C API that shardsim calls. It is not NCCL: it moves host memory
// through files, and refuses what NCCL's user guide forbids, where NCCL itself might hang.
//
// NCCL_STAND_IN_FOLDER  holds the messages, and `log`: a line for each refusal, abort and destroy.
// NCCL_STAND_IN_FAULT   "error RANK N" or "stall RANK N": from that rank's Nth launch on, there is
//                       an asynchronous error, or no progress. Launch 0 is the initialisation.
//
// Work goes on only while it is polled, and every call that may be in progress is.
extern "C" {

/// By this name shardsim knows not to report a run as NCCL's.
void nccl_is_stand_in();

/// The calling thread's device, as cudaSetDevice chooses it. Until then, one of its process's own.
void nccl_stand_in_set_device(int device);

/// Puts a kernel on a stream. The kernel is called until it says that it has ended.
using NcclStandInLauncher = void (*)(void* stream, std::function<bool()> kernel);
/// Without a launcher a stream is taken to be synchronous, so a launch lasts until its data is in.
void nccl_stand_in_set_launcher(NcclStandInLauncher launcher);
}
