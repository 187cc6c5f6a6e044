#include "shardsim/runner/run.h"
