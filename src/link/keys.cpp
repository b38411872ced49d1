#include "link/keys.h"
