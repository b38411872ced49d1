#pragma once

#include "farspan/group.h"
#include "farspan/shard.h"
#include "farspan/tensor_parallel.h"
